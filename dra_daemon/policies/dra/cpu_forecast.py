"""Whether demand drifts back to its past means, stays put, or carries on away from them."""

import numpy as np

from dra_daemon.arrays import Flags, Floats

_MEMORIES_S = np.array([[100.0], [8.0], [60.0], [60.0]])
"""Of a long mean, a short one, and the means of the busy and of the quiet spells."""
_BUSY, _QUIET = 2, 3
MEANS = 3
"""Of the last two, only the present spell's counts."""
_MEMORY_STEPS = 2000.0
_PRIOR_EVIDENCE = 12.0
"""That demand stays put."""
_LARGE_GAP = 4.5
"""In deviations. Larger gaps count no more than this one, or bursts would decide everything."""


class Forecast:
    def __init__(self, pools: int) -> None:
        self.sums = np.zeros((pools, MEANS, MEANS + 1))
        """Of least squares: gaps times gaps, and in the last column gaps times surprises."""
        self.gaps = np.zeros((MEANS, pools))
        """From the level to each mean."""
        self.shift = np.zeros(pools)
        """From the level to the arrivals expected in the next step."""
        self._means, self._watched_s = np.zeros((2, len(_MEMORIES_S), pools))
        self._follows = np.ones_like(self._means)
        self._pulls = np.zeros((MEANS, pools))

    def follow(self, level: Floats, elapsed_s: float) -> None:
        means, follows = self._means, self._follows
        if not self._watched_s[0, 0]:
            means[:] = level
        is_busy = level + level > means[_BUSY] + means[_QUIET]
        follows[_BUSY], follows[_QUIET] = is_busy, ~is_busy
        spans_s = follows * elapsed_s
        self._watched_s = np.minimum(self._watched_s, _MEMORIES_S) + spans_s
        means += (level - means) * spans_s / (self._watched_s + 1e-9)
        gaps = (means - level) * follows
        gaps[_BUSY] += gaps[_QUIET]
        self.gaps = gaps[:MEANS]
        self.shift = np.maximum(np.add.reduce(self._pulls * self.gaps), -level)

    def learn(self, gaps: Floats, surprises: Floats, deviation: Floats, usable: Flags) -> None:
        """Each has a row for every look: the gaps before it, and the level's error in it."""
        size = np.sqrt((gaps * gaps).sum(axis=1))
        weights = usable / (deviation**2 + (size / _LARGE_GAP) ** 2)
        bound = 4.0 * deviation + size
        columns = np.concatenate((gaps, surprises.clip(-bound, bound)[:, None]), axis=1)
        self.sums *= np.exp(-usable.sum(axis=0) / _MEMORY_STEPS)[:, None, None]
        self.sums += np.einsum("tp,tip,tjp->pij", weights, gaps, columns)
        self.refresh()

    def refresh(self) -> None:
        """Put what was learned or imported to use."""
        squares = self.sums[:, :, :MEANS] + _PRIOR_EVIDENCE * np.eye(MEANS)
        self._pulls = np.linalg.solve(squares, self.sums[:, :, MEANS:])[:, :, 0].T.clip(-1.0, 1.0)
