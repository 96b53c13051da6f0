"""What a unit is worth where each job holds one from start to finish.

Demand is then known exactly: the jobs that run plus those that wait. Each fuzzy rule holds a
curve, the discounted chance that demand will reach the present level plus k. One look trains
every k, so nothing has to be tried out, and the curves stay bounded and falling.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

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
_LOOKS_PER_LESSON = 32
"""Learning from several looks at once takes hardly longer than from one."""
_OFFSETS = np.arange(-_REACH, _REACH + 1)


class _Look(NamedTuple):
    """Arrays by pool. Stacked, they have a first axis of looks."""

    measured: Flags
    demand: Counts
    starts: Floats
    """How many jobs started by this look and by each earlier one, the latest first."""
    due: Floats
    strengths: Floats
    chances: Floats


class SlotTrader:
    wake_on_pressure = False

    def __init__(self, setup: Setup, resource: Resource) -> None:
        self._setup, self._resource = setup, resource
        self.next_look_s = setup.interval_s
        self._units = max(setup.cpu_units if resource == "cpu" else setup.memory_units, 1)
        pools, rules = len(setup.pools), len(_SURGES) * len(_USES) * len(_ENDINGS)
        # Until it knows better, a pool expects demand to stay within a job or two.
        self._curves = np.tile(1 / (1 + np.exp(2.0 * _OFFSETS - 1)), (pools, rules, 1))
        self._looks = np.zeros((pools, rules))
        self._ending_shares = np.zeros((pools, _LONGEST_JOB_LOOKS))
        self._arrays = {
            "curves": self._curves,
            "looks": self._looks,
            "ending_shares": self._ending_shares,
        }
        self._rows = np.arange(pools)[:, None]
        self._recent: list[_Look] = []
        self._market: Market
        self._use: Floats
        self._worth: Floats

    def propose(self, seen: Observation) -> Proposal | None:
        market = seen.cpu if self._resource == "cpu" else seen.memory
        if market is None:
            return None
        look = self._look(market, seen.measured)
        self._recent.append(look)
        look_s = self._setup.interval_s
        horizon_s = look_s + _PAYBACK * max((market.transfer_cost / seen.weights).tolist())
        if len(self._recent) > _LOOKS_PER_LESSON:
            if self._setup.learning:
                self._learn(
                    _Look(*map(np.array, zip(*self._recent, strict=True))), look_s / horizon_s
                )
            self._recent = [look]
        units = np.arange(1, max(market.maximum.tolist()) + 2)
        chances = look.chances[self._rows, _column(units - look.demand[:, None])]
        self._market, self._worth = market, (horizon_s * seen.weights)[:, None] * chances
        return exchange(self._worth, market)

    def explain(self) -> list[Valuation]:
        if not self._recent:
            return []
        last, market = self._recent[-1], self._market
        conditions = [
            f"demand is {surge} its usual level and use is {use} and {ending} due to end"
            for surge, use, ending in product(_SURGES, _USES, _ENDINGS)
        ]
        valuations = []
        for row, pool in enumerate(self._setup.pools):
            held, worth, strengths = market.held[row], self._worth[row], last.strengths[row]
            # A rule's output is shown as its chance that one more unit will be needed.
            column = _column(market.held + 1 - last.demand)[row]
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
                    tuple(worth[: market.maximum[row]].tolist()),
                    rules,
                    float(progress),
                )
            )
        return valuations

    def export_model(self, row: int) -> Model:
        return export_row(self._arrays, row, _MODEL_VERSION)

    def import_model(self, row: int, model: Model) -> None:
        import_row(self._arrays, row, model, _MODEL_VERSION)

    def _look(self, market: Market, measured: Flags) -> _Look:
        starts = np.zeros(self._ending_shares.shape)
        if self._recent:
            # Only net changes show, so a start and an end between two looks hide each other.
            before = self._market
            started = np.maximum(market.busy - before.busy, before.waiting - market.waiting)
            starts[:, 0], starts[:, 1:] = np.maximum(started, 0.0), self._recent[-1].starts[:, :-1]
            self._use = self._use + (market.busy - self._use) / _USE_SPAN_LOOKS
        else:
            self._use = market.busy
        demand, use = np.rint(market.busy + market.waiting), self._use
        due = np.add.reduce(self._ending_shares * starts, axis=1)
        positions = [
            (demand - use) / np.sqrt(use + 1) + len(_SURGES) // 2,
            np.sqrt(use / self._units) * (len(_USES) - 1),
            np.minimum(due, len(_ENDINGS) - 1),
        ]
        surges, uses, endings = triangles(np.array(positions), len(_SURGES))
        strengths = firing([surges, uses, endings[:, : len(_ENDINGS)]])
        chances = (strengths[:, None] @ self._curves)[:, 0]
        return _Look(measured, demand.astype(np.int64), starts, due, strengths, chances)

    def _learn(self, looks: _Look, immediacy: float) -> None:
        """Move the rules that fired toward their TD targets, and the endings by least squares."""
        valid, fall = looks.measured[:-1] & looks.measured[1:], -np.diff(looks.demand, axis=0)
        offsets = _OFFSETS + fall[..., None]
        later = np.take_along_axis(looks.chances[1:], _column(offsets), axis=-1)
        targets = immediacy * (offsets <= 0) + (1 - immediacy) * later
        strengths = looks.strengths[:-1] * valid[..., None]
        fired = strengths.sum(axis=0)
        pull = (
            strengths.transpose(1, 2, 0) @ targets.swapaxes(0, 1) - fired[..., None] * self._curves
        )
        self._looks += fired
        self._curves += pull / np.minimum(self._looks + _PRIOR_LOOKS, _MEMORY_LOOKS)[..., None]

        starts = looks.starts[:-1]
        errors = valid * (np.maximum(fall, 0) - looks.due[:-1]) / (1 + (starts**2).sum(axis=-1))
        self._ending_shares += _ENDINGS_RATE * (errors[..., None] * starts).sum(axis=0)


def _column(offsets: Counts) -> Counts:
    return np.minimum(np.maximum(offsets + _REACH, 0), 2 * _REACH)
