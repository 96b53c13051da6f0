"""What a unit is worth where each job holds one from start to finish.

Demand is then known exactly: the jobs that run plus those that wait. Each fuzzy rule holds a
curve, the discounted chance that demand will reach the present level plus k. One look trains
every k, so nothing has to be tried out, and the curves stay bounded and falling.
"""

from itertools import product

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.events import Resource
from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.fuzzy import firing, triangles
from dra_daemon.policies.interface import (
    FiredRule,
    Market,
    Model,
    Observation,
    Proposal,
    Setup,
    Valuation,
)
from dra_daemon.policies.rows import export_row, import_row

_MODEL_VERSION = 1
_SURGES = ("far below", "below", "at", "above", "far above")
_USES = ("none", "light", "moderate", "heavy", "the whole host")
_ENDINGS = ("no job", "one job", "several jobs")
_REACH = 16
"""Curves cover this many units on either side of the present demand."""
_USE_SPAN_LOOKS = 50
_PRIOR_LOOKS = 5.0
_MEMORY_LOOKS = 1000.0
_PAYBACK = 10.0
"""The horizon is so long that a unit needed throughout earns this many transfer costs."""
_LONGEST_JOB_LOOKS = 128
_ENDINGS_RATE = 0.01


class SlotTrader:
    wake_on_pressure = False

    def __init__(self, setup: Setup, resource: Resource) -> None:
        self._setup, self._resource = setup, resource
        self.next_look_s = setup.interval_s
        self._units = max(setup.cpu_units if resource == "cpu" else setup.memory_units, 1)
        pools, rules = len(setup.pools), len(_SURGES) * len(_USES) * len(_ENDINGS)
        self._offsets = np.arange(-_REACH, _REACH + 1)
        # Until it knows better, a pool expects demand to stay within a job or two.
        self._curves = np.tile(1 / (1 + np.exp(2.0 * self._offsets - 1)), (pools, rules, 1))
        self._looks = np.zeros((pools, rules))
        self._use = np.zeros(pools)
        self._endings = _Endings(pools)
        self._rows = np.arange(pools)[:, None]
        self._last: _Look | None = None
        self._arrays = {
            "curves": self._curves,
            "looks": self._looks,
            "use": self._use,
            "endings": self._endings.shares,
        }

    def propose(self, seen: Observation) -> Proposal | None:
        market = seen.cpu if self._resource == "cpu" else seen.memory
        if market is None:
            return None
        last, demand = self._last, np.rint(market.busy + market.waiting).astype(np.int64)
        valid = seen.measured & last.measured & self._setup.learning if last else seen.measured
        due = self._endings.expect(last.market, market, valid) if last else np.zeros(len(demand))
        self._use += (market.busy - self._use) / (_USE_SPAN_LOOKS if last else 1)
        surge = (demand - self._use) / np.sqrt(self._use + 1)
        strengths = firing(
            [
                triangles(surge + len(_SURGES) // 2, len(_SURGES)),
                triangles(np.sqrt(self._use / self._units) * (len(_USES) - 1), len(_USES)),
                triangles(due, len(_ENDINGS)),
            ]
        )
        chances = (strengths[:, None] @ self._curves)[:, 0]
        look_s = self._setup.interval_s
        horizon_s = look_s + _PAYBACK * float((market.transfer_cost / seen.weights).max())
        if last:
            self._learn(last, demand, chances, look_s / horizon_s, valid)
        units = np.arange(1, market.maximum.max() + 2)
        worth = (horizon_s * seen.weights)[:, None] * self._at(chances, units - demand[:, None])
        self._last = _Look(market, seen.measured, demand, strengths, worth)
        return exchange(worth, market)

    def explain(self) -> list[Valuation]:
        if (last := self._last) is None:
            return []
        conditions = [
            f"demand is {surge} its usual level and use is {use} and {ending} due to end"
            for surge, use, ending in product(_SURGES, _USES, _ENDINGS)
        ]
        valuations = []
        for row, pool in enumerate(self._setup.pools):
            held, worth, strengths = last.market.held[row], last.worth[row], last.strengths[row]
            # A rule's output is shown as its chance that one more unit will be needed.
            column = np.clip(held + 1 - last.demand[row], -_REACH, _REACH) + _REACH
            rules = tuple(
                FiredRule(conditions[n], float(strengths[n]), float(self._curves[row, n, column]))
                for n in np.argsort(-strengths)[: np.count_nonzero(strengths)]
            )
            progress = strengths @ (self._looks[row] / (self._looks[row] + _PRIOR_LOOKS))
            valuations.append(
                Valuation(
                    pool,
                    self._resource,
                    float(worth[held]),
                    float(worth[max(held - 1, 0)]),
                    tuple(worth[: last.market.maximum[row]].tolist()),
                    rules,
                    float(progress),
                )
            )
        return valuations

    def export_model(self, row: int) -> Model:
        return export_row(self._arrays, row, _MODEL_VERSION)

    def import_model(self, row: int, model: Model) -> None:
        import_row(self._arrays, row, model, _MODEL_VERSION)

    def _learn(
        self, last: "_Look", demand: Counts, chances: Floats, immediacy: float, valid: Flags
    ) -> None:
        """Move the rules that fired last time toward their TD target."""
        offsets = self._offsets + (last.demand - demand)[:, None]
        target = immediacy * (offsets <= 0) + (1 - immediacy) * self._at(chances, offsets)
        strengths = last.strengths * valid[:, None]
        self._looks += strengths
        rates = strengths / np.minimum(self._looks + _PRIOR_LOOKS, _MEMORY_LOOKS)
        self._curves += rates[:, :, None] * (target[:, None] - self._curves)

    def _at(self, chances: Floats, offsets: Counts) -> Floats:
        return chances[self._rows, np.minimum(np.maximum(offsets, -_REACH), _REACH) + _REACH]


class _Look(Struct, frozen=True):
    market: Market
    measured: Flags
    demand: Counts
    strengths: Floats
    worth: Floats


class _Endings:
    """How many jobs end by the next look, regressed on how many started at each earlier one."""

    def __init__(self, pools: int) -> None:
        self.shares = np.zeros((pools, _LONGEST_JOB_LOOKS))
        self._starts = np.zeros_like(self.shares)
        self._expected: Floats = np.zeros(pools)

    def expect(self, before: Market, now: Market, valid: Flags) -> Floats:
        # Only net changes show, so a start and an end between two looks hide each other.
        joined, dequeued = now.busy - before.busy, before.waiting - now.waiting
        starts = self._starts
        error = np.maximum(dequeued - joined, 0.0) - self._expected
        pull = _ENDINGS_RATE * valid * error / (1 + (starts * starts).sum(axis=1))
        self.shares += pull[:, None] * starts
        starts[:, 1:] = starts[:, :-1]
        starts[:, 0] = np.maximum(np.maximum(joined, dequeued), 0.0)
        self._expected = (self.shares * starts).sum(axis=1)
        return self._expected
