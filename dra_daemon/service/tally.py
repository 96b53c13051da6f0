"""Means over about a second, however often the loop looks, and totals since the start."""

from typing import TypeAlias

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import MemorySample
from dra_daemon.control.look import Look

_SHORTEST_SECOND_S = 0.95
"""Looks come a little early or late, and one per second must still make a row each."""
_MOST_UNCOUNTED = 64

_Span: TypeAlias = tuple[float, tuple[Floats, Floats]]
"""Seconds, and the busy CPUs and waiting tasks over them."""


class Tally:
    """Sums are put off and made in batches, so that a calm look does no arithmetic."""

    def __init__(self, pools: tuple[str, ...], earlier: "Tally | None" = None) -> None:
        self.pools = pools
        self.elapsed_s = 0.0
        self.means: tuple[Floats, Floats] = np.zeros(len(pools)), np.zeros(len(pools))
        """Busy CPUs and waiting tasks over `elapsed_s`, the last whole second."""
        self.memory: MemorySample | None = None
        self._totals_s: Floats = np.zeros((2, len(pools)))
        self._open_s = 0.0
        self._open: list[_Span] = []
        self._uncounted: list[_Span] = []
        for row, pool in enumerate(pools):
            if earlier and pool in earlier.pools:
                self._totals_s[:, row] = earlier.totals_s()[:, earlier.pools.index(pool)]

    def add(self, look: Look) -> bool:
        """Whether this look completed a second."""
        sample = look.sample
        self._open.append((sample.elapsed_s, (sample.cpu_busy, sample.cpu_waiting)))
        self._open_s += sample.elapsed_s
        self.memory = sample.memory or self.memory
        return self._open_s >= _SHORTEST_SECOND_S and self.close_second()

    def close_second(self) -> bool:
        if not self._open_s:
            return False
        spans, self._open = self._open, []
        self.elapsed_s, self._open_s = self._open_s, 0.0
        self.means = spans[0][1] if len(spans) == 1 else tuple(_integral(spans) / self.elapsed_s)
        self._uncounted.append((self.elapsed_s, self.means))
        if len(self._uncounted) == _MOST_UNCOUNTED:
            self.totals_s()
        return True

    def totals_s(self) -> Floats:
        """Busy and waiting time since the start."""
        if self._uncounted:
            self._totals_s += _integral(self._uncounted)
            self._uncounted = []
        return self._totals_s


def _integral(spans: list[_Span]) -> Floats:
    seconds, means = zip(*spans, strict=True)
    total: Floats = (np.array(means) * np.array(seconds)[:, None, None]).sum(axis=0)
    return total
