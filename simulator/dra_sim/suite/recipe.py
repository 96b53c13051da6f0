"""From a short description of pools to a scenario."""

import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.arrays import Floats
from dra_daemon.config.schema import Config, Pool, Reserve
from dra_daemon.config.simulation import Simulation, Workload
from dra_daemon.config.values import CpuAmount, Seconds
from dra_sim.demand import Series, Trace
from dra_sim.scenario import Scenario, trace_scenario
from dra_sim.suite.public import PublicTraces
from dra_sim.suite.shapes import Shapes


class Tenant(Struct, frozen=True):
    weight: float
    job_s: float
    demand: Floats
    clump: float | None = 1.0
    """Jobs that arrive together, on average. None where `demand` is already the arrivals."""
    threads: int = 64
    usable_cpus: int | None = None
    piles_up: bool = True


Tenants = dict[str, Tenant]


class Recipe(Struct, frozen=True):
    name: str
    cpus: int
    tenants: Callable[[Shapes, PublicTraces], Tenants]
    """Its docstring is the scenario's summary."""
    duration_s: float = 1800.0
    warmup_s: float = 600.0
    exclusive: bool = True

    @property
    def summary(self) -> str:
        return self.tenants.__doc__ or ""

    def scenario(self, seed: int = 0, traces_dir: Path | None = None) -> Scenario:
        """Raises MissingTracesError if it needs public traces that `traces_dir` lacks."""
        rng = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        shapes = Shapes(rng, self.duration_s)
        public = PublicTraces(traces_dir, shapes)
        tenants = self.tenants(shapes, public)
        config = Config(
            {
                name: Pool(
                    weight=float(t.weight),
                    workload=Workload(
                        Seconds(t.job_s), t.threads, t.usable_cpus, piles_up=t.piles_up
                    ),
                )
                for name, t in tenants.items()
            },
            backend="simulated",
            exclusive=self.exclusive,
            reserve=Reserve(CpuAmount(0)),
            simulation=Simulation(self.cpus, warmup=Seconds(self.warmup_s)),
        )
        arrivals = [
            t.demand if t.clump is None else shapes.arrivals(t.demand, t.job_s, t.clump)
            for t in tenants.values()
        ]
        demand = Series.dense(np.column_stack(arrivals))
        trace = Trace(tuple(tenants), demand, None, len(shapes.times_s))
        note = "Requests are from public traces; their CPU demand is modelled." * public.used
        return replace(trace_scenario(self.name, config, trace), note=note, seed=seed)


def recipe(
    into: dict[str, Recipe], cpus: int, **timing: float
) -> Callable[[Callable[[Shapes, PublicTraces], Tenants]], Recipe]:
    """Registers a function as the scenario of its name, with dashes for underscores."""

    def register(tenants: Callable[[Shapes, PublicTraces], Tenants]) -> Recipe:
        name = tenants.__name__.replace("_", "-")
        into[name] = Recipe(name, cpus, tenants, **timing, exclusive=True)
        return into[name]

    return register
