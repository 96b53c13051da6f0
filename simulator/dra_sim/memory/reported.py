"""The memory scenarios whose results are published. Never tune a policy on them."""

from dra_sim.memory.recipe import Recipe, Tenant, Tenants, recipe, sawtooth
from dra_sim.suite.shapes import Shapes

REPORTED: dict[str, Recipe] = {}


@recipe(REPORTED, memory_gib=32)
def memory_day_night(s: Shapes) -> Tenants:
    """A database's hot data and an analytics job's heap peak at opposite times."""
    return {
        "db": Tenant(5, s.wave(6, 21, 600), cache_ratio=0.85, reuse_s=15, skew=0.3),
        "analytics": Tenant(1, s.wave(2, 19, 600, 0.5), cache_ratio=0.1),
        "web": Tenant(8, s.wander(3, 0.1, 60), cache_ratio=0.3),
    }


@recipe(REPORTED, memory_gib=16)
def memory_bursts(s: Shapes) -> Tenants:
    """Four services whose heaps jump at random."""
    return {
        "api": Tenant(8, 1.5 + s.on_off(4, 25, 110), tasks=8),
        "render": Tenant(4, 1 + s.on_off(4.5, 40, 160)),
        "build": Tenant(2, 0.5 + s.on_off(5, 50, 200)),
        "export": Tenant(1, 0.5 + s.on_off(4, 30, 150), tasks=2),
    }


@recipe(REPORTED, memory_gib=64, disk_mib_per_s=512)
def memory_shifts(s: Shapes) -> Tenants:
    """Two caches take turns, and the idle one's pages still look active."""
    turn = s.cron(1, 480, 240)
    return {
        "orders": Tenant(4, 8 + 34 * turn, cache_ratio=0.9, reuse_s=12, skew=0.2, tasks=8),
        "search": Tenant(3, 42 - 35 * turn, cache_ratio=0.92, reuse_s=18, skew=0.4, tasks=8),
        "web": Tenant(6, s.wander(6, 0.08, 90), cache_ratio=0.2),
    }


@recipe(REPORTED, memory_gib=24)
def memory_streamer(s: Shapes) -> Tenants:
    """A backup streams files beside a database and a timed job."""
    job = s.cron(1, 360, 110)
    return {
        "db": Tenant(4, 18 - 9 * job, cache_ratio=0.85, reuse_s=12, skew=0.2),
        "job": Tenant(2, 0.5 + 10 * job, cache_ratio=0.1),
        "backup": Tenant(2, s.steady(0.5), stream_mib_per_s=60, tasks=1),
    }


@recipe(REPORTED, memory_gib=48)
def memory_thrasher(s: Shapes) -> Tenants:
    """One pool reads at random from far more than the host holds, beside two useful caches."""
    return {
        "db": Tenant(3, s.wave(10, 32, 500), cache_ratio=0.9, reuse_s=14, skew=0.1),
        "mail": Tenant(2, s.wave(4, 24, 500, 0.5), cache_ratio=0.85, reuse_s=20, skew=0.3),
        "scan": Tenant(1, s.steady(800), cache_ratio=0.999, reuse_s=5000, tasks=1),
    }


@recipe(REPORTED, memory_gib=20)
def memory_leak(s: Shapes) -> Tenants:
    """A worker leaks until it is restarted, beside a database with a minimum."""
    return {
        "db": Tenant(6, s.wander(8, 0.15, 120), cache_ratio=0.8, skew=0.4, min_gib=7),
        "worker": Tenant(1, sawtooth(s, 0.5, 10, 420)),
        "web": Tenant(4, 1.5 + s.on_off(2.5, 40, 120), cache_ratio=0.1),
    }


@recipe(REPORTED, memory_gib=40, reclaim_mib_per_s=128)
def memory_slow_reclaim(s: Shapes) -> Tenants:
    """Timed jobs need memory that a cache gives up only slowly."""
    return {
        "files": Tenant(2, s.levels([10, 18, 27], 150), cache_ratio=0.95, reuse_s=25, skew=0.3),
        "report": Tenant(4, 1 + s.cron(12, 300, 70), cache_ratio=0.05),
        "index": Tenant(2, 1 + s.cron(11, 300, 90, 150), cache_ratio=0.2),
    }


@recipe(REPORTED, memory_gib=96)
def memory_tenants(s: Shapes) -> Tenants:
    """Eight tenants of all kinds, whose needs change without notice."""
    return {
        f"tenant{index}": Tenant(
            (6, 3, 2, 1)[index % 4],
            s.levels([3, 6, 10, 20], 200),
            cache_ratio=(0.1, 0.5, 0.9)[index % 3],
            reuse_s=15,
            skew=0.3,
        )
        for index in range(8)
    }
