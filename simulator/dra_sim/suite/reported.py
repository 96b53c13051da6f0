"""The scenarios behind the published figures. No policy is tuned on these.

A tenant is its weight, its job length in seconds, and its demand in CPUs.
"""

from dra_sim.suite.public import PublicTraces
from dra_sim.suite.recipe import Recipe, Tenant, Tenants, recipe
from dra_sim.suite.shapes import Shapes

SUITE: dict[str, Recipe] = {}


@recipe(SUITE, cpus=16)
def steady(s: Shapes, _: PublicTraces) -> Tenants:
    """Constant rates; only the arrivals are random."""
    return {
        "web": Tenant(8, 0.02, s.steady(5), clump=2),
        "db": Tenant(4, 0.05, s.steady(4)),
        "batch": Tenant(1, 0.5, s.steady(3)),
    }


@recipe(SUITE, cpus=32)
def noisy(s: Shapes, _: PublicTraces) -> Tenants:
    """Rates that wander over seconds to minutes."""
    return {
        "web": Tenant(8, 0.03, s.wander(7, 0.35, 20), clump=3),
        "api": Tenant(4, 0.05, s.wander(5, 0.45, 5), clump=2),
        "search": Tenant(2, 0.2, s.wander(4, 0.5, 60)),
        "batch": Tenant(1, 1.0, s.wander(4, 0.4, 30)),
    }


@recipe(SUITE, cpus=32)
def bursts(s: Shapes, _: PublicTraces) -> Tenants:
    """On/off bursts of a few seconds to half a minute."""
    return {
        "web": Tenant(8, 0.05, s.steady(2) + s.on_off(9, 4, 16), clump=2),
        "api": Tenant(4, 0.02, s.steady(1) + s.on_off(8, 10, 30), clump=3),
        "render": Tenant(2, 0.25, s.on_off(8, 30, 60)),
        "batch": Tenant(1, 1.0, s.steady(1) + s.on_off(6, 20, 30)),
    }


@recipe(SUITE, cpus=24)
def cron(s: Shapes, _: PublicTraces) -> Tenants:
    """Jobs on timers beside a web tier."""
    return {
        "web": Tenant(6, 0.04, s.wander(6, 0.2, 60), clump=2),
        "scrape": Tenant(3, 0.05, s.steady(0.3) + s.cron(8, 15, 2, 4)),
        "etl": Tenant(2, 0.2, s.steady(0.5) + s.cron(10, 60, 15)),
        "backup": Tenant(1, 1.0, s.cron(8, 300, 70, 30)),
    }


@recipe(SUITE, cpus=48)
def day_night(s: Shapes, _: PublicTraces) -> Tenants:
    """Services by day and batch work by night, with a day played in ten minutes."""
    return {
        "web": Tenant(8, 0.03, s.wave(3, 22, 600) * s.wander(1, 0.12, 10), clump=3, threads=128),
        "db": Tenant(6, 0.02, s.wave(2, 9, 600, 0.03), clump=4),
        "batch": Tenant(1, 1.0, s.wave(3, 28, 600, 0.5), threads=128),
    }


@recipe(SUITE, cpus=32)
def regime_change(s: Shapes, _: PublicTraces) -> Tenants:
    """Halfway through the scored time, the steady pool turns bursty and the others swap sizes."""
    return {
        "web": Tenant(6, 0.04, s.switch(1200, s.steady(12), 2 + s.on_off(12, 6, 14)), clump=2),
        "api": Tenant(4, 0.05, s.switch(1200, 1 + s.on_off(7, 5, 15), s.steady(10)), clump=2),
        "batch": Tenant(1, 0.5, s.switch(1200, s.wander(7, 0.3, 30), s.wander(4, 0.3, 30))),
    }


@recipe(SUITE, cpus=16)
def overload(s: Shapes, _: PublicTraces) -> Tenants:
    """Demand stays a tenth above what the host can serve."""
    return {
        "web": Tenant(8, 0.05, s.wander(6, 0.2, 30), clump=2),
        "api": Tenant(3, 0.1, s.wander(4, 0.2, 30)),
        "batch": Tenant(1, 1.0, s.steady(7.6)),
    }


@recipe(SUITE, cpus=16)
def latency_critical(s: Shapes, _: PublicTraces) -> Tenants:
    """Short, heavily weighted requests beside light batch work with jobs 400 times as long."""
    return {
        "cache": Tenant(20, 0.005, s.wander(4, 0.35, 8) + s.spikes(3, 60, 5), 8, threads=128),
        "batch": Tenant(1, 2.0, s.steady(7), threads=32),
    }


@recipe(SUITE, cpus=32)
def capped(s: Shapes, _: PublicTraces) -> Tenants:
    """Two pools cannot use more CPUs: one has few threads, and one's threads are pinned."""
    return {
        "fixed": Tenant(4, 0.2, s.wander(2.4, 0.25, 10), threads=4, usable_cpus=4),
        "pinned": Tenant(4, 0.2, s.wander(3.8, 0.25, 10), usable_cpus=6),
        "web": Tenant(6, 0.04, s.steady(3) + s.on_off(11, 8, 20), clump=2),
        "batch": Tenant(1, 0.5, s.steady(2) + s.on_off(9, 25, 35)),
    }


@recipe(SUITE, cpus=8)
def small_host(s: Shapes, _: PublicTraces) -> Tenants:
    """Three pools on eight CPUs, where one CPU is a large step."""
    return {
        "web": Tenant(5, 0.03, s.wander(1.6, 0.5, 15), clump=2, threads=32),
        "db": Tenant(3, 0.02, s.wander(1.0, 0.4, 30), clump=2, threads=16),
        "build": Tenant(1, 0.5, s.steady(0.2) + s.on_off(3.5, 30, 60), threads=16),
    }


@recipe(SUITE, cpus=128)
def many_tenants(s: Shapes, _: PublicTraces) -> Tenants:
    """Thirty-two tenants of unequal size, weight, job length and temper."""
    tenants = {}
    for index in range(32):
        size = 7 / (1 + index) ** 0.5
        demand = (
            s.wander(size, 0.5, 20),
            0.3 * size + s.on_off(2.5 * size, 8, 20),
            s.wave(0.3 * size, 1.7 * size, 400, index / 32),
            0.5 * size + s.cron(2.5 * size, 60, 12, 7 * index),
        )[index % 4]
        weight, job_s = ((8, 0.02), (4, 0.05), (2, 0.1), (1, 0.5), (1, 0.2))[index % 5]
        tenants[f"tenant{index + 1}"] = Tenant(weight, job_s, demand, clump=1 + index % 3)
    return tenants


@recipe(SUITE, cpus=64)
def flash_crowds(s: Shapes, _: PublicTraces) -> Tenants:
    """Eight services whose load jumps without warning and dies away."""
    return {
        f"service{index + 1}": Tenant(
            (8, 4, 2, 1)[index % 4],
            (0.02, 0.05, 0.1, 0.4)[index % 4],
            s.wander(3.5, 0.2, 60) + s.spikes(9, 90, 4 + 2 * index),
            clump=1 + index % 3,
            threads=96,
        )
        for index in range(8)
    }


@recipe(SUITE, cpus=32)
def azure_mix(s: Shapes, public: PublicTraces) -> Tenants:
    """Two Azure inference services, request by request, beside batch work."""
    return {
        "code": Tenant(4, 0.6, public.azure("code", 1.6), clump=None),
        "chat": Tenant(8, 1.4, public.azure("conv", 8), clump=None),
        "batch": Tenant(1, 1.0, s.wander(11, 0.25, 60)),
    }


@recipe(SUITE, cpus=32)
def web_mix(s: Shapes, public: PublicTraces) -> Tenants:
    """Autothrottle's two request patterns, and a load balancer's played 30 times as fast."""
    return {
        "shop": Tenant(8, 0.03, public.autothrottle("bursty", 7), clump=2),
        "social": Tenant(4, 0.02, public.autothrottle("diurnal", 8), clump=3),
        "gateway": Tenant(2, 0.1, public.load_balancer(5, 10)),
    }


@recipe(SUITE, cpus=64)
def public_mix(s: Shapes, public: PublicTraces) -> Tenants:
    """All five public traces on one host."""
    return {
        "code": Tenant(2, 0.8, public.azure("code", 2), clump=None),
        "chat": Tenant(4, 1.4, public.azure("conv", 8), clump=None),
        "shop": Tenant(8, 0.02, public.autothrottle("bursty", 12), clump=4, threads=128),
        "social": Tenant(4, 0.05, public.autothrottle("diurnal", 13), clump=2, threads=128),
        "gateway": Tenant(1, 0.2, public.load_balancer(8, 5)),
    }
