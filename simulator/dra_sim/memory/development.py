"""Memory scenarios to tune policies on. They share no recipe or size with the reported suite."""

from dra_sim.memory.recipe import Recipe, Tenant, Tenants, recipe, sawtooth
from dra_sim.suite.shapes import Shapes

DEVELOPMENT: dict[str, Recipe] = {}


@recipe(DEVELOPMENT, memory_gib=12)
def dev_memory_waves(s: Shapes) -> Tenants:
    """Three mixed pools, a third of a period apart."""
    return {
        "a": Tenant(7, s.wave(1, 6, 400), cache_ratio=0.7, reuse_s=5),
        "b": Tenant(2, s.wave(1, 6, 400, 0.33), cache_ratio=0.0),
        "c": Tenant(1, s.wave(1, 6, 400, 0.67), cache_ratio=0.9, reuse_s=8, skew=0.5),
    }


@recipe(DEVELOPMENT, memory_gib=28)
def dev_memory_heaps(s: Shapes) -> Tenants:
    """Heaps that jump and decay, beside a light cache."""
    return {
        "a": Tenant(10, 2 + s.on_off(8, 15, 70), tasks=6),
        "b": Tenant(3, 2 + s.spikes(5, 120, 30)),
        "c": Tenant(1, 1 + s.on_off(9, 60, 120), cache_ratio=0.1),
        "d": Tenant(1, s.steady(8), cache_ratio=0.9, reuse_s=20, skew=0.5),
    }


@recipe(DEVELOPMENT, memory_gib=80, disk_mib_per_s=400)
def dev_memory_turns(s: Shapes) -> Tenants:
    """Three caches in rotation, of very different weights."""
    return {
        name: Tenant(weight, 5 + s.cron(50, 600, 180, offset_s), 0.93, reuse_s, skew, tasks=6)
        for name, weight, offset_s, reuse_s, skew in (
            ("a", 10, 0, 20, 0.0),
            ("b", 3, 200, 10, 0.5),
            ("c", 1, 400, 30, 0.2),
        )
    }


@recipe(DEVELOPMENT, memory_gib=10)
def dev_memory_streams(s: Shapes) -> Tenants:
    """The heaviest pool streams, and a second one streams beside its own hot files."""
    return {
        "a": Tenant(5, s.steady(0.3), stream_mib_per_s=15, tasks=2),
        "b": Tenant(2, s.wave(1.5, 7, 350), cache_ratio=0.8, reuse_s=6, stream_mib_per_s=10),
        "c": Tenant(2, s.wave(1, 7, 350, 0.5), cache_ratio=0.6, reuse_s=9, skew=0.3),
    }


@recipe(DEVELOPMENT, memory_gib=36)
def dev_memory_thrash(s: Shapes) -> Tenants:
    """A heavy thrasher beside a lighter cache that fits, and a timed job."""
    job = s.cron(1, 250, 80)
    return {
        "a": Tenant(4, s.steady(500), cache_ratio=0.998, reuse_s=8000, tasks=2),
        "b": Tenant(2, 26 - 14 * job, cache_ratio=0.9, reuse_s=16, skew=0.2),
        "c": Tenant(2, 1 + 16 * job, cache_ratio=0.3),
    }


@recipe(DEVELOPMENT, memory_gib=14)
def dev_memory_leaks(s: Shapes) -> Tenants:
    """Two leaks with different periods, and a heavy cache with no minimum."""
    return {
        "a": Tenant(8, s.wander(5, 0.2, 80), cache_ratio=0.85, reuse_s=8, skew=0.2),
        "b": Tenant(1, sawtooth(s, 0.3, 6, 310)),
        "c": Tenant(2, sawtooth(s, 0.5, 5, 170), tasks=2),
    }


@recipe(DEVELOPMENT, memory_gib=56, disk_mib_per_s=128, reclaim_mib_per_s=200)
def dev_memory_crowd(s: Shapes) -> Tenants:
    """Six pools on a slow host."""
    return {
        name: Tenant(weight, s.levels([2, 5, 9, 17], 140), cache_ratio, reuse_s=20, skew=0.2)
        for name, weight, cache_ratio in zip(
            "abcdef", (9, 5, 2, 2, 1, 1), (0.8, 0.0, 0.95, 0.4, 0.2, 0.7), strict=True
        )
    }


@recipe(DEVELOPMENT, memory_gib=18)
def dev_memory_shortage(s: Shapes) -> Tenants:
    """Caches that together never fit, so the only question is who goes short."""
    return {
        "a": Tenant(4, s.wander(9, 0.3, 150), cache_ratio=0.9, reuse_s=30, skew=0.6),
        "b": Tenant(2, s.wander(7, 0.3, 100), cache_ratio=0.9, reuse_s=8),
        "c": Tenant(1, s.wander(6, 0.3, 200), cache_ratio=0.8, reuse_s=15, skew=0.3),
    }
