"""The score of one run: weighted waiting, plus the cost of every unit moved."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.config.schedule import scheduled
from dra_daemon.config.schema import Config
from dra_sim.workload import Prices, WorkloadModel

BATCH_STEPS = 4096


class Allocation(NamedTuple):
    """From `step` on, by pool. A resource that is not managed is 0."""

    step: int
    cpus: tuple[int, ...]
    memory_bytes: tuple[int, ...]


def warmup_steps(config: Config, model: WorkloadModel) -> int:
    return round(config.simulation.warmup / model.step_s) if config.simulation else 0


def sharing_rows(config: Config, model: WorkloadModel) -> list[int]:
    """The pools that share CPUs, heaviest first."""
    rows = [row for row, name in enumerate(model.pools) if config.shares(name) and not model.slots]
    return sorted(rows, key=lambda row: -config.pool(model.pools[row]).weight)


def prices_of(config: Config, model: WorkloadModel) -> Prices:
    first = warmup_steps(config, model)
    steps, weights = [0], [[0.0] * len(model.pools)]
    # Schedules name times of day to the minute.
    minute = round(60 / model.step_s)
    next_minute = first + round(-(model.wall_start_s + first * model.step_s) % 60 / model.step_s)
    varies = any(pool.schedule for pool in config.pools.values())
    for step in (first, *range(next_minute, model.steps if varies else 0, minute)):
        in_force = scheduled(config, model.wall_start_s + (step + 0.5) * model.step_s)
        now = [in_force.pool(name).weight for name in model.pools]
        if now != weights[-1]:
            steps.append(step)
            weights.append(now)
    return Prices(np.array(steps), np.array(weights, float))


class Ledger:
    """Its totals cover the steps after warm-up, and the moves that apply from one of them."""

    def __init__(
        self,
        config: Config,
        model: WorkloadModel,
        cpus_per_unit: int,
        block_bytes: int,
        timeline: bool = True,
    ) -> None:
        self.first_step = warmup_steps(config, model)
        self.prices = prices_of(config, model)
        self.allocations: deque[Allocation] = deque(maxlen=None if timeline else 0)
        self.looks = self.writes = 0
        self._unit_sizes = cpus_per_unit, block_bytes
        own = [config.pool(name).transfer_cost for name in model.pools]
        default = config.transfer_cost
        self._transfer_costs = (
            [default.cpu if cost.cpu is None else cost.cpu for cost in own],
            [default.memory if cost.memory is None else cost.memory for cost in own],
        )
        self._sharing = sharing_rows(config, model)
        self._lists: Sequence[frozenset[int]] = ()
        self._unscored: list[Floats] = []
        self._step = self._unscored_steps = 0
        self._task_steps = np.zeros(len(model.pools))
        self._uncharged: list[Allocation] = []
        self._weighted_task_steps = self._moved_units = self._transfer_cost = 0.0

    def add_waiting(self, waiting: Floats) -> None:
        self._unscored.append(waiting)
        self._unscored_steps += len(waiting)
        if self._unscored_steps >= BATCH_STEPS:
            self._score()

    def allocate(self, step: int, lists: Sequence[frozenset[int]], memory: tuple[int, ...]) -> None:
        """From `step` on the pools may run on these CPUs, and have this many bytes."""
        allocation = Allocation(step, tuple(map(len, lists)), memory)
        if not self.allocations or allocation[1:] != self.allocations[-1][1:]:
            self.allocations.append(allocation)
        if self._sharing:
            allocation = allocation._replace(cpus=self._cross_fences(step, lists))
        self._uncharged.append(allocation)
        if len(self._uncharged) >= BATCH_STEPS:
            self._charge()

    def _cross_fences(self, step: int, lists: Sequence[frozenset[int]]) -> tuple[int, ...]:
        """Charge the fences that moved. Returns what is left to charge as a split's counts.

        In that split the shared CPUs are all the heaviest sharing pool's.
        """
        heaviest, costs = self._sharing[0], self._transfer_costs[0]
        before, self._lists = self._lists or lists, tuple(lists)
        shared, shared_before = (
            frozenset().union(*(each[row] for row in self._sharing)) for each in (lists, before)
        )
        # Pools of one weight have one fence, which is paid for once.
        fences = {(before[row], lists[row]): row for row in self._sharing}
        for (old, new), row in fences.items() if step >= self.first_step else ():
            crossed = abs(len(new & shared_before) - len(old & shared)) / self._unit_sizes[0]
            self._moved_units += crossed
            self._transfer_cost += crossed * (costs[row] + costs[heaviest])
        counts = [len(cpus - shared) for cpus in lists]
        counts[heaviest] = len(shared)
        return tuple(counts)

    def waiting(self) -> tuple[Floats, float]:
        """Waiting tasks summed over steps: by pool, and weighted over all."""
        self._score()
        return self._task_steps, self._weighted_task_steps

    def transfers(self) -> tuple[float, float]:
        """The units that changed hands, each counted once, and what that cost."""
        self._charge()
        return self._moved_units, self._transfer_cost

    def _charge(self) -> None:
        steps, *resources = map(np.array, zip(*self._uncharged, strict=True))
        for held, size, costs in zip(
            resources, self._unit_sizes, self._transfer_costs, strict=True
        ):
            changes = np.diff(held, axis=0)[steps[1:] >= self.first_step] / size
            # Each unit leaves one pool and enters another, unless it was free or stays so.
            moved = np.abs(changes).sum(axis=1) + np.abs(changes.sum(axis=1))
            self._moved_units += float(moved.sum()) / 2
            self._transfer_cost += float(np.abs(changes).sum(axis=0) @ costs)
        del self._uncharged[:-1]

    def _score(self) -> None:
        if not self._unscored:
            return
        waiting = np.concatenate(self._unscored)
        steps = self._step + np.arange(len(waiting))
        weights = self.prices.at(steps)
        self._task_steps += waiting[steps >= self.first_step].sum(axis=0)
        self._weighted_task_steps += float((waiting * weights).sum())
        self._step += len(waiting)
        self._unscored, self._unscored_steps = [], 0
