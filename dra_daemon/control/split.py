"""Which CPUs each exclusive pool has. Here all the pools that share count as one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.backends.interface import Sample
from dra_daemon.control.guard import Backoff, fit
from dra_daemon.control.limits import CpuBounds
from dra_daemon.control.roster import Roster
from dra_daemon.policies.interface import Market

CpuSets = tuple[frozenset[int], ...]
_NONE: frozenset[int] = frozenset()
_LONGEST_BACKOFF_S = 8.0
_STARTUP_S = 5.0
"""Runtimes count their CPUs once, as they start. For this long a pool has its weight's share."""
_STARTUP_COST, _STARTUP_CREDIT_S = 12.0, 180.0
"""Each second of that takes this many to earn again: three starts in a row, then one a minute."""


class Stake(Struct, frozen=True):
    """One pool's part of the split. It outlives a change of policy or of host."""

    cpus: frozenset[int] = _NONE
    holds_until_s: float = 0.0
    starting_until_s: float = -math.inf
    earned_at_s: float = -math.inf
    """When its start-up periods so far will all have been earned again."""


class Split:
    """Each look calls `open`, then `settle` if it may write.

    The intended split is the truth while writes succeed, so drift is repaired. After a failed
    write the live one is, and the pool that failed is left as it is for a while.
    """

    def __init__(
        self, bounds: CpuBounds, roster: Roster, slots: bool, earlier: Mapping[str, Stake]
    ) -> None:
        self._bounds, self._roster, self._slots = bounds, roster, slots
        self._placer = bounds.placer
        self._managed = bounds.maximum > 0
        self._rehearsing = bool(roster.rehearsed.any())
        self._holding_time = bool(bounds.min_hold_s.any())
        stakes = [earlier.get(name, Stake()) for name in roster.names]
        self._hold_until_s = np.array([stake.holds_until_s for stake in stakes], dtype=float)
        self._starting_until_s = [stake.starting_until_s for stake in stakes]
        self._earned_at_s = [stake.earned_at_s for stake in stakes]
        self._backoff = Backoff(_LONGEST_BACKOFF_S)
        self._adopted = False
        self._swappable: list[int] = []
        self._maximum = bounds.maximum
        self._fitted: Counts | None = None
        self.minimum = bounds.minimum
        self.written: list[int] = []
        self.resting = self._backoff.resting
        self.owned = [self._placer.units_in(stake.cpus) for stake in stakes]
        self.cpus: CpuSets = tuple(stake.cpus for stake in stakes)
        self.held = _sizes(self.owned)

    def stakes(self) -> dict[str, Stake]:
        times_s = self._hold_until_s.tolist(), self._starting_until_s, self._earned_at_s
        stakes = map(Stake, self.cpus, *times_s)
        return dict(zip(self._roster.names, stakes, strict=True))

    def write_failed(self, pool: int, now_s: float) -> None:
        self._backoff.fail(pool, now_s)
        self._adopted = False

    def open(self, sample: Sample, live: CpuSets, busy: Floats, waiting: Floats) -> Market:
        """The market as the policy should see it: already within the bounds."""
        per_unit = self._placer.cpus_per_unit
        if per_unit > 1:
            busy, waiting = busy / per_unit, waiting / per_unit
        if self._backoff.resting and self._backoff.release(sample.time_s):
            self._adopted = False
        if not self._adopted:
            self._adopt(live)
            # Until the last write has ended, what is live can still change.
            self._adopted = not sample.writing
            self._fitted = None
        if self._fitted is None:
            total = len(self._placer.units)
            self._fitted = fit(self._with_newcomers(busy), self.minimum, self._maximum, total, busy)

        held, minimum = self._fitted, self.minimum
        if self._slots:
            minimum = np.maximum(minimum, np.minimum(np.ceil(busy).astype(np.int64), held))
        if self._holding_time:
            minimum = np.where(self._hold_until_s > sample.time_s, held, minimum)
        for name in sample.started.intersection(self._roster.names):
            self._start_up(self._roster.names.index(name), sample.time_s)
        if max(self._starting_until_s, default=0.0) > sample.time_s:
            minimum = self._with_startups(minimum, sample.time_s)
            held = fit(held, minimum, self._maximum, len(self._placer.units), busy)
        if self._rehearsing:
            # Work beyond a would-be allocation would have waited, and waiting work used more.
            lacking = np.maximum(held - _sizes(live) / per_unit, 0.0)
            served = np.minimum(busy + np.minimum(waiting, lacking), held)
            shift = (served - busy) * self._roster.rehearsed
            busy, waiting = busy + shift, np.maximum(waiting - shift, 0.0)
        return Market(held, minimum, self._maximum, self._bounds.transfer_cost, busy, waiting)

    def settle(self, counts: Counts, now_s: float) -> None:
        owned = self._placer.place(self.owned, counts.tolist(), self._swappable)
        before = self.held
        self._intend(owned)
        if self._holding_time:
            until_s = now_s + self._bounds.min_hold_s
            self._hold_until_s = np.where(self.held > before, until_s, self._hold_until_s)
        # Placement can fall short of the counts. The next market starts from what it did.
        self._fitted = None if (self.held < self.minimum).any() else self.held

    def _start_up(self, pool: int, now_s: float) -> None:
        longer_s = now_s + _STARTUP_S - max(self._starting_until_s[pool], now_s)
        earned_at_s = max(self._earned_at_s[pool], now_s) + _STARTUP_COST * longer_s
        if earned_at_s <= now_s + _STARTUP_CREDIT_S:
            self._starting_until_s[pool], self._earned_at_s[pool] = now_s + _STARTUP_S, earned_at_s

    def _with_startups(self, minimum: Counts, now_s: float) -> Counts:
        """Other pools' minimums, pins and pauses come first."""
        units, weights = len(self._placer.units), self._bounds.weights
        shares = np.rint(units * weights / (weights.sum() or 1.0)).astype(np.int64)
        starting = np.greater(self._starting_until_s, now_s)
        wanted = np.maximum(minimum, np.minimum(shares, self._maximum) * starting)
        return fit(wanted, minimum, wanted, units, np.zeros(len(wanted)))

    def _intend(self, owned: list[frozenset[int]]) -> None:
        self.cpus = tuple(
            cpus if units is before else self._placer.cpus_in(pool, units)
            for pool, (units, before, cpus) in enumerate(
                zip(owned, self.owned, self.cpus, strict=True)
            )
        )
        self.owned, self.held = owned, _sizes(owned)

    def _adopt(self, live: CpuSets) -> None:
        """Take over as much of the live split as is a split."""
        roster, bounds = self._roster, self._bounds
        untouchable = roster.paused | roster.hands_off
        untouchable[list(self._backoff.resting)] = True
        claims = [
            _NONE if not managed else units if rehearsed and units else self._placer.units_in(cpus)
            for managed, rehearsed, units, cpus in zip(
                self._managed, roster.rehearsed, self.owned, live, strict=True
            )
        ]
        owned = self._resolve(claims, untouchable & self._managed)
        self.cpus = tuple(self._placer.cpus_in(pool, units) for pool, units in enumerate(owned))
        self.owned, self.held = owned, _sizes(owned)
        self.written = np.flatnonzero(self._managed & ~untouchable & ~roster.rehearsed).tolist()
        movable = self._managed & ~untouchable & (bounds.min_hold_s == 0)
        self._swappable = np.flatnonzero(movable).tolist()

        fixed = untouchable & (self.held > 0)
        minimum = np.where(fixed, self.held, bounds.minimum)
        self._maximum = np.where(fixed, self.held, bounds.maximum)
        # On a host that has shrunk the largest minimums yield first; one unit a pool comes last.
        for least in (np.minimum(minimum, 1), 0):
            if minimum.sum() > len(self._placer.units):
                floor = np.where(fixed, minimum, least)
                minimum = fit(minimum, floor, minimum, len(self._placer.units), np.zeros(len(live)))
        self.minimum = minimum
        self._maximum = np.where(minimum > 0, self._maximum, 0)

    def _resolve(self, claims: list[frozenset[int]], untouchable: Flags) -> list[frozenset[int]]:
        """One owner for each unit, or none where several pools have an equal claim."""
        owners: dict[int, int] = {}
        unserved = int(self._managed.sum())
        for pool in np.flatnonzero(untouchable).tolist():
            # The others keep off what dra may not change, if that leaves each of them a unit.
            taken = claims[pool].difference(owners)
            if taken and len(self._placer.units) - len(owners) - len(taken) >= unserved - 1:
                owners.update(dict.fromkeys(taken, pool))
                unserved -= 1
        rivals = defaultdict(list)
        for pool, units in enumerate(claims):
            for unit in units.difference(owners):
                rivals[unit].append((unit not in self.owned[pool], len(units), pool))
        for unit, ranks in rivals.items():
            # The intended owner wins; failing that, the pool that is confined most narrowly.
            first, *rest = sorted(ranks)
            if not rest or first[:2] != rest[0][:2]:
                owners[unit] = first[2]
        owned = defaultdict(list)
        for unit, pool in owners.items():
            owned[pool].append(unit)
        return [frozenset(owned[pool]) for pool in range(len(claims))]

    def _with_newcomers(self, busy: Floats) -> Counts:
        """A pool that has nothing yet starts with what a split by use would give it."""
        newcomers = (self.held == 0) & (self._maximum > 0)
        if not newcomers.any():
            return self.held
        by_use = fit(self.minimum, self.minimum, self._maximum, len(self._placer.units), busy)
        return np.where(newcomers, by_use, self.held)


def _sizes(sets: Sequence[frozenset[int]]) -> Counts:
    return np.array([len(members) for members in sets], dtype=np.int64)
