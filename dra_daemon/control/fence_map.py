"""Which CPUs lie on which side of a fence."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dra_daemon.control.sharing import Tier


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
