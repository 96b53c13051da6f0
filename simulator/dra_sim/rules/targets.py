"""From what each pool wants to an allocation of the CPUs there are."""

import heapq

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.interface import Market, Proposal

# Keeps 0.8 × 5 from rounding up to 5 CPUs through a floating-point hair.
EPSILON = 1e-9


def rounded_up(values: Floats) -> Counts:
    return np.ceil(values - EPSILON).astype(np.int64)


def water_fill(wanted: Counts, weights: Floats, minimum: Counts, total: int) -> Counts:
    """Share `total` by weight, giving nobody more than it wants or less than its minimum."""
    excess = int(wanted.sum()) - total
    if excess <= 0:
        return wanted
    counts, least = wanted.tolist(), minimum.tolist()
    per_unit = (1 / np.maximum(weights, EPSILON)).tolist()
    fullest = [((0.5 - n) * per_unit[p], p) for p, n in enumerate(counts) if n > least[p]]
    heapq.heapify(fullest)
    for _ in range(excess):
        _, pool = heapq.heappop(fullest)
        counts[pool] -= 1
        if counts[pool] > least[pool]:
            heapq.heappush(fullest, ((0.5 - counts[pool]) * per_unit[pool], pool))
    return np.array(counts)


def claim(targets: Counts, weights: Floats, market: Market) -> Proposal | None:
    """Grow pools to their targets from those furthest above theirs. The unclaimed stays put."""
    targets = np.minimum(np.maximum(targets, market.minimum), market.maximum)
    if (targets <= market.held).all():
        return None
    targets = water_fill(targets, weights, market.minimum, int(market.held.sum()))
    spare = np.maximum(market.held - targets, 0)
    for _ in range(int(np.maximum(targets - market.held, 0).sum())):
        spare[spare.argmax()] -= 1
    return Proposal(targets + spare)
