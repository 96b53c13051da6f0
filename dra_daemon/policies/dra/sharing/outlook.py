"""What the pools will ask for next: whatever followed the moments that were most like this one."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dra_daemon.arrays import Floats

_REMEMBERED_LOOKS = 256
_RECENCY = 0.7 ** np.arange(8)[::-1]
"""How much each of the last looks counts in a likeness. The latest give the level and the trend."""
_PRECEDENTS = 4
_ALIKE = 0.03
"""Loads that differ by this share of the host are the same, but for noise."""
_CARRIED_OVER = 0.5
"""Of the difference between a precedent and the present."""


class Outlook:
    def __init__(self, pools: int, learning: bool) -> None:
        self._precedents = _PRECEDENTS if learning else 0
        self._demands = np.zeros((0, pools))

    def add(self, demand: Floats) -> None:
        earlier = self._demands[1 - _REMEMBERED_LOOKS :]
        if not len(earlier):
            earlier = np.tile(demand, (len(_RECENCY) - 1, 1))
        self._demands = np.vstack((earlier, demand))

    def futures(self, telling: Floats) -> tuple[Floats, Floats]:
        """Demands that may come, each with its chance. The first is that nothing changes.

        Moments are compared by the sum of demand × `telling`, a share of the host.
        """
        demands, now = self._demands, self._demands[-1]
        spells = sliding_window_view(demands @ telling, len(_RECENCY))
        unlike = (spells[:-1] - spells[-1]) ** 2 @ _RECENCY / _RECENCY.sum()
        nearest = np.argsort(unlike)[: self._precedents]
        then = nearest + len(_RECENCY) - 1
        followed = np.maximum(demands[then + 1] + _CARRIED_OVER * (now - demands[then]), 0.0)
        # The present counts as a precedent that is twice as far off as noise.
        chances = 1 / (np.append((2 * _ALIKE) ** 2, unlike[nearest]) + _ALIKE**2) ** 2
        return np.vstack((now, followed)), chances / chances.sum()
