"""Each pool's recent peak. While all of them fit at once, a fixed split leaves nobody waiting."""

import numpy as np

from dra_daemon.arrays import Counts
from dra_daemon.policies.dra.cpu_detectors import EXACT
from dra_daemon.policies.dra.cpu_queues import Reading
from dra_daemon.policies.interface import Market

_PERIOD_S = 300.0
"""A peak is remembered for the rest of its period, and all of the next."""


class Peaks:
    def __init__(self, pools: int) -> None:
        self._recent, self._earlier, self._queue = np.zeros((3, pools))
        self._period_ends_s = -np.inf

    def follow(self, time_s: float, now: Reading, cpu: Market) -> Counts | None:
        """The units that cover each peak, if they all fit and no pool has a backlog to drain."""
        if time_s >= self._period_ends_s:
            self._earlier, self._recent = self._recent, np.zeros_like(self._recent)
            self._period_ends_s = time_s + _PERIOD_S
        # Busy CPUs overstate arrivals while a queue shrinks, and fall short while it grows.
        growth, self._queue = now.queue - self._queue, now.queue
        arrivals = (now.busy + np.minimum(growth, 2.0 * EXACT)) * (growth >= 0.0)
        np.maximum(self._recent, arrivals, out=self._recent)
        if np.count_nonzero(now.queue):
            return None
        peaks = np.ceil(np.maximum(self._recent, self._earlier) - EXACT).astype(np.int64)
        # A pool that may be hiding work needs a spare to show it.
        peaks = np.where(now.hiding, np.maximum(peaks, cpu.held + 1), peaks)
        cover = np.minimum(np.maximum(peaks, cpu.minimum), cpu.maximum)
        return cover if cover.sum() <= cpu.held.sum() else None
