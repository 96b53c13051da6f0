"""The pools that share CPUs: their ranks and their bounds."""

from collections import defaultdict

from msgspec import Struct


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
