"""Where the fences between sharing pools stand, and which pools are in the idle class."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.backends.interface import Holdings, Host, Sample, SetWeight
from dra_daemon.control import starvation
from dra_daemon.control.fence_map import SharedLists
from dra_daemon.control.kernel_weights import KernelWeights
from dra_daemon.control.limits import CpuBounds
from dra_daemon.control.roster import Roster
from dra_daemon.control.sharing import least_reaches, tiers_of
from dra_daemon.policies.interface import FenceMarket, FenceProposal


class Stance(Struct, frozen=True):
    """What dra means for one sharing pool. It outlives a change of policy or of host."""

    closed: int = 0
    """Units that its fence keeps it off."""
    idle: bool = False
    debt_s: float = 0.0
    starved: bool = False
    holds_until_s: float = 0.0
    """Until then, lighter pools' fences do not open: `min_hold`."""
    narrowed: bool = False
    """Its CPU list is dra's."""


class Fences:
    """Each look calls `follow` and `market`, then `settle` if it may write."""

    def __init__(
        self,
        bounds: CpuBounds,
        host: Host,
        roster: Roster,
        earlier: Mapping[str, Stance],
        same_host: bool,
    ) -> None:
        self._bounds, self._roster = bounds, roster
        self._earlier, self._same_host = earlier, same_host
        # Nobody is fenced in favour of a pool that someone else manages.
        self._pools = [pool for pool in bounds.sharers if not roster.hands_off[pool.row]]
        self._tiers = tiers_of(self._pools)
        self._least = least_reaches(self._tiers)
        self._listed = {pool.row for pool in self._pools if pool.listed}
        self._lightest = min((pool.weight for pool in self._pools if pool.listed), default=0.0)
        self.weights = KernelWeights(host, roster, self._pools)
        self.lists = SharedLists(bounds.placer, host, self._tiers)
        self._ranking = np.zeros(len(roster.names))
        self._ranking[[pool.row for pool in self._pools]] = [pool.weight for pool in self._pools]
        self._total_weight = sum(pool.weight for pool in self._pools)
        self.stances: dict[int, Stance] = {}

    @property
    def holds_a_pool_back(self) -> bool:
        return any(stance.closed or stance.idle for stance in self.stances.values())

    def follow(self, sample: Sample, commons: frozenset[int]) -> None:
        """Note how the pools have fared."""
        self.lists.share(commons)
        self.weights.backoff.release(sample.time_s)
        busy, waiting = sample.cpu_busy.tolist(), sample.cpu_waiting.tolist()
        for pool in self._pools if commons else ():
            row, live = pool.row, sample.holdings.cpus[pool.row]
            if row not in self.stances:
                self.stances[row] = self._adopted(row, sample)
            stance = self.stances[row]
            if not (stance.narrowed or sample.writing):
                self.lists.allow(
                    row, live
                )  # The administrator may change a list that is not dra's.
            units = min(len(commons) * pool.weight / self._total_weight, self.lists.usable(row))
            share = units * self._bounds.placer.cpus_per_unit
            debt_s = starvation.debt_after(
                stance.debt_s, share, busy[row], waiting[row], sample.elapsed_s
            )
            # Only a pool that dra holds back can run up a debt.
            if debt_s != stance.debt_s and (stance.idle or stance.closed or debt_s < stance.debt_s):
                starved = starvation.is_starved(debt_s, stance.starved)
                self._amend(row, debt_s=debt_s, starved=starved)

    def market(self, sample: Sample) -> FenceMarket | None:
        """As the policy should see it: already within the bounds."""
        if not self.stances or not self.lists.commons:
            return None
        units, rows = len(self.lists.commons), len(self._roster.names)
        held, minimum, maximum, usable = np.zeros((4, rows), np.int64)
        tiers = np.full(rows, -1)
        can_idle = np.zeros(rows, np.bool_)
        room = reach = units
        holding = False
        for rank, (tier, least) in enumerate(zip(self._tiers, self._least, strict=True)):
            movable = [p.row for p in tier.pools if p.listed and not self._roster.paused[p.row]]
            stances = [self.stances[row] for row in movable]
            least = min(least, units)
            room = max(room, least)
            now = units - max((stance.closed for stance in stances), default=0)
            starving = any(self.stances[row].starved for row in self._rows_from(rank))
            open_up = starving or self._roster.weights_only
            minimum[movable] = least = room if open_up or not rank else least
            held[movable] = reach = max(min(now, reach, room), least)
            maximum[movable] = reach if holding else room
            tiers[movable] = rank
            if rank and tier.pools[0].weight <= self._lightest and not open_up:
                can_idle[movable] = all(map(self.weights.may_idle, movable))
            for pool in tier.pools:
                usable[pool.row] = self.lists.usable(pool.row)
                if pool.row not in movable:
                    own = max(units - self.stances[pool.row].closed, 1)
                    held[pool.row] = minimum[pool.row] = maximum[pool.row] = own
                holding |= self.stances[pool.row].holds_until_s > sample.time_s
            room, reach = room - tier.kept_clear, reach - tier.kept_clear
        idle = can_idle & any(stance.idle for stance in self.stances.values())
        per_unit = self._bounds.placer.cpus_per_unit
        return FenceMarket(
            held,
            minimum,
            maximum,
            self._bounds.transfer_cost,
            sample.cpu_busy / per_unit,
            sample.cpu_waiting / per_unit,
            units,
            self._ranking,
            tiers,
            usable,
            idle,
            can_idle,
            self._is_in_force(sample, held.tolist(), idle.tolist()),
        )

    def settle(self, market: FenceMarket, proposal: FenceProposal | None, now_s: float) -> None:
        held = (proposal.counts if proposal else market.held).tolist()
        idle = (proposal.idle if proposal else market.idle).tolist()
        reach, kept_clear, closing = market.units, 0, False
        for row in self.stances:
            self._amend(row, idle=idle[row])
        for tier in reversed(self._tiers):
            for pool in tier.pools:
                if closing and (hold_s := self._bounds.min_hold_s[pool.row]):
                    self._amend(pool.row, holds_until_s=now_s + float(hold_s))
            closing |= any(held[pool.row] < market.held[pool.row] for pool in tier.pools)
        for tier in self._tiers:
            # What a tier keeps clear lies inside its own fence.
            movable = [pool.row for pool in tier.pools if market.tiers[pool.row] >= 0]
            reach = min([reach - kept_clear, *(held[row] for row in movable)])
            kept_clear = tier.kept_clear
            for row in movable:
                closed = market.units - max(reach, int(market.minimum[row]))
                self._amend(row, closed=closed)

    def cpus(self, row: int) -> frozenset[int]:
        """Where a pool may run."""
        return self.lists.cpus(row, self.stances[row].closed)

    def needs_list(self, row: int, wanted: frozenset[int], live: frozenset[int]) -> bool:
        """A pool's list is written only to narrow it, and once to undo that."""
        if row not in self.stances or self._roster.rehearsed[row] or self._roster.paused[row]:
            return False
        if wanted != self.lists.allowed[row]:
            self._amend(row, narrowed=True)
        elif live == wanted:
            self._amend(row, narrowed=False)
        return self.stances[row].narrowed and live != wanted

    def weight(self, row: int) -> int | None:
        return self.weights.meant(row, self.stances[row].idle) if row in self.stances else None

    def weight_writes(self, holdings: Holdings) -> list[SetWeight]:
        writes = (self.weights.write(row, one.idle, holdings) for row, one in self.stances.items())
        return [write for write in writes if write]

    def _adopted(self, row: int, sample: Sample) -> Stance:
        """As the controller before meant it; failing that, as an earlier daemon left it."""
        name, live = self._roster.names[row], sample.holdings.cpus[row]
        stance = self._earlier.get(name)
        # Facts that have just been read hold the administrator's list, so any other is dra's.
        narrowed = (
            stance.narrowed if stance and self._same_host else live != self.lists.allowed[row]
        )
        if stance is None or self._roster.paused[row]:
            lost = self.lists.usable(row) - len(self._bounds.placer.units_in(live))
            stance = Stance(closed=max(lost, 0))
        closed = stance.closed if row in self._listed else 0
        return replace(stance, closed=closed, narrowed=narrowed and not self._roster.rehearsed[row])

    def _amend(self, row: int, **fields: float) -> None:
        self.stances[row] = replace(self.stances[row], **fields)

    def _rows_from(self, rank: int) -> list[int]:
        return [pool.row for tier in self._tiers[rank:] for pool in tier.pools]

    def _is_in_force(self, sample: Sample, held: list[int], idle: list[bool]) -> bool:
        return not sample.writing and all(
            stance.closed == len(self.lists.commons) - held[row]
            and stance.idle == idle[row]
            and sample.holdings.cpus[row] == self.cpus(row)
            and self.weights.is_set(row, stance.idle, sample.holdings)
            for row, stance in self.stances.items()
        )
