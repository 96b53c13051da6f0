"""A scenario: a policy file, and the work that its pools are given."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.config.load import load, locating
from dra_daemon.config.schema import Config
from dra_daemon.config.simulation import STEP_S
from dra_daemon.errors import PolicyKeyError
from dra_sim.demand import Series, Trace
from dra_sim.jobs import JobQueues
from dra_sim.layout import Layout, simulation_of
from dra_sim.ledger import sharing_rows
from dra_sim.queues import CpuQueues
from dra_sim.trace_file import read_trace
from dra_sim.workload import WorkloadModel

FAR_BEYOND_RATIO = 2


class Scenario(Struct, frozen=True):
    name: str
    config: Config
    model: Callable[[], WorkloadModel]
    """Each call starts the same arrivals afresh."""
    policies: tuple[str, ...] = ()
    """Those to compare when none is named. Empty for the usual ones."""
    note: str = ""
    """What a reader of the results must know."""
    sources: tuple[Path, ...] = ()
    """The files that it was read from."""
    remarks: tuple[str, ...] = ()
    """What looks like a mistake in them. It is said before the run, which may be long."""
    seed: int = 0
    """Fixes the noise of the kernel and of samples."""

    @property
    def shares(self) -> bool:
        return bool(sharing_rows(self.config, self.model()))

    def with_simulation(self, **changes: object) -> "Scenario":
        simulation = replace(simulation_of(self.config), **changes)
        return replace(self, config=replace(self.config, simulation=simulation))


def file_scenario(path: Path, seed: int = 0) -> Scenario:
    """Raises InputError, with the file and line, for all that would stop a run."""
    policy_file = load(path)
    with locating(policy_file):
        scenario = scenario_of(path.stem, policy_file.config, seed)
        Layout(scenario.config, scenario.model())
    trace = simulation_of(scenario.config).trace
    return replace(scenario, sources=(*policy_file.files, *([trace] if trace else [])))


def scenario_of(name: str, config: Config, seed: int = 0) -> Scenario:
    simulation = simulation_of(config)
    if any(pool.workload and pool.workload.slots for pool in config.pools.values()):
        from dra_sim.paper.workload import SlotModel

        policies = "static", "reactive", "frl", "dra"
        return Scenario(name, config, partial(SlotModel, config, seed), policies, seed=seed)
    if simulation.trace:
        trace = read_trace(simulation.trace, list(config.pools), bool(simulation.memory))
    elif simulation.duration:
        idle = Series.dense(np.zeros((1, len(config.pools))))
        trace = Trace(tuple(config.pools), idle, None, round(simulation.duration / STEP_S))
    else:
        problem = "no work is described; add `trace: demand.csv`, with the columns time,pool,cpu"
        raise PolicyKeyError(("simulation",), problem)
    remarks = (*trace.remarks, *_beyond_the_host(trace, simulation.cpus))
    return replace(trace_scenario(name, config, trace), remarks=remarks, seed=seed)


def _beyond_the_host(trace: Trace, host_cpus: int) -> Iterator[str]:
    for pool, steps, cpus in zip(trace.pools, trace.cpu.steps, trace.cpu.values, strict=True):
        mean_cpus = float(np.diff(steps, append=trace.steps) @ cpus) / max(trace.steps, 1)
        if mean_cpus > FAR_BEYOND_RATIO * host_cpus:
            yield (
                f"On average {pool} asks for {mean_cpus:,.0f} CPUs, and the host has {host_cpus}. "
                "The cpu column is in CPUs: convert it if it holds percent or a counter."
            )


def trace_scenario(name: str, config: Config, trace: Trace) -> Scenario:
    simulation = simulation_of(config)
    if simulation.duration:
        trace = replace(trace, steps=min(trace.steps, round(simulation.duration / STEP_S)))
    absent = [
        pool for pool, rows in zip(trace.pools, trace.cpu.steps, strict=True) if not len(rows)
    ]
    note = f"The trace has no rows for {', '.join(absent)}, taken as idle." if absent else ""
    if simulation.memory and trace.memory:
        if simulation.whole_jobs:
            problem = "whole jobs are simulated for CPUs only; remove this key or `memory`"
            raise PolicyKeyError(("simulation", "whole_jobs"), problem)
        from dra_sim.memory.model import MemoryPools

        return Scenario(name, config, partial(MemoryPools, config, trace), note=note)
    if simulation.memory:
        note = f"{note} The trace has no memory column, so only CPUs are simulated.".strip()
    model = JobQueues if simulation.whole_jobs else CpuQueues
    return Scenario(name, config, partial(model, config, trace), note=note)
