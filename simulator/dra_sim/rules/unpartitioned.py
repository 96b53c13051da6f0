"""References with no partition: all pools draw on all CPUs. Work is in CPU-steps."""

from collections.abc import Iterator
from itertools import pairwise
from typing import TypeGuard

import numpy as np

from dra_daemon.arrays import Floats
from dra_sim.demand import WINDOW_STEPS
from dra_sim.queues import CpuQueues, backlogs
from dra_sim.rules.targets import EPSILON
from dra_sim.workload import Bounds, Prices, WorkloadModel


def applies_to(model: WorkloadModel) -> TypeGuard[CpuQueues]:
    """They know only fluid CPU work that piles up, and would ignore what a subclass adds."""
    return type(model) is CpuQueues and bool(model.piles_up.all())


def shared(queues: CpuQueues, cpu: Bounds, prices: Prices) -> Iterator[Floats]:
    """Ideal weights: busy pools share by weight, and what one leaves goes to the others."""
    backlog, cpus = np.zeros(len(queues.pools)), cpu.total * cpu.unit_size
    for arrivals, weights in _windows(queues, cpu, prices):
        result = np.empty_like(arrivals)
        for step, arriving in enumerate(arrivals):
            offered = backlog + arriving
            served = np.minimum(offered, queues.usable_cpus)
            if served.sum() > cpus:
                order = (served / weights).argsort()
                wants, shares = served[order], weights[order]
                # Filling from the smallest want up, the level rises until one cannot be met.
                levels = (cpus - wants.cumsum() + wants) / shares[::-1].cumsum()[::-1]
                served = np.minimum(served, levels.max() * weights)
            result[step] = backlog = offered - served
        yield result


def bound(queues: CpuQueues, cpu: Bounds, prices: Prices) -> Iterator[Floats]:
    """One queue, served in strict order of weight ÷ job length."""
    backlog, cpus = np.zeros(len(queues.pools)), cpu.total * cpu.unit_size
    for arrivals, weights in _windows(queues, cpu, prices):
        result, left = np.empty_like(arrivals), np.full(len(arrivals), float(cpus))
        for pool in np.argsort(-weights * queues.jobs_per_work, kind="stable"):
            capacity = np.minimum(left, queues.usable_cpus[pool])
            result[:, pool] = backlogs(backlog[pool], arrivals[:, pool] - capacity)
            served = arrivals[:, pool] - np.diff(result[:, pool], prepend=backlog[pool])
            left = np.maximum(left - served, 0.0)
        backlog = result[-1]
        yield result


def _windows(queues: CpuQueues, cpu: Bounds, prices: Prices) -> Iterator[tuple[Floats, Floats]]:
    """Arrivals, in stretches over which the weights hold. Pools with `cpus: off` have none."""
    edges = sorted({*range(0, queues.steps, WINDOW_STEPS), *prices.steps.tolist(), queues.steps})
    for start, stop in pairwise(edges):
        # Warm-up is free, but is scheduled by the first weights that count.
        row = max(int(prices.steps.searchsorted(start, side="right")) - 1, 1)
        weights = prices.weights[min(row, len(prices.weights) - 1)]
        yield queues.trace.cpu.window(start, stop) * (cpu.maximum > 0), np.maximum(weights, EPSILON)
