"""The fuzzy rulebase: if demand is about this high, the chance that it exceeds each margin.

One observation trains a rule's whole curve, whatever the pool holds. So nothing has to be
explored, dry runs learn too, and curves always fall.
"""

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.dra.cpu_demand import scale
from dra_daemon.policies.fuzzy import triangles

LEVELS = tuple(2**power - 1 for power in range(9))
"""The demand, in units, at the centre of each rule. They suit a host of any size."""
POINTS = 64
MEMORY_STEPS = 1300.0
"""Each rule forgets only while it fires, so a rare state is still known when it returns."""
_PRIOR_STEPS = 10.0
_HALF_LEARNED_STEPS = 100.0
"""It takes about this many to see a tail."""
_MIDDLE = (POINTS - 1) / 2


def _position(deviation: Floats) -> Floats:
    """Along a curve: fine near zero, and with room for a deviation of any size."""
    position: Floats = (_MIDDLE - 0.001) * deviation / (np.abs(deviation) + 2.0)
    return position


def _prior() -> Floats:
    """About the spread of random arrivals of 50 ms jobs, with an occasional far larger burst."""
    squashed = (np.arange(POINTS) - _MIDDLE) / (_MIDDLE + 0.001)
    deviation = 2 * squashed / (1 - np.abs(squashed))
    usual = (1 - np.tanh(0.85 * deviation / 0.65)) / 2
    burst = 1 / (1 + (np.maximum(deviation, 0) / 3) ** 2)
    prior: Floats = 0.988 * usual + 0.012 * burst
    return prior


def _fire(level: Floats) -> Floats:
    return triangles(np.log2(level + 1.0), len(LEVELS))


class Curves:
    def __init__(self, pools: int) -> None:
        self.counts = np.zeros((pools, len(LEVELS), POINTS))
        """How many steps brought each deviation."""
        self.fired = np.zeros((pools, len(LEVELS)))
        self._weighted_prior = _PRIOR_STEPS * _prior()
        self._rules = np.tile(_prior(), (pools, len(LEVELS), 1))
        self._points = np.arange(pools * POINTS, dtype=np.float64)
        self._middles = self._points[::POINTS, None] + _MIDDLE
        self.fire(np.zeros(pools), np.ones(pools))

    def fire(self, level: Floats, spread_ratio: Floats) -> None:
        """Blend each pool's rules for this level of demand, narrowed by the ratio."""
        self.fired, self._scale = _fire(level), (scale(level) * spread_ratio)[:, None]
        self._blend = (self.fired[:, None, :] @ self._rules).ravel()

    def chance(self, margins: Floats) -> Floats:
        """That a step's arrivals exceed the level by more than each margin in the pool's row."""
        points = self._middles + _position(margins / self._scale)
        return np.interp(points, self._points, self._blend)

    def rule_chances(self, row: int, margin: float) -> Floats:
        """Each rule's own answer."""
        point = _MIDDLE + _position(margin / self._scale[row])
        chances: Floats = self._rules[row] @ triangles(point, POINTS)[0]
        return chances

    def progress(self) -> Floats:
        """How much the rules now firing have seen, from 0 to 1."""
        steps = self.counts.sum(axis=2)
        progress: Floats = (self.fired * steps / (steps + _HALF_LEARNED_STEPS)).sum(axis=1)
        return progress

    def learn(self, levels: Floats, deviations: Floats, weights: Floats) -> None:
        """Each argument has a row for every look, and a column for every pool."""
        fired = _fire(levels) * weights[:, :, None]
        looks, pools, rules = fired.nonzero()
        point = _MIDDLE + _position(deviations[looks, pools])
        below = point.astype(np.int64)
        weight, upper = fired[looks, pools, rules], point - below
        cells, counts = (pools * len(LEVELS) + rules) * POINTS + below, self.counts.reshape(-1)
        np.add.at(counts, cells, weight * (1 - upper))
        np.add.at(counts, cells + 1, weight * upper)
        self.refresh(np.flatnonzero(fired.any(axis=0)))

    def refresh(self, rules: Counts) -> None:
        """Put the counts of these rules, numbered across all pools, to use."""
        all_counts = self.counts.reshape(-1, POINTS)
        counts = all_counts[rules]
        counts *= MEMORY_STEPS / np.maximum(counts.sum(axis=1, keepdims=True), MEMORY_STEPS)
        all_counts[rules] = counts
        at_least = counts[:, ::-1].cumsum(axis=1)[:, ::-1]
        self._rules.reshape(-1, POINTS)[rules] = (at_least - counts / 2 + self._weighted_prior) / (
            at_least[:, :1] + _PRIOR_STEPS
        )
