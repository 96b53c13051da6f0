"""The settings that the fences could have next, and what it costs to change to each."""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.interface import FenceMarket

_MOST_POSITIONS = 24
"""Of one fence at one look. On a larger host they are spread out, but for the nearest."""


class Choices(Struct, frozen=True):
    """One row a choice. The first changes nothing, and the second opens every fence."""

    held: Counts
    idle: Floats


def choices_in(market: FenceMarket, look: int) -> Choices:
    """Every position of the lightest fence, in either class, and of one other fence in turn."""
    idle_now = bool(market.idle.any())
    *middle, last = np.unique(market.tiers[market.tiers > 0]).tolist()
    held, idle = [market.held[None], market.maximum[None]], [idle_now, idle_now]
    for kind in {idle_now, bool(market.can_idle.any()) and not idle_now}:
        held.append(_positions(market, last))
        idle += [kind] * len(held[-1])
    if middle:
        held.append(_positions(market, middle[look % len(middle)]))
        idle += [idle_now] * len(held[-1])
    return Choices(np.concatenate(held), np.array(idle, float)[:, None])


def _positions(market: FenceMarket, tier: int) -> Counts:
    """A fence cannot open past a heavier one, and takes the lighter ones with it as it closes."""
    own, lighter = market.tiers == tier, market.tiers > tier
    heavier = market.held[(market.tiers >= 0) & (market.tiers < tier)]
    now, least = int(market.held[own][0]), int(market.minimum[own | lighter].max())
    most = int(heavier.min(initial=market.maximum[own][0]))
    stride = 1 + (most - least) // _MOST_POSITIONS
    places = {*range(most, least, -stride), least, max(now - 1, least), now, min(now + 1, most)}
    reach = np.array(sorted(places))[:, None]
    return np.where(own, reach, np.where(lighter, np.minimum(reach, market.held), market.held))


def tolls(market: FenceMarket, choices: Choices) -> Floats:
    """A unit that crosses a fence has two ends. A change of class counts as half the host."""
    per_unit = market.transfer_cost + market.transfer_cost[market.held > 0].min()
    costs: Floats = (np.abs(choices.held - market.held) * per_unit).max(axis=1)
    costs += (choices.idle[:, 0] != choices.idle[0, 0]) * per_unit.max() * 2
    # Opening fully is free, and wins a tie, so that no fence outlasts its reason.
    costs[1] = -0.01 * per_unit.max() if (choices.held[1] != market.held).any() else np.inf
    return costs


def margins(
    market: FenceMarket, choices: Choices, costs: Floats, step: int
) -> tuple[Floats, Floats]:
    """What each pool saves as its fence moves by `step`, and what that costs the others."""
    moved = (choices.held - market.held == step) & (choices.idle == choices.idle[0])
    alone = moved & (np.abs(choices.held - market.held).max(axis=1, keepdims=True) == 1)
    alone[:2] = False
    change = (costs - costs[0])[alone.argmax(axis=0)]
    together = market.tiers[:, None] == market.tiers
    own = (change * together).sum(axis=1)
    return -own, change.sum(axis=1) - own
