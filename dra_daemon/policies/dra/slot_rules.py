"""The fuzzy rules for jobs that each hold one unit from start to finish.

Demand is then known exactly: the jobs that run plus those that wait. Each fuzzy rule holds a
curve, the discounted chance that demand will reach the present level plus k. One look trains
every k, so nothing has to be tried out, and the curves stay bounded and falling.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.policies.fuzzy import firing, triangles
from dra_daemon.policies.interface import FiredRule

_SURGES = ("far below", "below", "at", "above", "far above")
_USES = ("none", "light", "moderate", "heavy", "the whole host")
_ENDINGS = ("no job", "one job", "several jobs")
_REACH = 16
"""Curves cover this many units on either side of the present demand."""
_USE_SPAN_LOOKS = 50
_PRIOR_LOOKS = 5.0
_MEMORY_LOOKS = 1000.0
_LONGEST_JOB_LOOKS = 128
_ENDINGS_RATE = 0.01
_LOOKS_PER_LESSON = 32
"""Learning from several looks at once takes hardly longer than from one."""
_OFFSETS = np.arange(-_REACH, _REACH + 1)


class Look(NamedTuple):
    """Arrays by row. Stacked, they have a first axis of looks."""

    measured: Flags
    demand: Counts
    starts: Floats
    """How many jobs started by this look and by each earlier one, the latest first."""
    due: Floats
    strengths: Floats
    chances: Floats


class SlotRules:
    """A row is one resource of one pool. All are in one array, as each numpy call costs alike."""

    def __init__(self, host_units: Counts, learning: bool) -> None:
        self._host_units, self._learning = np.maximum(host_units, 1), learning
        rows, rules = len(host_units), len(_SURGES) * len(_USES) * len(_ENDINGS)
        # Until it knows better, a pool expects demand to stay within a job or two.
        self._curves = np.tile(1 / (1 + np.exp(2.0 * _OFFSETS - 1)), (rows, rules, 1))
        self._looks = np.zeros((rows, rules))
        self._ending_shares = np.zeros((rows, _LONGEST_JOB_LOOKS))
        self.arrays = {
            "curves": self._curves,
            "looks": self._looks,
            "ending_shares": self._ending_shares,
        }
        self._rows = np.arange(rows)[:, None]
        self._recent: list[Look] = []
        self._busy = self._waiting = self._use = np.zeros(rows)

    def follow(self, busy: Floats, waiting: Floats, measured: Flags, immediacy: Floats) -> None:
        """`immediacy` is the share of each row's horizon that one look takes."""
        look = self._look(busy, waiting, measured)
        self._recent.append(look)
        if len(self._recent) > _LOOKS_PER_LESSON:
            if self._learning:
                self._learn(Look(*map(np.array, zip(*self._recent, strict=True))), immediacy)
            self._recent = [look]

    def chances(self, units: Counts) -> Floats:
        """For each row, the discounted chance that each of these units will be needed."""
        last = self._recent[-1]
        return last.chances[self._rows, _column(units - last.demand[:, None])]

    def fired(self, row: int, unit: int) -> tuple[FiredRule, ...]:
        """The strongest first, each with its own chance that the unit will be needed."""
        last = self._recent[-1]
        strengths, outputs = (
            last.strengths[row],
            self._curves[row, :, _column(unit - last.demand)[row]],
        )
        conditions = [
            f"demand is {surge} its usual level and use is {use} and {ending} due to end"
            for surge, use, ending in product(_SURGES, _USES, _ENDINGS)
        ]
        return tuple(
            FiredRule(conditions[n], float(strengths[n]), float(outputs[n]))
            for n in np.argsort(-strengths)[: np.count_nonzero(strengths)]
        )

    def progress(self, row: int) -> float:
        looks = self._looks[row]
        return float(self._recent[-1].strengths[row] @ (looks / (looks + _PRIOR_LOOKS)))

    def _look(self, busy: Floats, waiting: Floats, measured: Flags) -> Look:
        starts = np.zeros(self._ending_shares.shape)
        if self._recent:
            # Only net changes show, so a start and an end between two looks hide each other.
            started = np.maximum(busy - self._busy, self._waiting - waiting)
            starts[:, 0], starts[:, 1:] = np.maximum(started, 0.0), self._recent[-1].starts[:, :-1]
            self._use = self._use + (busy - self._use) / _USE_SPAN_LOOKS
        else:
            self._use = busy
        self._busy, self._waiting = busy, waiting
        demand, use = np.rint(busy + waiting), self._use
        due = np.add.reduce(self._ending_shares * starts, axis=1)
        positions = [
            (demand - use) / np.sqrt(use + 1) + len(_SURGES) // 2,
            np.sqrt(use / self._host_units) * (len(_USES) - 1),
            np.minimum(due, len(_ENDINGS) - 1),
        ]
        surges, uses, endings = triangles(np.array(positions), len(_SURGES))
        strengths = firing([surges, uses, endings[:, : len(_ENDINGS)]])
        chances = (strengths[:, None] @ self._curves)[:, 0]
        return Look(measured, demand.astype(np.int64), starts, due, strengths, chances)

    def _learn(self, looks: Look, immediacy: Floats) -> None:
        """Move the rules that fired toward their TD targets, and the endings by least squares."""
        valid, fall = looks.measured[:-1] & looks.measured[1:], -np.diff(looks.demand, axis=0)
        offsets = _OFFSETS + fall[..., None]
        later = np.take_along_axis(looks.chances[1:], _column(offsets), axis=-1)
        targets = immediacy[:, None] * (offsets <= 0) + (1 - immediacy[:, None]) * later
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
