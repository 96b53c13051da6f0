"""Trace scenarios with a `memory` column: CPU queues whose tasks can also stall on memory."""

import math
from itertools import chain

import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Floats
from dra_daemon.config.schema import Config
from dra_daemon.config.simulation import Workload
from dra_sim.demand import ReadAhead, Trace
from dra_sim.layout import simulation_of
from dra_sim.memory.hindsight import best_blocks, fixed_cost
from dra_sim.memory.pool import Habits, Outcome, Pages
from dra_sim.queues import CpuQueues
from dra_sim.workload import (
    PRESSURE_TASKS,
    Bounds,
    Grant,
    MemoryLevels,
    Prices,
    Split,
    Stretch,
    Watch,
)


class MemoryPools(CpuQueues):
    """Stalled tasks wait, and ask for no CPU. Pools without a `memory:` key hold no memory."""

    def __init__(self, config: Config, trace: Trace) -> None:
        super().__init__(config, trace)
        assert trace.memory
        simulation, pools = simulation_of(config), [config.pool(name) for name in self.pools]
        self._demand, self._host_bytes = trace.memory, float(simulation.memory or 0)
        self._managed = [row for row, pool in enumerate(pools) if pool.memory]
        self._habits = [Habits.of(pool.workload or Workload(), simulation) for pool in pools]
        self._pages = [Pages(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)] * len(pools)
        self._outcomes = [Outcome(1.0, 0.0, 0.0, 0.0)] * len(pools)
        self._settled: list[object] = [None] * len(pools)
        """The inputs of each pool's last step, if it changed nothing."""
        self._wanted = ReadAhead(trace.memory.window)
        self._speeds = np.ones((1, len(pools)))

    def advance(self, steps: int, grant: Grant, watch: Watch) -> Stretch:
        limits = grant.memory_limit_bytes.tolist()
        reclaim_to = [math.inf] * len(limits)
        if grant.reclaim_to_bytes is not None:
            reclaim_to = grant.reclaim_to_bytes.tolist()
        watched = [] if watch.memory is None else watch.memory.nonzero()[0].tolist()
        overcommitted = sum(limits[pool] for pool in self._managed) > self._host_bytes
        pages: list[list[Pages]] = []
        outcomes: list[list[Outcome]] = []
        for wanted in self._wanted.rows(self.step, steps).tolist():
            if not (self.step or pages):
                self._warm_up(wanted, limits)
            self._step(wanted, limits, reclaim_to, overcommitted)
            pages.append(self._pages.copy())
            outcomes.append(self._outcomes.copy())
            if watched and any(self._outcomes[pool].pressure > PRESSURE_TASKS for pool in watched):
                break

        flat = np.fromiter(chain.from_iterable(chain.from_iterable(outcomes)), float)
        table = flat.reshape(len(outcomes), len(limits), -1).transpose(2, 0, 1)
        self._speeds = table[0]
        cpu = super().advance(len(outcomes), grant, watch)
        # Pressure on the CPUs may have ended the stretch sooner.
        ran = len(cpu.waiting)
        self._pages, self._outcomes = pages[ran - 1], outcomes[ran - 1]
        _, stalled, pressure, refaults = table[:, :ran]
        return Stretch(cpu.waiting + stalled, cpu.cpu_busy, cpu.cpu_waiting, pressure, refaults)

    def memory_levels(self) -> MemoryLevels:
        used = np.array([pages.used for pages in self._pages]).round()
        anonymous, _, _, streamed, *_ = np.array(self._pages).T.round()
        return MemoryLevels(used, used - streamed, anonymous)

    def best_split(self, cpu: Bounds, memory: Bounds | None, prices: Prices) -> Split:
        split = super().best_split(cpu, memory, prices)
        if memory is None:
            return split
        costs = [
            fixed_cost(habits, self._demand, pool, prices, self.steps)
            for pool, habits in enumerate(self._habits)
        ]
        return replace(split, memory=best_blocks(costs, memory))

    def _arrivals(self, steps: int) -> Floats:
        arrivals = super()._arrivals(steps)
        return arrivals * self._speeds[: len(arrivals)]

    def _warm_up(self, wanted: list[float], limits: list[float]) -> None:
        for pool in self._managed:
            limit = min(limits[pool], self._host_bytes - sum(p.used for p in self._pages))
            self._pages[pool] = self._habits[pool].warm(wanted[pool], limit)

    def _step(
        self, wanted: list[float], limits: list[float], reclaim_to: list[float], overcommitted: bool
    ) -> None:
        pages = self._pages
        for pool in self._managed:
            limit = limits[pool]
            if overcommitted:
                # On a full host, a pool waits for another to be shrunk.
                others = sum(p.used for p in pages) - pages[pool].used
                limit = min(limit, max(self._host_bytes - others, pages[pool].used))
            inputs = pages[pool], wanted[pool], limit, reclaim_to[pool]
            if inputs != self._settled[pool]:
                pages[pool], self._outcomes[pool] = self._habits[pool].step(*inputs)
                self._settled[pool] = inputs if pages[pool] == inputs[0] else None
