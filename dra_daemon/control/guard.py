"""The checks that no policy gets past: bounds, totals and the rate of writes."""

import math
from itertools import pairwise

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.interface import (
    Decision,
    FenceMarket,
    FenceProposal,
    Market,
    Observation,
    Proposal,
)

LEAST_LOOK_GAP_S = 0.05


def vet(decision: Decision, seen: Observation) -> None:
    """Raise unless acting on the decision keeps every pool within its bounds."""
    if not decision.next_look_s > 0 or decision.next_look_s == np.inf:
        raise ValueError(f"it asked for its next look in {decision.next_look_s} s")
    for proposal, market in ((decision.cpu, seen.cpu), (decision.memory, seen.memory)):
        _vet_proposal(proposal, market)
        if proposal and market and proposal.counts is not market.held:
            _vet_total(proposal.counts, market)
    _vet_proposal(decision.fences, seen.fences)
    if decision.fences and seen.fences:
        _vet_fences(decision.fences, seen.fences)


def _vet_proposal(proposal: Proposal | None, market: Market | None) -> None:
    if proposal is None:
        return
    if market is None:
        raise ValueError("it moved a resource that is not managed")
    for values in (proposal.gain, proposal.loss):
        # NaN compares false with everything, so a policy full of it would never move again.
        if values is not None and (values.shape != market.held.shape or _has_nan(values)):
            raise ValueError(f"it valued units at {values}")
    counts = proposal.counts
    if counts is market.held:
        return
    if counts.dtype.kind != "i" or counts.shape != market.held.shape:
        raise ValueError(f"it answered {counts}, not one whole number a pool")
    if ((counts < market.minimum) | (counts > market.maximum)).any():
        raise ValueError(f"it answered {counts}, outside the pools' limits")


def _vet_total(counts: Counts, market: Market) -> None:
    if counts.sum() != market.held.sum():
        raise ValueError(f"it shared out {counts.sum()} units of {market.held.sum()}")


def _vet_fences(proposal: FenceProposal, market: FenceMarket) -> None:
    if proposal.idle.shape != market.idle.shape or (proposal.idle > market.can_idle).any():
        raise ValueError(f"it answered {proposal.idle} for the idle class, which is not allowed")
    fences = set(zip(market.tiers.tolist(), proposal.counts.tolist(), strict=True))
    for (tier, units), (lighter, its_units) in pairwise(sorted(fences)):
        if tier >= 0 and (lighter == tier or its_units > units):
            raise ValueError(f"it answered {proposal.counts}, fences that do not nest")


def _has_nan(values: Floats) -> bool:
    """Several times quicker than numpy on short arrays."""
    return any(map(math.isnan, values.tolist()))


def fit(counts: Counts, minimum: Counts, maximum: Counts, total: int, need: Floats) -> Counts:
    """The nearest counts within the bounds that add up to `total`, or come closest to it.

    Units come from the pool with the most beyond its `need`, and go to the one with the least.
    """
    fitted: Counts = np.minimum(np.maximum(counts, minimum), maximum)
    shortfall = total - int(fitted.sum())
    direction, bound = (1, maximum) if shortfall > 0 else (-1, minimum)
    for _ in range(abs(shortfall) if len(fitted) else 0):
        claims = np.where(fitted == bound, -np.inf, direction * (need - fitted))
        pool = claims.argmax()
        if fitted[pool] == bound[pool]:
            break
        fitted[pool] += direction
    return fitted


class WriteBudget:
    """A token bucket that holds one second's writes. A change may overdraw it, once."""

    def __init__(self) -> None:
        self._owed = 0.0
        self._time_s = 0.0

    def allows(self, now_s: float, per_second: float) -> bool:
        if now_s > self._time_s:
            self._owed = max(0.0, self._owed - (now_s - self._time_s) * per_second)
            self._time_s = now_s
        return self._owed < per_second

    def spend(self, writes: int) -> None:
        self._owed += writes


class Backoff:
    """Pools whose writes fail are left alone for a while, longer each time in a row."""

    def __init__(self, longest_s: float) -> None:
        self._longest_s = longest_s
        self._last: dict[int, tuple[float, float]] = {}
        self.resting: dict[int, float] = {}
        """When each such pool may be tried again."""

    def fail(self, pool: int, now_s: float) -> None:
        failed_s, pause_s = self._last.get(pool, (-np.inf, 0.0))
        in_a_row = now_s - failed_s < pause_s + 2 * self._longest_s
        pause_s = min(2 * pause_s, self._longest_s) if in_a_row else 0.25
        self._last[pool] = now_s, pause_s
        self.resting[pool] = now_s + pause_s

    def release(self, now_s: float) -> bool:
        """End the rests that are over, and say whether there were any."""
        over = [pool for pool, until_s in self.resting.items() if until_s <= now_s]
        for pool in over:
            del self.resting[pool]
        return bool(over)
