"""Which CPUs lie on which side of a fence, and so where each pool that shares may run."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dra_daemon.backends.interface import Host
from dra_daemon.control.placement import Placer
from dra_daemon.control.sharing import Tier


class SharedLists:
    """Each pool's CPU list, for any position of its fence."""

    def __init__(self, placer: Placer, host: Host, tiers: list[Tier]) -> None:
        self._placer, self._host, self._tiers = placer, host, tiers
        everywhere = frozenset(cpu.id for cpu in host.cpus)
        self.allowed = {
            pool.row: host.pools[pool.row].allowed_cpus & everywhere or everywhere
            for tier in tiers
            for pool in tier.pools
        }
        """Where each would run without dra."""
        self.commons: frozenset[int] = frozenset()
        self._map: FenceMap | None = None
        self._lists: dict[tuple[int, int], frozenset[int]] = {}

    def share(self, commons: frozenset[int]) -> None:
        if commons != self.commons:
            self.commons, self._map, self._lists = commons, None, {}

    def allow(self, row: int, cpus: frozenset[int]) -> None:
        if cpus != self.allowed[row]:
            self.allowed[row], self._map, self._lists = cpus, None, {}

    def usable(self, row: int) -> int:
        """The most units that it may run on, wherever its fence is."""
        return self._fence_map().usable(row)

    def cpus(self, row: int, closed: int) -> frozenset[int]:
        if (row, closed) not in self._lists:
            placer = self._placer
            cpus = placer.cpus_in(row, self._fence_map().units(row, len(self.commons) - closed))
            # A task that is pinned to CPUs fails to start without one of them.
            cpus |= self._host.pools[row].pinned_cpus & placer.cpus_in(row, self.commons)
            self._lists[row, closed] = cpus & self.allowed[row] or cpus
        return self._lists[row, closed]

    def _fence_map(self) -> "FenceMap":
        if self._map is None:
            placer = self._placer
            homes = {
                row: placer.homes[row] & placer.units_in(allowed) or placer.homes[row]
                for row, allowed in self.allowed.items()
            }
            fenced = (pool.row for tier in self._tiers[1:] for pool in tier.pools if pool.listed)
            pinned = frozenset[int]().union(*(self._host.pools[row].pinned_cpus for row in fenced))
            spread = sorted(placer.spread(self.commons), key=placer.units_in(pinned).__contains__)
            self._map = FenceMap(spread, self._tiers, homes)
        return self._map


class FenceMap:
    """Fences close over the shared units in one fixed order, so they nest, and a move is small."""

    def __init__(
        self, spread: Sequence[int], tiers: list[Tier], homes: Mapping[int, frozenset[int]]
    ) -> None:
        """`spread` takes turns among the caches. `homes` holds the units that a row may use."""
        self._least = {pool.row: max(pool.kept_clear, 1) for tier in tiers for pool in tier.pools}
        self._most = {pool.row: pool.most for tier in tiers for pool in tier.pools}
        self._choices: dict[int, list[int]] = {}
        kept: dict[int, int] = {}
        tenants: Counter[int] = Counter()
        sheltered: Counter[int] = Counter()
        for rank, tier in enumerate(tiers):
            shields = rank < len(tiers) - 1
            for pool in tier.pools:
                # A home that lies wholly among exclusive pools' CPUs has to yield.
                home = [unit for unit in spread if unit in homes[pool.row]] or list(spread)
                if rank and not shields:
                    home.reverse()
                if pool.kept_clear or pool.most < len(home):
                    home.sort(key=lambda unit: (unit in kept, tenants[unit]))
                self._choices[pool.row] = home
                if shields:
                    for unit in home[: pool.kept_clear]:
                        kept.setdefault(unit, len(kept))
                if len(confined := home[: pool.most]) < len(spread):
                    tenants.update(confined)
                    sheltered.update(confined if shields else ())
        order = sorted(spread, key=lambda unit: (kept.get(unit, len(kept)), -sheltered[unit]))
        self._reach_needed = {unit: len(order) - place for place, unit in enumerate(order)}

    def units(self, row: int, reach: int) -> list[int]:
        """Where a pool runs while its fence leaves it `reach` of the shared units."""
        choices, needed = self._choices[row], self._reach_needed
        within = [unit for unit in choices if needed[unit] <= reach]
        if len(within) < self._least[row]:
            within = sorted(choices, key=needed.__getitem__)[: self._least[row]]
        return within[: self._most[row]]

    def usable(self, row: int) -> int:
        return min(len(self._choices[row]), self._most[row])
