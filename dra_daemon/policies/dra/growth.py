"""The chance that a pool will soon need so much more memory: what headroom is for."""

import numpy as np

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.fuzzy import firing, triangles

RULES = (
    "use is steady and need is near its peak",
    "use is steady and need is far below its peak",
    "use is growing and need is near its peak",
    "use is growing and need is far below its peak",
)
RISES = np.concatenate(([0.0], 2.0 ** np.arange(-8.0, 0.5, 0.5)))
"""The shares of the host at which each rule holds a chance."""
HORIZON_S = 30.0
MOST_WINDOWS = 40.0

_PEAK_HALF_LIFE_S = 1800.0
_TREND_HALF_LIFE_S = 2.0
_TREND_AHEAD_S = 4.0
_GROWING_PER_S = 2.0**-7 / HORIZON_S
_PRIOR_WINDOWS = 2.0
_PRIOR = 0.1 / (1 + 32 * RISES)


class Growth:
    """Sizes are shares of the host. Each window's highest rise trains every size at once."""

    def __init__(self, pools: int, learning: bool) -> None:
        self._learning = learning
        self.chances = np.tile(_PRIOR, (pools, len(RULES), 1))
        self.windows = np.zeros((pools, len(RULES)))
        self.fired = self._fired_at_start = np.zeros((pools, len(RULES)))
        self._use = self._start = self._highest = np.full(pools, np.nan)
        self._peak = self._trend_per_s = np.zeros(pools)
        self._window_s = HORIZON_S

    def observe(self, need: Floats, use: Floats, measured: Flags, elapsed_s: float) -> None:
        """`use` is the working set, which shows a growing heap with or without swap."""
        use = np.where(measured, use, np.nan)
        fading = self._trend_per_s * 0.5 ** (elapsed_s / _TREND_HALF_LIFE_S)
        self._trend_per_s = np.fmax((use - self._use) / elapsed_s, fading) * ~(use < self._use)
        self._use = use
        self._peak = np.maximum(need, self._peak * 0.5 ** (elapsed_s / _PEAK_HALF_LIFE_S))
        below_peak = 2 * (1 - need / (self._peak + 1e-9))
        self.fired = firing(
            [triangles(self._trend_per_s / _GROWING_PER_S, 2), triangles(below_peak, 2)]
        )

        need = np.where(measured, need, np.nan)
        self._highest = np.maximum(self._highest, need)
        self._window_s += elapsed_s
        if self._window_s >= HORIZON_S:
            if self._learning:
                self._learn(self._highest - self._start)
            self._start = self._highest = need
            self._fired_at_start, self._window_s = self.fired, 0.0

    def chance(self, rise: Floats) -> Floats:
        """For each pool's row of rises, the chance of a larger one within the horizon."""
        curves = np.einsum("pr,prk->pk", self.fired, self.chances)
        learned = np.array([np.interp(x, RISES, y) for x, y in zip(rise, curves, strict=True)])
        under_way = np.maximum(rise, RISES[1] / 2) < self._trend_per_s[:, None] * _TREND_AHEAD_S
        return np.where(under_way, 1.0, learned)

    def _learn(self, rise: Floats) -> None:
        credit = self._fired_at_start * ~np.isnan(rise)[:, None]
        self.windows[:] = np.minimum(self.windows + credit, MOST_WINDOWS)
        step = credit / (self.windows + _PRIOR_WINDOWS)
        rose = rise[:, None] > np.maximum(RISES, RISES[1] / 2)
        self.chances += step[:, :, None] * (rose[:, None, :] - self.chances)
