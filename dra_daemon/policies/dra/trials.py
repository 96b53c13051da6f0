"""Every change in the size of a refaulting pool's cache is an experiment on what cache is worth."""

import numpy as np

from dra_daemon.arrays import Flags, Floats

_LEAST_CHANGE_RATIO = 0.05
_LONGEST_S = 20.0


class Trials:
    """Reclaim slows a pool and so its refaults: both ends must be at the limit, or neither."""

    def __init__(self, pools: int, block: float) -> None:
        self._block, self._pools = block, np.arange(pools)
        self._at_limit = np.zeros(pools, dtype=bool)
        self._starts = np.full((4, 2, pools), np.nan)
        """The time, size, refaults and stall, for the trial with room and the one without."""

    def run(
        self, time_s: float, size: Floats, refaults_per_s: Floats, stall: Floats, at_limit: Flags
    ) -> tuple[Flags, Floats]:
        """Whose trial has ended, and the slope that it found. Refaults are NaN where too few."""
        settled, self._at_limit = at_limit == self._at_limit, at_limit
        index = np.s_[:, at_limit.astype(int), self._pools]
        started_s, size_then, refaults_then, stall_then = start = self._starts[index]
        change, saved = np.abs(size - size_then), refaults_then - refaults_per_s
        running = (time_s - started_s < _LONGEST_S) & ~np.isnan(saved)
        ended = running & settled
        ended &= change > np.maximum(size * _LEAST_CHANGE_RATIO, self._block / 4)
        # A trial starts when the size does, however long the pool has stalled before.
        anew = settled & (ended | ~running | (change < self._block / 16))
        latest = np.full(len(size), time_s), size, refaults_per_s, stall
        self._starts[index] = np.where(anew, latest, start)

        # Fewer misses lower refaults and stall alike, while a faster disk trades one for the other.
        # The sign is dropped: where both rise with the cache, demand is outgrowing it.
        eased = (
            (stall_then - stall) / (stall_then + stall + 1e-9) * (refaults_then + refaults_per_s)
        )
        agreed = np.minimum(np.abs(saved), np.abs(eased)) * (saved * eased > 0)
        return ended, np.divide(agreed, change, out=np.zeros(len(size)), where=ended)
