"""How much memory each pool is meant to have, and the writes that bring its limit there."""

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.backends.interface import Change, MemorySample, Sample, SetMemoryLimit, ShrinkMemory
from dra_daemon.control.guard import Backoff, fit
from dra_daemon.control.headroom import LEAST_HEADROOM_BYTES, Headroom
from dra_daemon.control.limits import MemoryBounds
from dra_daemon.control.roster import Roster
from dra_daemon.policies.interface import MemoryMarket

_LONGEST_BACKOFF_S = 4.0
_FRUITLESS_SHRINK_GAP_S = 2.0
_FRUITLESS_CUTS = 3
_EXCUSED_S = 30.0
"""A donor whose limit will not come down keeps it for this long, if others can give instead."""
_SHRINK_STEP_RATIO = 1 / 64
_IDLE_HEADROOM_RATIO = 1 / 16
"""Of the host's blocks, at most this share is set aside for headroom that lies empty."""
_PAGE_SLACK = 65536
"""Kernels round limits down to pages, which are at most this large."""

_Terms: TypeAlias = tuple[Counts, Counts, Counts, Floats]
"""A market's holdings, minimums, maximums and live limits."""


class _Cut(NamedTuple):
    """The latest request to lower a limit that has not moved since."""

    asked_s: float = -np.inf
    tries: int = 0


class MemoryLedger:
    """Each look calls `open`, then `settle` if it may write, then `rescue`.

    `held` is the intention. Limits follow it as fast as memory comes free.
    """

    def __init__(
        self,
        bounds: MemoryBounds,
        roster: Roster,
        headroom: Headroom,
        overcommit: bool,
        intended_bytes: Mapping[str, int | None],
    ) -> None:
        self._bounds, self._roster, self._headroom = bounds, roster, headroom
        self._overcommit = overcommit
        self._block = float(bounds.block_bytes)
        self._intended_before = _as_floats([intended_bytes.get(name) for name in roster.names])
        self._writable = bounds.managed & ~roster.hands_off & ~roster.rehearsed
        self._fixed = bounds.managed & (roster.paused | roster.hands_off)
        self._backoff = Backoff(_LONGEST_BACKOFF_S)
        self._rescue_backoff = Backoff(_LONGEST_BACKOFF_S)
        self._rescues: dict[SetMemoryLimit, int] = {}
        """Those under way, each with its pool's row."""
        self._cuts: dict[int, _Cut] = {}
        self._excused_until_s: dict[int, float] = {}
        self._offer: tuple[tuple[object, ...], _Terms] | None = None
        """The last terms, after the arrays that they were worked out from."""
        self._market: tuple[MemorySample, _Terms, MemoryMarket] | None = None
        """The last market, after what it was made of."""
        self._stalled = np.zeros(len(roster.names), dtype=bool)
        self._read_from: tuple[int | None, ...] = ()
        self._live = self._intended_before
        self._granted: dict[int, float] = {}
        """The raises that `settle` has paid for, while they are being written."""
        self._budget = self._reach = 0
        """What the limits add up to, and how far they rise when no pool can give."""
        self._budgeted: MemorySample | None = None
        self._least = self._most = np.zeros(len(roster.names), dtype=np.int64)
        self._total = 0
        self._in_step = False
        self._adopted = False
        self.held = self._least
        self.limits_bytes: tuple[int | None, ...] = (None,) * len(roster.names)

    def write_failed(self, pool: int, now_s: float) -> None:
        self._backoff.fail(pool, now_s)

    def forget(self) -> None:
        """Start from the live limits again at the next look."""
        self._adopted = False

    def open(self, sample: Sample, memory: MemorySample, mean: MemorySample) -> MemoryMarket:
        """The market as the policy should see it. Safety goes by `memory`, the latest sample."""
        self._read_limits(sample)
        self._follow_budget(memory)
        self._end_rests(sample.time_s)
        if not self._adopted:
            self._adopt(memory)
        self._headroom.update(sample, memory, self._live)

        inputs = self._headroom.wanted_bytes, self.held, self._most, self._live
        if not (self._offer and all(map(operator.is_, inputs, self._offer[0]))):
            self._offer = inputs, self._terms(mean.working_set_bytes / self._block)
        terms, last = self._offer[1], self._market
        if not (last and last[0] is memory is mean and last[1] is terms):
            last = self._market = mean, terms, self._market_of(terms, memory, mean)
        return last[2]

    def _market_of(self, terms: _Terms, memory: MemorySample, mean: MemorySample) -> MemoryMarket:
        block = self._block
        held, minimum, maximum, limit = terms
        return MemoryMarket(
            held,
            minimum,
            maximum,
            self._bounds.transfer_cost,
            mean.working_set_bytes / block,
            mean.waiting,
            limit,
            memory.used_bytes / block,
            memory.unreclaimable_bytes / block,
            mean.refault_bytes_per_s / block,
        )

    def intend(self, counts: Counts) -> None:
        if counts is not self.held or not any(self.limits_bytes):
            self.held, self._in_step = counts, False
            self.limits_bytes = tuple(
                int(limit) if managed else None
                for limit, managed in zip(self._targets(), self._bounds.managed, strict=True)
            )

    def settle(self, sample: Sample, memory: MemorySample) -> Change | None:
        """Lower limits first, and raise others only by what that has freed."""
        if self._in_step:
            return None
        live, used = self._live, memory.used_bytes
        targets = np.maximum(self._targets(), np.minimum(live, self._headroom.floor_bytes))
        pending = self._writable & ~self._roster.paused & (np.abs(targets - live) >= _PAGE_SLACK)
        self._in_step = not (self._writable & (np.abs(self._targets() - live) >= _PAGE_SLACK)).any()
        # A stopped pool shows no use, but may be full again by the time a write lands.
        pending &= sample.measured | (targets > live)
        pending[list(self._backoff.resting)] = False

        names = self._roster.names
        writes, shrinks = [], []
        after = live.copy()
        for pool in np.flatnonzero(pending & (targets < live)).tolist():
            # A pool with no limit is new, and its first cancels a shrink meant for the old one.
            if names[pool] in sample.shrinking and live[pool] < np.inf:
                continue
            if targets[pool] >= used[pool] or live[pool] == np.inf:
                self._count_cut(pool, sample.time_s)
                # A first limit starts above all that the pool holds, cache included.
                margin = self._block if live[pool] == np.inf else 0.0
                roomy = min(used[pool] + margin, self._bounds.maximum_bytes[pool])
                after[pool] = max(targets[pool], np.ceil(used[pool]), roomy)
                writes.append(SetMemoryLimit(names[pool], int(after[pool])))
                continue
            if sample.time_s >= self._cuts.get(pool, _Cut()).asked_s + _FRUITLESS_SHRINK_GAP_S:
                # Small steps let the receiver have the first block while the next is being freed.
                step = max(self._block, used[pool] * _SHRINK_STEP_RATIO)
                limit = max(targets[pool], min(used[pool], live[pool]) - step)
                shrinks.append(ShrinkMemory(names[pool], int(limit)))
                self._count_cut(pool, sample.time_s)

        # Others' limits are not dra's to count on, so they count as what it meant them to be.
        committed = np.where(self._writable & (after < np.inf), after, self._targets())
        free = self._total * self._block - committed.sum()
        raises = np.flatnonzero(pending & (targets > live)).tolist()
        endangered = self._endangered()
        for pool in sorted(raises, key=lambda pool: live[pool] - used[pool]):
            granted = min(targets[pool] - live[pool], free)
            if granted > min(targets[pool] - live[pool] - _PAGE_SLACK, self._block / 2):
                free -= granted
                self._granted[pool] = live[pool] + granted
                if pool not in endangered:
                    writes.append(SetMemoryLimit(names[pool], int(self._granted[pool])))
        return Change(tuple(writes), tuple(shrinks)) if writes or shrinks else None

    def rescue(self) -> list[Change]:
        """Raise limits that are about to be hit, without waiting for memory to come free.

        Each is a change of its own, so that no other pool's write can hold it up or drop it.
        It includes what `settle` has granted, which may be waiting behind a slow write.
        """
        names, granted = self._roster.names, self._granted
        rescues = {
            SetMemoryLimit(names[pool], int(max(needed, granted.get(pool, 0)))): pool
            for pool, needed in self._endangered().items()
        }
        self._rescues |= rescues
        return [Change((write,), rescue=True) for write in rescues]

    def stalled(self) -> Flags:
        """Pools that stall on a limit which may rise no further.

        One that merely lost the bidding for cache is not among them.
        """
        headroom = self._headroom
        barred = (headroom.wanted_bytes > self._live) | (self.held >= self._most)
        barred &= self._writable & (self._targets() < self._live + self._block)
        self._stalled = barred & (headroom.stalling | (self._stalled & headroom.stalled_lately))
        return self._stalled

    def _endangered(self) -> dict[int, float]:
        """The pools to rescue now, each with the limit that it needs."""
        if not (self._overcommit and self._headroom.any_in_danger):
            return {}
        needed = self._blocks(self._headroom.wanted_bytes) * self._block
        needed = np.minimum(self._targets(), needed)
        coming = self._live.copy()
        for write, pool in self._rescues.items():
            coming[pool] = max(coming[pool], write.limit_bytes)
        endangered = self._headroom.in_danger & self._writable & (needed >= coming + _PAGE_SLACK)
        endangered[list(self._rescue_backoff.resting)] = False
        return {pool: needed[pool] for pool in np.flatnonzero(endangered).tolist()}

    def _count_cut(self, pool: int, now_s: float) -> None:
        tries = self._cuts.get(pool, _Cut()).tries
        self._cuts[pool] = _Cut(now_s, tries + 1)
        if tries >= _FRUITLESS_CUTS and self._live[pool] < np.inf:
            self._excused_until_s[pool], self._offer = now_s + _EXCUSED_S, None

    def _end_rests(self, now_s: float) -> None:
        for backoff in (self._backoff, self._rescue_backoff):
            if backoff.resting:
                backoff.release(now_s)
        for pool, until_s in list(self._excused_until_s.items()):
            if until_s <= now_s or pool not in self._cuts:
                del self._excused_until_s[pool]
                self._offer = None

    def _excusing(self, minimum: Counts, busy: Floats) -> Counts:
        """Minimums that leave stuck donors what they have, as far as the budget allows."""
        stuck = list(self._excused_until_s)
        wished = minimum.copy()
        kept = np.minimum(self._blocks(self._live[stuck]), self._most[stuck])
        wished[stuck] = np.maximum(minimum[stuck], kept)
        return fit(wished, minimum, wished, min(self._budget, int(wished.sum())), busy)

    def _terms(self, busy: Floats) -> _Terms:
        least, most = self._least, self._most
        if self._fixed.any():
            least = np.where(self._fixed, self.held, least)
        needed = np.minimum(self._blocks(self._headroom.wanted_bytes), most)
        if self._roster.hands_off.any():
            needed = np.where(self._roster.hands_off, 0, needed)
        minimum = np.maximum(least, needed)
        if not self._headroom.rescues:
            minimum = np.maximum(least, np.minimum(minimum, self.held))
        elif not self._overcommit and minimum.sum() > self._budget:
            kept = np.maximum(least, np.minimum(minimum, self.held))
            minimum = fit(kept, kept, minimum, self._budget, busy)
        if self._excused_until_s:
            minimum = np.where(self._fixed, minimum, self._excusing(minimum, busy))
        maximum = np.where(self._fixed, minimum, np.maximum(most, minimum))
        self._total = max(self._budget, int(minimum.sum()))
        held = self.held
        if held.sum() != self._total or ((held < minimum) | (held > maximum)).any():
            held = fit(held, minimum, maximum, self._total, busy)
            if (held == self.held).all():
                held = self.held
        limited = self._writable & (self._live < np.inf)
        return held, minimum, maximum, np.where(limited, self._live / self._block, held)

    def _targets(self) -> Floats:
        """Limits are whole blocks, except that they stop exactly at a pool's maximum."""
        targets: Floats = np.minimum(self.held * self._block, self._bounds.maximum_bytes)
        return targets

    def _blocks(self, size_bytes: Floats) -> Counts:
        return np.ceil(size_bytes / self._block).astype(np.int64)

    def _read_limits(self, sample: Sample) -> None:
        limits = sample.holdings.memory_limit_bytes
        if limits is not self._read_from and limits != self._read_from:
            before, live = self._live, _as_floats(limits)
            self._read_from, self._live, self._in_step = limits, live, False
            self._cuts = {row: cut for row, cut in self._cuts.items() if live[row] == before[row]}
        for write in (failure.write for failure in sample.failures):
            if isinstance(write, SetMemoryLimit) and write in self._rescues:
                pool = self._rescues.pop(write)
                # A rescue that the kernel shows has worked, whatever became of the rest of it.
                if self._live[pool] + _PAGE_SLACK <= write.limit_bytes:
                    self._rescue_backoff.fail(pool, sample.time_s)
        if not sample.writing:
            self._granted.clear()
            self._rescues.clear()

    def _follow_budget(self, memory: MemorySample) -> None:
        if memory is self._budgeted and self._adopted:
            return
        bounds, self._budgeted = self._bounds, memory
        available = bounds.host_bytes - memory.unmanaged_bytes
        budget = reach = self._steadied(self._budget, available, bounds.blocks)
        if self._overcommit:
            # Without dra, a heap in use would push a cold one out to swap, listed or not.
            swapping = available + memory.unmanaged_swappable_bytes
            reach = self._steadied(self._reach, swapping, bounds.blocks)
            if shared := self._shared_headroom_bytes(memory):
                unshared = min(available, bounds.blocks * self._block)
                budget = self._steadied(self._budget, unshared + shared, np.inf)
        if (budget, reach) == (self._budget, self._reach):
            return
        self._budget, self._reach = budget, reach
        self._least = np.maximum(self._blocks(bounds.minimum_bytes), bounds.managed)
        # However much a pool needs, the others' minimums stay free for them.
        room = reach - (self._least.sum() - self._least)
        self._most = np.maximum(np.minimum(self._blocks(bounds.maximum_bytes), room), self._least)

    def _steadied(self, before: int, size_bytes: float, most: float) -> int:
        """In blocks. Use wavers and each change costs a write, so this is slow to grow back."""
        blocks = int(size_bytes / self._block)
        if self._adopted and blocks > before:
            blocks -= 1
        return max(int(min(blocks, most)), 1)

    def _shared_headroom_bytes(self, memory: MemorySample) -> float:
        """Idle pools do not all grow at once, so beyond a point their headroom overlaps."""
        bounds = self._bounds
        floor = memory.unreclaimable_bytes + LEAST_HEADROOM_BYTES
        floor = np.minimum(floor, bounds.maximum_bytes)
        empty = np.maximum(floor - np.maximum(memory.used_bytes, bounds.minimum_bytes), 0.0)
        set_aside = bounds.blocks * self._block * _IDLE_HEADROOM_RATIO
        return max(float(empty[~self._roster.hands_off].sum()) - set_aside, 0.0)

    def _adopt(self, memory: MemorySample) -> None:
        """Start from the intention so far, else the live limit, else what the pool holds."""
        known = np.where(self._fixed & ~self._roster.rehearsed, np.inf, self._intended_before)
        # A limit at the pool's maximum may be the administrator's cap, which says nothing of need.
        capped = ~self._fixed & (self._live > self._bounds.maximum_bytes - _PAGE_SLACK)
        known = np.where((known < np.inf) | capped, known, self._live)
        start = np.where(known < np.inf, known, memory.used_bytes)
        self.held = self._blocks(np.minimum(start, self._bounds.host_bytes) * self._bounds.managed)
        self._adopted = True


def _as_floats(limits_bytes: Sequence[int | None]) -> Floats:
    return np.array([np.inf if limit is None else limit for limit in limits_bytes], dtype=float)
