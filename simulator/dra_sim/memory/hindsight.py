"""The best fixed split of memory, found by replaying each pool under fixed limits."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from dra_daemon.arrays import Counts
from dra_daemon.control.guard import fit
from dra_sim.demand import Series
from dra_sim.memory.pool import Habits
from dra_sim.workload import Bounds, Prices

_Spells: TypeAlias = tuple[tuple[float, float, int], ...]
"""The memory wanted, the weight, and for how many steps both hold."""


def fixed_cost(
    habits: Habits, demand: Series, pool: int, prices: Prices, steps: int
) -> Callable[[float], float]:
    """From a fixed limit to the pool's weighted stall, summed over all steps."""
    starts = np.union1d(demand.steps[pool], prices.steps)
    starts = starts[starts < steps]
    weights = prices.at(starts)[:, pool]
    columns = demand.at(pool, starts), weights, np.diff(starts, append=steps)
    return partial(_replay, habits, tuple(zip(*(c.tolist() for c in columns), strict=True)))


@lru_cache(maxsize=512)
def _replay(habits: Habits, spells: _Spells, limit_bytes: float) -> float:
    pages, cost = habits.warm(spells[0][0], limit_bytes), 0.0
    for wanted, weight, steps in spells:
        for left in range(steps, 0, -1):
            before = pages
            pages, outcome = habits.step(pages, wanted, limit_bytes)
            if pages == before:
                cost += weight * outcome.stalled_tasks * left
                break
            cost += weight * outcome.stalled_tasks
    return cost


def best_blocks(costs: Sequence[Callable[[float], float]], bounds: Bounds) -> Counts:
    """Branch and bound. Costs fall with the limit but have cliffs, so no greedy search will do.

    An untried limit costs at least what the next larger tried one does. Limits are tried until
    the cheapest split by those bounds uses only tried ones.
    """
    spare = bounds.total - int(bounds.minimum.sum())
    least = bounds.minimum.tolist()
    most = np.minimum(bounds.maximum - bounds.minimum, spare).tolist()
    tried: list[dict[int, float]] = [{} for _ in costs]
    untried = list(enumerate(most))
    extra = [0] * len(costs)
    while untried:
        for pool, blocks in untried:
            tried[pool][blocks] = costs[pool](float((least[pool] + blocks) * bounds.unit_size))
        gaps = [{low + 1: high for low, high in pairwise([-1, *sorted(t)])} for t in tried]
        floors = [
            {low: t[high] for low, high in g.items()} for g, t in zip(gaps, tried, strict=True)
        ]
        extra = _cheapest(floors, spare)
        untried = [
            (pool, (blocks + gaps[pool][blocks]) // 2)
            for pool, blocks in enumerate(extra)
            if blocks not in tried[pool]
        ]
    counts = bounds.minimum + extra
    return fit(counts, counts, bounds.maximum, bounds.total, counts.astype(float))


def _cheapest(options: Sequence[dict[int, float]], blocks: int) -> list[int]:
    """One size from each pool's sizes and costs, within `blocks` in all."""
    best, choices = np.zeros(blocks + 1), []
    for sizes in options:
        totals = np.full((len(sizes), blocks + 1), np.inf)
        for row, (size, cost) in enumerate(sizes.items()):
            totals[row, size:] = best[: blocks + 1 - size] + cost
        choices.append(np.array(list(sizes))[totals.argmin(axis=0)])
        best = totals.min(axis=0)
    chosen: list[int] = []
    for choice in reversed(choices):
        chosen.insert(0, int(choice[blocks - sum(chosen)]))
    return chosen
