"""The chance that a pool's unreclaimable memory will soon grow by so much: what headroom is for."""

import numpy as np

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.fuzzy import firing, triangles

RULES = (
    "steady, near its peak",
    "steady, far below its peak",
    "growing, near its peak",
    "growing, far below its peak",
)
RISES = np.concatenate(([0.0], 2.0 ** np.arange(-8.0, 0.5, 0.5)))
"""The shares of the host at which each rule holds a chance."""

_WINDOW_S = 30.0
_PEAK_HALF_LIFE_S = 1800.0
_TREND_HALF_LIFE_S = 2.0
_TREND_AHEAD_S = 4.0
_PRIOR_WINDOWS = 2.0
_MOST_WINDOWS = 40.0
_PRIOR = 0.1 / (1 + 32 * RISES)


class Growth:
    """Sizes are shares of the host. Each window's highest rise trains every size at once."""

    def __init__(self, pools: int) -> None:
        self.chances = np.tile(_PRIOR, (pools, len(RULES), 1))
        self.windows = np.zeros((pools, len(RULES)))
        self.fired = self._fired_at_start = np.zeros((pools, len(RULES)))
        self._size = self._start = self._highest = np.full(pools, np.nan)
        self._peak = self._trend_per_s = np.zeros(pools)
        self._window_s = _WINDOW_S

    def observe(self, size: Floats, measured: Flags, elapsed_s: float, learning: bool) -> None:
        size = np.where(measured, size, np.nan)
        fading = self._trend_per_s * 0.5 ** (elapsed_s / _TREND_HALF_LIFE_S)
        self._trend_per_s = np.fmax((size - self._size) / elapsed_s, fading) * ~(size < self._size)
        self._peak = np.fmax(size, self._peak * 0.5 ** (elapsed_s / _PEAK_HALF_LIFE_S))
        self._size, self._highest = size, np.maximum(self._highest, size)
        growing = self._trend_per_s * _WINDOW_S / RISES[3]
        below_peak = 2 * (1 - np.fmax(size, 0.0) / (self._peak + 1e-9))
        self.fired = firing([triangles(growing, 2), triangles(below_peak, 2)])

        self._window_s += elapsed_s
        if self._window_s >= _WINDOW_S:
            if learning:
                self._learn(self._highest - self._start)
            self._start = self._highest = size
            self._fired_at_start, self._window_s = self.fired, 0.0

    def chance(self, rise: Floats) -> Floats:
        """For each pool's row of rises, the chance of growing by more."""
        curves = np.einsum("pr,prk->pk", self.fired, self.chances)
        learned = np.array([np.interp(x, RISES, y) for x, y in zip(rise, curves, strict=True)])
        under_way = rise < self._trend_per_s[:, None] * _TREND_AHEAD_S
        return np.where(under_way, 1.0, learned)

    def _learn(self, rise: Floats) -> None:
        credit = self._fired_at_start * ~np.isnan(rise)[:, None]
        self.windows = np.minimum(self.windows + credit, _MOST_WINDOWS)
        step = credit / (self.windows + _PRIOR_WINDOWS)
        rose = rise[:, None] > np.maximum(RISES, RISES[1] / 2)
        self.chances += step[:, :, None] * (rose[:, None, :] - self.chances)
