"""Each pool's fuzzy value function: the discounted waiting to expect, learned by TD.

A rule's output is the logarithm of how much worse than the prior the CPUs serve the pool. All
pools' rules fire together, and differ in their outputs.
"""

from itertools import product

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.dra.rulebase import Rulebase
from dra_daemon.policies.dra.sharing.prior import Layout, expect
from dra_daemon.policies.fuzzy import firing, triangles

DISCOUNT = 0.2
"""For each look. Fences can move at every look, so the far future hardly depends on this one."""
_LOADS = ("light", "half", "heavy", "full")
_FILLS = ("empty", "filled")
_CLASSES = ("weighted", "idle")
CONDITIONS = tuple(
    f"load is {load}, the rest is {fill}, and the lightest pool is {kind}"
    for load, fill, kind in product(_LOADS, _FILLS, _CLASSES)
)
_MODEL_VERSION = 1
_CAPACITY_DOUBT = 0.25
"""The prior knows a pool's capacity about four times as well as its crowding."""
_EDGE_UNITS = 0.3
"""Demand varies within a look, so a shortage sets in over about this many units."""
_MOST_FLATTENING = np.array([[3.5, 2.5], [2.3, 1.6], [1.0, 0.7], [0.3, 0.3]])
"""Filling the spare CPUs never helps a pool, so learning may undo only about two thirds of the
prior's slope. By load, then class."""


def _prior_covariance() -> Floats:
    """What one rule learns holds partly for the others: job lengths and kernels scale them all."""
    load, fill, kind = np.array([*product(*map(range, map(len, (_LOADS, _FILLS, _CLASSES))))]).T
    near = 0.5 ** np.abs(load[:, None] - load)
    same_fill, same_kind = fill[:, None] == fill, kind[:, None] == kind
    covariance: Floats = (
        0.6 + 0.2 * near + 0.5 * same_fill + 0.1 * same_kind + 0.1 * near * same_fill * same_kind
    )
    return covariance


class State(Struct, frozen=True):
    """The pools after a move. Arrays broadcast, and their last axis is pools."""

    demand: Floats
    held: Floats
    idle: Floats


class Value(Struct, frozen=True):
    waiting: Floats
    shortage: Floats
    """The part of it that is for lack of capacity."""
    slope: Floats
    """Of `waiting`, by the rules' output."""
    strengths: Floats


class Values:
    def __init__(self, pools: int) -> None:
        self.rules = Rulebase(pools, _prior_covariance(), _MODEL_VERSION)

    def of(self, layout: Layout, state: State) -> Value:
        prior = expect(layout, state.demand, state.held, state.idle)
        idle = np.broadcast_to(state.idle, prior.load.shape)[..., 0]
        strengths = firing(
            (
                triangles(prior.load[..., 0] * len(_LOADS) - 1, len(_LOADS)),
                triangles(prior.fill[..., 0], len(_FILLS)),
                triangles(idle, len(_CLASSES)),
            )
        )
        output = strengths @ self.rules.outputs.T
        crowding = prior.crowding * np.exp(output)
        capacity = prior.capacity * np.exp(-_CAPACITY_DOUBT * output * layout.lightest)
        excess = (state.demand - capacity) / _EDGE_UNITS
        shortage = np.minimum(_EDGE_UNITS * np.logaddexp(0.0, excess), state.demand)
        lacking = 0.5 + 0.5 * np.tanh(excess / 2)
        slope = crowding + _CAPACITY_DOUBT * capacity * lacking * layout.lightest
        return Value(crowding + np.maximum(shortage, prior.displaced), shortage, slope, strengths)

    def learn(
        self, layout: Layout, state: State, waited: Floats, next_demand: Floats, measured: Flags
    ) -> None:
        """One step of TD, for the value of leaving the fences be."""
        both = self.of(layout, State(np.stack((state.demand, next_demand)), state.held, state.idle))
        error = (1 - DISCOUNT) * waited + DISCOUNT * both.waiting[1] - both.waiting[0]
        self.rules.learn(both.strengths[0], both.slope[0] * measured, error)
        by_fill = self.rules.outputs.reshape(-1, len(_LOADS), len(_FILLS), len(_CLASSES))
        too_flat = np.maximum(by_fill[:, :, 0] - by_fill[:, :, 1] - _MOST_FLATTENING, 0.0) / 2
        by_fill += np.stack((-too_flat, too_flat), axis=2)
