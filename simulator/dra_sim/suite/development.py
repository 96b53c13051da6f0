"""Scenarios to tune policies on. They share no recipe, size or seed with the reported suite."""

from dra_sim.suite.public import PublicTraces
from dra_sim.suite.recipe import Recipe, Tenant, Tenants, recipe
from dra_sim.suite.shapes import Shapes

DEVELOPMENT: dict[str, Recipe] = {}
_TIMING = {"duration_s": 900.0, "warmup_s": 300.0}


@recipe(DEVELOPMENT, cpus=20, **_TIMING)
def dev_flat(s: Shapes, _: PublicTraces) -> Tenants:
    """Constant rates and equal weights."""
    return {
        "a": Tenant(1, 0.01, s.steady(6), clump=6),
        "b": Tenant(1, 0.1, s.steady(5)),
        "c": Tenant(1, 0.08, s.steady(3), clump=3),
        "d": Tenant(1, 0.3, s.steady(1.5)),
    }


@recipe(DEVELOPMENT, cpus=40, **_TIMING)
def dev_drift(s: Shapes, _: PublicTraces) -> Tenants:
    """Wandering rates, with the longest jobs in the heaviest pool."""
    return {
        "a": Tenant(10, 0.4, s.wander(6, 0.4, 40)),
        "b": Tenant(5, 0.015, s.wander(8, 0.3, 3), clump=5, threads=200),
        "c": Tenant(2, 0.06, s.wander(5, 0.6, 12), clump=2, threads=24),
        "d": Tenant(1, 0.15, s.wander(3, 0.5, 90)),
        "e": Tenant(1, 1.5, s.wander(3, 0.3, 25)),
    }


@recipe(DEVELOPMENT, cpus=28, **_TIMING)
def dev_heavy_tails(s: Shapes, _: PublicTraces) -> Tenants:
    """Bursts of Pareto length, and long jobs that come in large clumps."""
    return {
        "a": Tenant(7, 0.06, 1 + s.on_off(10, 3, 9, tail=1.6), clump=2),
        "b": Tenant(3, 0.7, s.on_off(7, 6, 20, tail=1.8), clump=4),
        "c": Tenant(1, 0.8, s.wander(8, 0.2, 40)),
    }


@recipe(DEVELOPMENT, cpus=36, **_TIMING)
def dev_timers(s: Shapes, _: PublicTraces) -> Tenants:
    """Periods that drift in and out of step."""
    return {
        "a": Tenant(9, 0.025, 2 + s.cron(12, 10, 2), clump=2),
        "b": Tenant(3, 0.1, 1 + s.cron(11, 47, 12, 9)),
        "c": Tenant(1, 0.6, 1 + s.cron(12, 130, 45, 50)),
        "d": Tenant(2, 0.04, s.wave(2, 7, 33), clump=3),
    }


@recipe(DEVELOPMENT, cpus=96, **_TIMING)
def dev_follow_the_sun(s: Shapes, _: PublicTraces) -> Tenants:
    """Six regions that peak in turn."""
    return {
        f"region{index}": Tenant(
            (6, 3, 1)[index % 3],
            (0.035, 0.12, 0.7)[index % 3],
            s.wave(3, 22, 270, index / 6) * s.wander(1, 0.15, 6),
            clump=(4, 2, 1)[index % 3],
            threads=160,
        )
        for index in range(6)
    }


@recipe(DEVELOPMENT, cpus=12, **_TIMING)
def dev_steps(s: Shapes, _: PublicTraces) -> Tenants:
    """Load that jumps between levels, on a small host with small thread pools."""
    return {
        "a": Tenant(4, 0.08, s.levels([0.5, 2, 5], 40), threads=16),
        "b": Tenant(2, 0.025, s.levels([0.3, 1.5, 4], 15), clump=3, threads=12),
        "c": Tenant(1, 0.3, s.levels([1, 3], 70), threads=8),
    }


@recipe(DEVELOPMENT, cpus=10, **_TIMING)
def dev_lopsided(s: Shapes, _: PublicTraces) -> Tenants:
    """A weight of 50 beside a weight of 1 with long jobs and few threads."""
    return {
        "a": Tenant(50, 0.01, 1.5 + s.on_off(3, 12, 25) + s.spikes(2, 40, 2), clump=3),
        "b": Tenant(1, 3.0, s.steady(4), threads=12),
    }


@recipe(DEVELOPMENT, cpus=26, **_TIMING)
def dev_limited(s: Shapes, _: PublicTraces) -> Tenants:
    """The heaviest pool often waits, and cannot use more than three CPUs."""
    return {
        "a": Tenant(10, 0.3, s.wander(1.7, 0.25, 6), threads=40, usable_cpus=3),
        "b": Tenant(5, 0.03, 2 + s.spikes(9, 25, 6), clump=3),
        "c": Tenant(1, 0.25, s.levels([2, 6, 11], 25)),
    }


@recipe(DEVELOPMENT, cpus=72, **_TIMING)
def dev_crowd(s: Shapes, _: PublicTraces) -> Tenants:
    """Sixteen pools drawn at random, which change character halfway."""

    def tenant() -> Tenant:
        size, job_s = s.rng.uniform(1, 4), 10 ** s.rng.uniform(-2, 0)
        bursty = 0.4 * size + s.on_off(2.4 * size, on_s := s.rng.uniform(2, 20), 3 * on_s)
        phases = [bursty, s.wander(size, 0.4, s.rng.uniform(3, 40))][:: s.rng.choice([1, -1])]
        weight = round(2 ** s.rng.uniform(0, 3.5))
        return Tenant(weight, job_s, s.switch(600, *phases), clump=s.rng.uniform(1, 3))

    return {f"p{index}": tenant() for index in range(16)}


@recipe(DEVELOPMENT, cpus=18, **_TIMING)
def dev_smooth(s: Shapes, _: PublicTraces) -> Tenants:
    """No randomness within a step, as in a trace of one-second means."""
    return {
        "a": Tenant(8, 0.05, s.levels([1, 3, 8], 20), clump=None),
        "b": Tenant(2, 0.2, s.wave(1, 6, 140), clump=None),
        "c": Tenant(1, 1.0, 1 + s.on_off(5, 15, 25), clump=None),
    }


@recipe(DEVELOPMENT, cpus=14, **_TIMING)
def dev_swamped(s: Shapes, _: PublicTraces) -> Tenants:
    """Lasting overload, mostly from the pool with the shortest jobs."""
    return {
        "a": Tenant(5, 0.1, s.wander(4, 0.3, 15)),
        "b": Tenant(1, 0.05, s.wander(9, 0.15, 50), clump=2),
        "c": Tenant(2, 0.8, s.steady(3)),
    }
