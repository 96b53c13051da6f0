"""The chance that a pool will soon need so much more memory: what headroom is for.

It is a fixed curve. Chances learned from each pool's past rises moved more memory than they saved.
"""

import numpy as np

from dra_daemon.arrays import Flags, Floats

HORIZON_S = 30.0

_TREND_HALF_LIFE_S = 2.0
_TREND_AHEAD_S = 4.0
_LEAST_RISE = 2.0**-9
_ANY_RISE_CHANCE = 0.1
_HALVING_RISE = 1 / 32


class Growth:
    """Sizes are shares of the host."""

    def __init__(self, pools: int) -> None:
        self._use = np.full(pools, np.nan)
        self._trend_per_s = np.zeros(pools)

    def observe(self, use: Floats, measured: Flags, elapsed_s: float) -> None:
        """`use` is the working set, which shows a growing heap with or without swap."""
        use = np.where(measured, use, np.nan)
        fading = self._trend_per_s * 0.5 ** (elapsed_s / _TREND_HALF_LIFE_S)
        self._trend_per_s = np.fmax((use - self._use) / elapsed_s, fading) * ~(use < self._use)
        self._use = use

    def chance(self, rise: Floats) -> Floats:
        """For each pool's row of rises, the chance of a larger one within the horizon."""
        under_way = np.maximum(rise, _LEAST_RISE) < self._trend_per_s[:, None] * _TREND_AHEAD_S
        unforeseen = _ANY_RISE_CHANCE / (1 + np.maximum(rise, 0.0) / _HALVING_RISE)
        return np.where(under_way, 1.0, unforeseen)
