"""What each pool is meant to have of the CPUs, and the writes that bring the host there.

The split gives each exclusive pool its units, and the rest, the commons, to all that share. The
fences say who may run where on the commons. CPU lists are derived from the two.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.arrays import Counts, Floats
from dra_daemon.backends.interface import Host, Sample, SetCpus, SetWeight
from dra_daemon.control.fences import Fences, Stance
from dra_daemon.control.limits import CpuBounds
from dra_daemon.control.roster import Roster
from dra_daemon.control.split import CpuSets, Split, Stake
from dra_daemon.policies.interface import Market

_NONE: frozenset[int] = frozenset()


class Handover(Struct, frozen=True):
    """What one controller leaves to the next, by pool."""

    host: Host | None = None
    stakes: Mapping[str, Stake] = {}
    stances: Mapping[str, Stance] = {}


class CpuAllocation:
    """Each look calls `open`. If it may write, it then settles both parts and takes `writes`."""

    def __init__(self, bounds: CpuBounds, host: Host, roster: Roster, earlier: Handover) -> None:
        self._bounds, self._host, self._roster = bounds, host, roster
        self._sharers = [pool.row for pool in bounds.sharers]
        self._commons = bounds.commons_row
        self.split = Split(bounds, self._as_one(roster), host.slots, earlier.stakes)
        self.fences = Fences(bounds, host, roster, earlier.stances, host == earlier.host)
        self._in_step: tuple[CpuSets, CpuSets] | None = None

    @property
    def cpus(self) -> CpuSets:
        """Where each pool may run; nowhere, if its CPUs are not managed."""
        if self._commons is None:
            return self.split.cpus
        cpus = [_NONE if row == self._commons else own for row, own in enumerate(self.split.cpus)]
        self.fences.lists.share(self._commons_units())
        for row in self.fences.stances:
            cpus[row] = self.fences.cpus(row)
        return tuple(cpus)

    @property
    def weights(self) -> tuple[int | None, ...]:
        rows = range(len(self._roster.names)) if self._sharers else ()
        return tuple(map(self.fences.weight, rows))

    def handover(self) -> Handover:
        names, stances = self._roster.names, self.fences.stances
        return Handover(
            self._host, self.split.stakes(), {names[row]: stances[row] for row in stances}
        )

    def write_failed(self, write: SetCpus | SetWeight, now_s: float) -> None:
        row = self._roster.names.index(write.pool)
        if isinstance(write, SetWeight):
            self.fences.weights.write_failed(row, now_s)
        elif self._commons is not None and row in self._sharers:
            self.split.write_failed(self._commons, now_s)
        else:
            self.split.write_failed(row, now_s)

    def open(self, sample: Sample, mean: Sample) -> Market:
        if self._commons is None:
            return self.split.open(sample, sample.holdings.cpus, mean.cpu_busy, mean.cpu_waiting)
        live = list(sample.holdings.cpus)
        live[self._commons] = _NONE.union(*(live[row] for row in self._sharers))
        busy, waiting = self._summed(mean.cpu_busy), self._summed(mean.cpu_waiting)
        market = self.split.open(sample, tuple(live), busy, waiting)
        self.fences.follow(sample, self._commons_units())
        return market

    def writes(self, sample: Sample) -> tuple[SetCpus | SetWeight, ...]:
        """Weights go first: a fence does harm until its pool is in the idle class."""
        live, wanted = sample.holdings.cpus, self.cpus
        weights = self.fences.weight_writes(sample.holdings)
        if (live, wanted) == self._in_step:
            return tuple(weights)
        stale = [
            row
            for row in self.split.written
            if row != self._commons and live[row] != wanted[row] != _NONE
        ]
        if self._commons not in self.split.resting:
            stale += [
                row for row in self._sharers if self.fences.needs_list(row, wanted[row], live[row])
            ]
        self._in_step = None if stale or self.split.resting else (live, wanted)
        least = self.split.minimum * self._bounds.placer.cpus_per_unit
        for pool in self._bounds.sharers:
            least[pool.row] = pool.kept_clear * self._bounds.placer.cpus_per_unit
        order = _in_order(stale, live, wanted, least, self._sharers)
        return (*weights, *(SetCpus(self._roster.names[row], cpus) for row, cpus in order))

    def _commons_units(self) -> frozenset[int]:
        """On a host with too few CPUs to go round, those that share go unconfined."""
        assert self._commons is not None
        return self.split.owned[self._commons] or self._bounds.placer.everything

    def _summed(self, values: Floats) -> Floats:
        summed = values.copy()
        summed[self._sharers] = 0.0
        summed[self._commons] = values[self._sharers].sum()
        return summed

    def _as_one(self, roster: Roster) -> Roster:
        """The commons can move only while every pool on it can."""
        if self._commons is None:
            return roster
        rehearsed, paused = roster.rehearsed.copy(), roster.paused.copy()
        rehearsed[self._commons] = roster.rehearsed[self._sharers].all()
        paused[self._commons] = roster.paused[self._sharers].any()
        hands_off = roster.hands_off.copy()
        hands_off[self._commons] = roster.hands_off[self._sharers].all()
        return replace(roster, rehearsed=rehearsed, paused=paused, hands_off=hands_off)


def _in_order(
    rows: list[int], live: CpuSets, wanted: CpuSets, least: Counts, sharers: Sequence[int]
) -> list[tuple[int, frozenset[int]]]:
    """Each pool moves once the CPUs that it gains have been let go, unless it may share them."""
    pending = {row: live[row] for row in rows}
    writes = []
    while pending:
        leaving = {row: cpus - wanted[row] for row, cpus in pending.items()}
        by_anyone = _NONE.union(*leaving.values())
        by_exclusive = _NONE.union(*(leaving[row] for row in leaving if row not in sharers))
        free = {
            row: wanted[row] - ((by_exclusive if row in sharers else by_anyone) - cpus)
            for row, cpus in pending.items()
        }
        ready = [row for row in pending if free[row] == wanted[row]]
        if not ready and (halfway := [row for row in pending if leaving[row] and free[row]]):
            # They wait for one another in a ring. The one that can best afford it goes halfway.
            _, first = max((len(free[row]) - least[row], row) for row in halfway)
            pending[first] = free[first]
            writes.append((first, free[first]))
            continue
        for row in ready or list(pending):
            writes.append((row, wanted[row]))
            del pending[row]
    return writes
