"""The kernel weight of each pool that shares, and the writes that set it."""

from collections import defaultdict
from collections.abc import Mapping

from dra_daemon.backends.interface import (
    DEFAULT_WEIGHT,
    IDLE,
    MOST_WEIGHT,
    Ancestor,
    Holdings,
    Host,
    SetWeight,
)
from dra_daemon.control.guard import Backoff
from dra_daemon.control.roster import Roster
from dra_daemon.control.sharing import Sharer

_LONGEST_BACKOFF_S = 8.0


class KernelWeights:
    def __init__(self, host: Host, roster: Roster, pools: list[Sharer]) -> None:
        self._host, self._roster = host, roster
        weights = _weights(host, pools)
        self._weights = {row: weights[row] for row in weights if host.pools[row].can_weigh}
        self._sent: dict[int, int] = {}
        self.backoff = Backoff(_LONGEST_BACKOFF_S)

    def write_failed(self, row: int, now_s: float) -> None:
        self.backoff.fail(row, now_s)
        self._sent.pop(row, None)

    def may_idle(self, row: int) -> bool:
        working = row in self._weights and row not in self.backoff.resting
        return working and self._host.pools[row].can_idle

    def meant(self, row: int, idle: bool) -> int | None:
        return IDLE if idle else self._weights.get(row)

    def is_set(self, row: int, idle: bool, holdings: Holdings) -> bool:
        return self.meant(row, idle) in (None, self._live(row, holdings))

    def write(self, row: int, idle: bool, holdings: Holdings) -> SetWeight | None:
        weight, live, roster = self.meant(row, idle), self._live(row, holdings), self._roster
        # A pause changes nothing, except that nobody may be left in the idle class unwatched.
        left_alone = roster.rehearsed[row] or (roster.paused[row] and live != IDLE)
        if weight is None or weight == live or left_alone or row in self.backoff.resting:
            return None
        self._sent[row] = weight
        return SetWeight(roster.names[row], weight)

    def _live(self, row: int, holdings: Holdings) -> int | None:
        """`other` has no one cgroup to read a weight from."""
        live = holdings.weight(row)
        return self._sent.get(row) if live is None else live


def _weights(host: Host, pools: list[Sharer]) -> dict[int, int]:
    """By row: 100 × weight, unless siblings need another scale to keep their ratios.

    A cgroup that holds pools keeps its own weight, so that must stand for all of theirs.
    """
    inside: dict[tuple[Ancestor, ...], float] = defaultdict(float)
    siblings = defaultdict(list)
    for pool in pools:
        ancestors = host.pools[pool.row].ancestors
        if pool.listed:
            siblings[ancestors].append(pool)
        for depth in range(len(ancestors)):
            inside[ancestors[: depth + 1]] += pool.weight
    weights: dict[int, int] = {}
    for parent, children in siblings.items():
        scale = min(_scale(parent, inside), MOST_WEIGHT / max(pool.weight for pool in children))
        weights |= {pool.row: max(round(scale * pool.weight), 1) for pool in children}
    return weights


def _scale(parent: tuple[Ancestor, ...], inside: Mapping[tuple[Ancestor, ...], float]) -> float:
    holders = [path for path in inside if path[:-1] == parent]
    if not holders:
        return DEFAULT_WEIGHT
    heaviest = max(holders, key=inside.__getitem__)
    return heaviest[-1].weight / inside[heaviest]
