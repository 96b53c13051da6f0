"""How a kernel serves pools that share CPUs, roughly. Learning corrects it pool by pool.

The figures were fitted to random fences in the clocked guest, on the development scenarios.
"""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats

_IDLE_BONUS, _FELT_FROM_LOAD = (0.15, -0.27), 0.3
"""Heavier tasks wake on an idle-class pool's CPUs as readily as on empty ones. So behind a fence
that leaves it a share f of a loaded host, it gets f × (1.15 − 0.27 f) of what they leave over."""
_WEIGHTED_LOSS = 0.03
_IDLE_NUISANCE, _WEIGHTED_NUISANCE = 0.4, 0.75
"""How much a lighter pool's busy CPU delays a pool, where one of its own counts 1."""
_MOST_WAITING, _MIDPOINT, _SOFTNESS = 1.25, 0.82, 0.085
"""Waiting tasks for each running one rise with the crowding, along this logistic curve."""
_REFERENCE_UNITS = 10


class Layout(Struct, frozen=True):
    """Who yields to whom. A group is pools of one weight and one fence; the heaviest come first."""

    units: int
    members: Floats
    """1 where a pool (row) is in a group (column)."""
    usable: Floats
    lightest: Flags
    """By pool: in the lightest tier that can be fenced."""


class Expectation(Struct, frozen=True):
    """The last axis is pools, or has length 1 for the host."""

    capacity: Floats
    """The units that the pool could get."""
    crowding: Floats
    """Its tasks that wait although it has the capacity."""
    displaced: Floats
    """Its tasks that wait, in the idle class, because a heavier one has woken on their CPU."""
    load: Floats
    """The share of the host that all but the lightest pools use."""
    fill: Floats
    """The share of the rest that the lightest use."""


def expect(layout: Layout, demand: Floats, held: Floats, idle: Floats) -> Expectation:
    """Arguments broadcast. `idle` is 1 where the lightest pools are in the idle class."""
    units, members = layout.units, layout.members
    wanted = np.minimum(demand, layout.usable)
    reach = held @ members / members.sum(axis=0)
    together = wanted @ members
    claimed = np.minimum(together, reach)
    spare = np.maximum(units - claimed.cumsum(axis=-1) + claimed, 0.0)
    in_idle = idle * (layout.lightest @ members > 0)
    openness = reach / units
    felt = np.minimum((1 - spare / units) / _FELT_FROM_LOAD, 1.0)
    room = np.where(
        in_idle > 0,
        np.minimum(
            reach, spare * openness * (1 + felt * (_IDLE_BONUS[0] + _IDLE_BONUS[1] * openness))
        ),
        np.minimum(reach, spare * (1 - felt * _WEIGHTED_LOSS)),
    )
    served = np.minimum(together, room)
    # A group's shortage falls on its pools in proportion, and any surplus is open to each.
    part = wanted / np.maximum(together @ members.T, 1e-9)
    capacity = np.minimum(part * (served @ members.T) + (room - served) @ members.T, layout.usable)
    used = np.minimum(wanted, capacity)

    nuisance = served * np.where(in_idle > 0, _IDLE_NUISANCE, _WEIGHTED_NUISANCE)
    lighter = nuisance.sum(axis=-1, keepdims=True) - nuisance.cumsum(axis=-1)
    crowded = (served.cumsum(axis=-1) - served + lighter) / units + served / np.maximum(reach, 1)
    # Larger hosts pool their idle moments, so their curve is steeper.
    softness = _SOFTNESS * (_REFERENCE_UNITS / min(units, 32)) ** (1 / 3)
    per_task = _MOST_WAITING / (1 + np.exp((_MIDPOINT - crowded) / softness))
    light = (used * layout.lightest).sum(axis=-1, keepdims=True)
    firm = used.sum(axis=-1, keepdims=True) - light
    # The lightest pools' waiting is already part of their demand.
    queueing = np.where(layout.lightest, 0.0, wanted * (per_task @ members.T))
    load = firm / units
    displaced = used * load * idle * layout.lightest
    return Expectation(capacity, queueing, displaced, load, light / np.maximum(units - firm, 1e-9))
