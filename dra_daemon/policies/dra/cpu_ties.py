"""Only a move shows job lengths, and queues that are priced alike would never cause one."""

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.dra.cpu_queues import Reading
from dra_daemon.policies.interface import Market

_RISING_LOOKS = 3
_RISE = 0.1
"""Of the queue, at each look. The jitter of steady threads does not keep this up."""
_ALIKE = 1.1


class Ties:
    def __init__(self, pools: int) -> None:
        self._queue, self._rising_looks = np.zeros((2, pools))
        self._untried = np.ones(pools, dtype=np.bool_)

    def trial(self, cpu: Market, now: Reading, price: Floats, job_evidence: Floats) -> Counts:
        """The counts after moving one unit between two such queues, once for each buyer."""
        unknown = self._untried & (job_evidence < 1.0)
        if not np.count_nonzero(unknown):
            return cpu.held
        rises = now.queue * (1.0 - _RISE) > self._queue
        self._queue, self._rising_looks = now.queue, (self._rising_looks + 1.0) * rises
        rising = self._rising_looks >= _RISING_LOOKS
        if np.count_nonzero(rising) < 2:
            return cpu.held
        for buyer in np.flatnonzero(rising & unknown & (cpu.held < cpu.maximum)):
            sellers = rising & (cpu.held > cpu.minimum) & (price < _ALIKE * price[buyer])
            sellers[buyer] = False
            if sellers.any():
                self._untried[buyer], self._rising_looks[buyer] = False, 0.0
                counts = cpu.held.copy()
                counts[buyer] += 1
                counts[sellers.argmax()] -= 1
                return counts
        return cpu.held
