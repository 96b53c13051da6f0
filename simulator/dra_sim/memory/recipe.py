"""From a short description of pools' memory to a scenario."""

import zlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.arrays import Floats
from dra_daemon.config.schema import Config, MemoryLimits, Pool
from dra_daemon.config.simulation import STEP_S, Simulation, Workload
from dra_daemon.config.values import Bytes, MemoryAmount, Seconds
from dra_daemon.units import GIB, MIB
from dra_sim.demand import Series, Trace
from dra_sim.scenario import Scenario, trace_scenario
from dra_sim.suite.shapes import Shapes

PEERS = ("static", "reactive", "senpai", "percentile")


class Tenant(Struct, frozen=True):
    """The fields are those of a pool's `workload`."""

    weight: float
    wanted_gib: Floats
    cache_ratio: float = 0.0
    reuse_s: float = 10.0
    skew: float = 0.0
    stream_mib_per_s: float = 0.0
    tasks: int = 4
    min_gib: float = 0.0

    def pool(self) -> Pool:
        workload = Workload(
            cache_ratio=self.cache_ratio,
            reuse=Seconds(self.reuse_s),
            skew=self.skew,
            stream_rate=Bytes(self.stream_mib_per_s * MIB),
            memory_tasks=self.tasks,
        )
        limits = MemoryLimits(MemoryAmount(int(self.min_gib * GIB)))
        return Pool(weight=float(self.weight), cpus=None, memory=limits, workload=workload)


Tenants: TypeAlias = dict[str, Tenant]
Describe: TypeAlias = Callable[[Shapes], Tenants]


class Recipe(Struct, frozen=True):
    name: str
    host: Simulation
    tenants: Describe

    def scenario(self, seed: int = 0) -> Scenario:
        """CPUs are not managed, so that only memory is scored."""
        rng = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        shapes = Shapes(rng, self.host.duration or 0)
        tenants = self.tenants(shapes)
        pools = {name: tenant.pool() for name, tenant in tenants.items()}
        config = Config(pools, backend="simulated", exclusive=True, simulation=self.host)
        per_s = round(1 / STEP_S)
        wanted = [(tenant.wanted_gib[::per_s] * GIB).round() for tenant in tenants.values()]
        changes = [np.flatnonzero(np.diff(sizes, prepend=-1)) for sizes in wanted]
        memory = Series(
            [at * per_s for at in changes],
            [sizes[at] for sizes, at in zip(wanted, changes, strict=True)],
        )
        idle = Series.dense(np.zeros((1, len(pools))))
        trace = Trace(tuple(pools), idle, memory, len(shapes.times_s))
        return replace(trace_scenario(self.name, config, trace), policies=(*PEERS, "dra"))


def recipe(
    into: dict[str, Recipe],
    memory_gib: int,
    disk_mib_per_s: int = 256,
    reclaim_mib_per_s: int = 512,
) -> Callable[[Describe], Recipe]:
    """Registers a function as the scenario of its name, with dashes for underscores."""
    host = Simulation(
        8,
        Bytes(memory_gib * GIB),
        duration=Seconds(1200),
        warmup=Seconds(300),
        disk_rate=Bytes(disk_mib_per_s * MIB),
        reclaim_rate=Bytes(reclaim_mib_per_s * MIB),
    )

    def register(tenants: Describe) -> Recipe:
        name = tenants.__name__.replace("_", "-")
        into[name] = Recipe(name, host, tenants)
        return into[name]

    return register


def sawtooth(shapes: Shapes, low_gib: float, high_gib: float, period_s: float) -> Floats:
    """A leak that is restarted every period."""
    return low_gib + (high_gib - low_gib) * ((shapes.times_s / period_s + shapes.rng.random()) % 1)
