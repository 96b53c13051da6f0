"""The simulated host, and how it is split when a run starts."""

import numpy as np

from dra_daemon.arrays import Counts
from dra_daemon.backends.interface import Cpu, Holdings, Host, PoolFacts
from dra_daemon.config.schema import Config
from dra_daemon.config.simulation import Simulation
from dra_daemon.control.guard import fit
from dra_daemon.control.limits import Limits, check_limits
from dra_daemon.errors import PolicyKeyError
from dra_sim.ledger import sharing_rows, warmup_steps
from dra_sim.workload import Bounds, Prices, WorkloadModel


def simulation_of(config: Config) -> Simulation:
    if config.simulation is None:
        problem = "missing; a scenario needs it, as in `simulation: {cpus: 32, trace: demand.csv}`"
        raise PolicyKeyError(("simulation",), problem)
    return config.simulation


def host_of(config: Config, model: WorkloadModel) -> Host:
    """Raises PolicyKeyError for a run that would score nothing."""
    simulation = simulation_of(config)
    if not model.steps:
        problem = f"is shorter than one step; make it {model.step_s:g}s or more"
        raise PolicyKeyError(("simulation", "duration"), problem)
    if warmup_steps(config, model) >= model.steps:
        problem = f"leaves nothing to score of the {model.steps * model.step_s:g}s; shorten it"
        raise PolicyKeyError(("simulation", "warmup"), problem)
    # As on Linux, the first thread of every core is numbered before any second one.
    cores = simulation.cpus // simulation.threads_per_core
    return Host(
        tuple(Cpu(cpu, cpu % cores) for cpu in range(simulation.cpus)),
        int(simulation.memory or 0) if model.memory_levels() else 0,
        tuple(PoolFacts(name, can_weigh=True, can_idle=True) for name in model.pools),
        memory_pace_s=model.memory_pace_s,
        slots=model.slots,
        first_sample_s=model.step_s,
    )


class Layout:
    """Raises PolicyKeyError where the policy does not fit the host or the workload."""

    def __init__(self, config: Config, model: WorkloadModel) -> None:
        self.host = host_of(config, model)
        check_limits(config, self.host)
        self._model, self._limits = model, Limits.resolve(config, self.host)
        self._sharing = bool(sharing_rows(config, model))
        self._managed = [config.pool(name).cpus is not None for name in model.pools]
        cpu, memory = self._limits.cpu, self._limits.memory
        self.cpu = Bounds(len(cpu.placer.units), cpu.minimum, cpu.maximum, cpu.placer.cpus_per_unit)
        self.block_bytes = memory.block_bytes
        least, most = (
            np.maximum(np.ceil(size_bytes / self.block_bytes).astype(np.int64), memory.managed)
            for size_bytes in (memory.minimum_bytes, memory.maximum_bytes)
        )
        self.memory = (
            Bounds(memory.blocks, least, most, self.block_bytes) if memory.blocks else None
        )

    def first_holdings(self, prices: Prices | None = None) -> Holdings:
        """An even split within the limits or, given `prices`, the best one by hindsight.

        Where any pool shares, all start free to run anywhere, as on a real host.
        """
        best = None if prices is None else self._model.best_split(self.cpu, self.memory, prices)
        if self._sharing:
            everywhere = frozenset(cpu.id for cpu in self.host.cpus)
            cpus = tuple(everywhere if managed else frozenset() for managed in self._managed)
        else:
            cpus = self._placed(best.cpus if best else even_split(self.cpu))
        if self.memory is None:
            return Holdings(cpus, (None,) * len(cpus))
        blocks = even_split(self.memory) if best is None or best.memory is None else best.memory
        limits_bytes = np.minimum(blocks * self.block_bytes, self._limits.memory.maximum_bytes)
        return Holdings(cpus, tuple(int(limit) or None for limit in limits_bytes))

    def _placed(self, counts: Counts) -> tuple[frozenset[int], ...]:
        placer = self._limits.cpu.placer
        owned = placer.place([frozenset()] * len(counts), counts.tolist())
        return tuple(frozenset(cpu for u in units for cpu in placer.units[u]) for units in owned)


def even_split(bounds: Bounds) -> Counts:
    """What does not divide goes to the first pools."""
    no_need = np.zeros(len(bounds.minimum))
    return fit(bounds.minimum, bounds.minimum, bounds.maximum, bounds.total, no_need)
