"""What it costs a pool to be short of CPUs, beyond the tasks that wait for them right then."""

from collections import deque

import numpy as np

from dra_daemon.arrays import Floats

_LOOKS, _LEAST_LOOKS = 9, 3
_BACKLOG_PRICE = 20.0
"""Unserved jobs pile up, and wait until the pile has drained. In the guest, a CPU-second withheld
from 200 ms jobs cost about 15 s of waiting. Shorter jobs cost more, and any price this high
keeps a fence off them."""
_STEADY, _RESTLESS = 0.15, 0.5
"""The usual change in a pool's tasks from look to look, over the number that usually wait."""


class Shortage:
    """Threads that always run stay as many however long they wait. A queue of jobs does not."""

    def __init__(self) -> None:
        self._looks: deque[tuple[Floats, Floats]] = deque(maxlen=_LOOKS)

    def prices(self, busy: Floats, waiting: Floats) -> Floats:
        """In waiting tasks for each CPU that is lacking. A pool is a queue until seen otherwise."""
        self._looks.append((busy + waiting, waiting))
        if len(self._looks) < _LEAST_LOOKS:
            return np.full(len(busy), _BACKLOG_PRICE)
        tasks, waits = np.swapaxes(self._looks, 0, 1)
        change = _middle(np.abs(np.diff(tasks, axis=0)))
        restless = (change + 0.1) / (_middle(waits) + 0.1)
        prices: Floats = np.interp(restless, (_STEADY, _RESTLESS), (1.0, _BACKLOG_PRICE))
        return prices


def _middle(rows: Floats) -> Floats:
    """A median, at a fifth of numpy's cost."""
    middle: Floats = np.sort(rows, axis=0)[(len(rows) - 1) // 2]
    return middle
