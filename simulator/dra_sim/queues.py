"""Each pool as a fluid queue of CPU work: the model behind trace scenarios."""

import heapq
from collections.abc import Callable, Iterator
from itertools import islice
from operator import add, mul, sub

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.config.schema import Config
from dra_daemon.config.simulation import STEP_S, Workload
from dra_sim.demand import ReadAhead, Trace
from dra_sim.workload import (
    UNCONFINED_CPUS,
    Bounds,
    Grant,
    Prices,
    Split,
    Stretch,
    Watch,
    WorkloadModel,
)


def backlogs(start: Floats | float, growth: Floats) -> Floats:
    """Lindley's recursion b = max(0, b + growth) down the first axis, without a loop."""
    unbounded = growth.cumsum(axis=0) + start
    backlog: Floats = unbounded - np.minimum(np.minimum.accumulate(unbounded, axis=0), 0.0)
    return backlog


class CpuQueues(WorkloadModel):
    """Work is counted in CPU-steps: what one CPU serves in one step."""

    def __init__(self, config: Config, trace: Trace) -> None:
        self.trace = trace
        self.pools, self.steps, self.wall_start_s = trace.pools, trace.steps, trace.wall_start_s
        workloads = [config.pool(name).workload or Workload() for name in self.pools]
        self.piles_up = np.array([workload.piles_up for workload in workloads])
        self._all_pile_up = self.piles_up.all()
        # Threads that never rest are all visible, and each CPU that they lack is one waiting.
        self.jobs_per_work = np.where(self.piles_up, [STEP_S / w.job for w in workloads], 1.0)
        self.threads = np.where(self.piles_up, [w.threads for w in workloads], UNCONFINED_CPUS)
        self.usable_cpus = np.array([w.usable_cpus or UNCONFINED_CPUS for w in workloads], float)
        self.step = 0
        self.backlog = np.zeros(len(self.pools))
        self._work = ReadAhead(trace.cpu.window)

    def advance(self, steps: int, grant: Grant, watch: Watch) -> Stretch:
        if grant.kernel or not self._all_pile_up:
            return self._step_by_step(self._arrivals(steps), grant, watch)
        cpus = np.minimum(grant.cpus, self.usable_cpus)
        visible = np.maximum(self.threads - cpus, 0.0)
        arrivals = self._arrivals(steps)
        lost = grant.lost_cpus
        if len(arrivals) == 1 or lost is not None:
            offered = arrivals[:1] + self.backlog
            if lost is None:
                busy = served = np.minimum(offered, cpus)
            else:
                served = np.minimum(offered, np.minimum(grant.cpus - lost, cpus))
                busy = np.minimum(offered, cpus)
            backlog = offered - served
        else:
            backlog = backlogs(self.backlog, arrivals - cpus)
            busy = np.minimum(arrivals + np.concatenate((self.backlog[None], backlog[:-1])), cpus)
        waiting = backlog * self.jobs_per_work
        shown = np.minimum(waiting, visible)
        if (ran := watch.steps_until_pressed(shown)) < len(shown):
            backlog, waiting, busy, shown = (a[:ran] for a in (backlog, waiting, busy, shown))
        self.step += len(backlog)
        self.backlog = backlog[-1]
        return Stretch(waiting, busy, shown)

    def _step_by_step(self, arrivals: Floats, grant: Grant, watch: Watch) -> Stretch:
        """For what has no closed form. Plain lists are quicker than arrays of a few pools."""
        kernel, lost = grant.kernel, grant.lost_cpus
        most = np.minimum(grant.cpus, self.usable_cpus)
        if kernel:
            most = np.minimum(most, self.threads)
        most_cpus, keeps = most.tolist(), self.piles_up.tolist()
        backlog, rows = self.backlog.tolist(), []
        for arriving in arrivals.tolist():
            offered = list(map(add, map(mul, backlog, keeps), arriving))
            wants = list(map(min, offered, most_cpus))
            cpus = kernel.available(wants) if kernel else most_cpus
            served = running = list(map(min, wants, cpus))
            if lost is not None:
                served = np.clip(cpus - lost, 0.0, running).tolist()
            backlog = list(map(sub, offered, served))
            rows.append((running, backlog))
        busy, left = np.array(rows).transpose(1, 0, 2)
        waiting = left * self.jobs_per_work
        if kernel:
            waiting += kernel.wakeup_waiting(busy) * self.piles_up
        shown = np.minimum(waiting, np.maximum(self.threads - busy, 0.0))
        ran = watch.steps_until_pressed(shown)
        self.step += ran
        self.backlog = left[ran - 1]
        return Stretch(waiting[:ran], busy[:ran], shown[:ran])

    def _arrivals(self, steps: int) -> Floats:
        return self._work.rows(self.step, steps)

    def fixed_cost(self, pool: int, prices: Prices) -> Callable[[float], float]:
        """The pool's weighted waiting on a fixed number of CPUs, summed over all steps."""
        return _FixedCost(self, pool, prices)

    def best_split(self, cpu: Bounds, memory: Bounds | None, prices: Prices) -> Split:
        spare = cpu.total - int(cpu.minimum.sum())
        *_, (counts, _) = islice(self.best_splits(cpu, prices), spare + 1)
        return Split(counts)

    def best_splits(self, cpu: Bounds, prices: Prices) -> Iterator[tuple[Counts, float]]:
        """From the minimums up, a unit at a time: the best fixed split, and its summed cost.

        A pool's backlog is convex in its CPUs, so adding each unit where it saves most is exact.
        """
        counts = cpu.minimum.copy()
        curves = [self.fixed_cost(pool, prices) for pool in range(len(counts))]
        costs = [
            curve(count * cpu.unit_size if most else UNCONFINED_CPUS)
            for curve, count, most in zip(curves, counts, cpu.maximum, strict=True)
        ]
        offers: list[tuple[float, int, int, float]] = []

        def offer(pool: int) -> None:
            if counts[pool] < cpu.maximum[pool]:
                cost = curves[pool]((counts[pool] + 1) * cpu.unit_size) if costs[pool] else 0.0
                heapq.heappush(offers, (cost - costs[pool], int(counts[pool]), pool, cost))

        for pool in range(len(counts)):
            offer(pool)
        yield counts.copy(), sum(costs)
        while offers:
            _, _, pool, costs[pool] = heapq.heappop(offers)
            counts[pool] += 1
            offer(pool)
            yield counts.copy(), sum(costs)


class _FixedCost:
    def __init__(self, queues: CpuQueues, pool: int, prices: Prices) -> None:
        demand = queues.trace.cpu
        starts = np.sort(np.concatenate((demand.steps[pool], prices.steps)), kind="stable")
        starts = starts[starts < queues.steps]
        self._lengths = np.diff(starts, append=queues.steps)
        self._arrivals = demand.at(pool, starts)
        self._prices = prices.at(starts)[:, pool] * queues.jobs_per_work[pool]
        self._usable_cpus = queues.usable_cpus[pool]
        self._piles_up = queues.piles_up[pool]

    def __call__(self, cpus: float) -> float:
        # While demand holds, the backlog is an arithmetic series until it runs out.
        growth = self._arrivals - min(cpus, self._usable_cpus)
        if not self._piles_up:
            return float(self._prices @ (np.maximum(growth, 0.0) * self._lengths))
        before = np.concatenate(([0.0], backlogs(0.0, growth * self._lengths)[:-1]))
        lasts = np.divide(before, -growth, out=np.full_like(before, np.inf), where=growth < 0)
        terms = np.minimum(self._lengths, np.floor(lasts))
        return float(self._prices @ (terms * (before + growth * (terms + 1) / 2)))
