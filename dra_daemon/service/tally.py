"""Means over about a second, however often the loop looks, and totals since the start."""

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import MemorySample
from dra_daemon.control.look import Look

_SHORTEST_SECOND_S = 0.95
"""Looks come a little early or late, and one per second must still make a row each."""


class Tally:
    def __init__(self, pools: tuple[str, ...], earlier: "Tally | None" = None) -> None:
        self.pools = pools
        self.elapsed_s = 0.0
        self.means: Floats = np.zeros((2, len(pools)))
        """Busy CPUs and waiting tasks over `elapsed_s`, the last whole second."""
        self.totals_s: Floats = np.zeros((2, len(pools)))
        self.memory: MemorySample | None = None
        self._open_s = 0.0
        self._open: Floats = np.zeros((2, len(pools)))
        self._busy, self._waiting = self._open
        for row, pool in enumerate(pools):
            if earlier and pool in earlier.pools:
                self.totals_s[:, row] = earlier.totals_s[:, earlier.pools.index(pool)]

    def add(self, look: Look) -> bool:
        """Whether this look completed a second."""
        sample = look.sample
        self._busy += sample.cpu_busy * sample.elapsed_s
        self._waiting += sample.cpu_waiting * sample.elapsed_s
        self._open_s += sample.elapsed_s
        self.memory = sample.memory or self.memory
        return self._open_s >= _SHORTEST_SECOND_S and self.close_second()

    def close_second(self) -> bool:
        if not self._open_s:
            return False
        self.elapsed_s, self._open_s = self._open_s, 0.0
        self.means = self._open / self.elapsed_s
        self.totals_s += self._open
        self._open.fill(0)
        return True
