"""The pools that share CPUs: their ranks, their bounds and their kernel weights."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from dra_daemon.backends.interface import DEFAULT_WEIGHT, MOST_WEIGHT, Ancestor, Host


class Sharer(Struct, frozen=True):
    """One pool that shares. Amounts are in units."""

    row: int
    weight: float
    kept_clear: int
    """Of lighter pools. A fence leaves it as many, and at least one."""
    most: int
    listed: bool
    """False for an `other` that the policy gives no weight: nothing fences or weighs it."""


class Tier(Struct, frozen=True):
    """Pools of one weight, which have one fence."""

    pools: tuple[Sharer, ...]

    @property
    def kept_clear(self) -> int:
        return sum(pool.kept_clear for pool in self.pools)

    @property
    def least(self) -> int:
        return max(1, *(pool.kept_clear for pool in self.pools))


def tiers_of(pools: list[Sharer]) -> list[Tier]:
    """The heaviest first."""
    by_weight = defaultdict(list)
    for pool in pools:
        by_weight[pool.weight].append(pool)
    return [Tier(tuple(by_weight[weight])) for weight in sorted(by_weight, reverse=True)]


def least_reaches(tiers: list[Tier]) -> list[int]:
    """The units that each tier's fence must leave, for its own minimums and the lighter ones'."""
    reaches: list[int] = []
    for tier in reversed(tiers):
        reaches.append(tier.kept_clear + reaches[-1] if reaches else tier.least)
    return reaches[::-1]


def kernel_weights(host: Host, pools: list[Sharer]) -> dict[int, int]:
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
