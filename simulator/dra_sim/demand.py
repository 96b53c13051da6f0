"""What each pool asks for over time."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Floats
from dra_sim.workload import MONDAY_S

WINDOW_STEPS = 4096


class Series(Struct, frozen=True):
    """Per pool, rising step numbers and the value that holds from each. Before the first it is 0.

    Only changes are kept, so that weeks of samples need no array of every step.
    """

    steps: Sequence[Counts]
    values: Sequence[Floats]

    @classmethod
    def dense(cls, values: Floats) -> Self:
        """From one row per step and one column per pool."""
        return cls([np.arange(len(values))] * values.shape[1], list(values.T.copy()))

    def at(self, pool: int, steps: Counts) -> Floats:
        if not len(self.values[pool]):
            return np.zeros(len(steps))
        latest = self.steps[pool].searchsorted(steps, side="right") - 1
        return np.where(latest < 0, 0.0, self.values[pool][latest])

    def window(self, start: int, stop: int) -> Floats:
        """One row per step and one column per pool."""
        steps = np.arange(start, stop)
        return np.column_stack([self.at(pool, steps) for pool in range(len(self.values))])


class ReadAhead:
    """Hands out a few steps at a time from a window of many, which is far cheaper to make."""

    def __init__(self, window: Callable[[int, int], Floats]) -> None:
        self._window, self._rows, self._start = window, np.empty(0), 0

    def rows(self, step: int, steps: int) -> Floats:
        """Fewer than asked where the window ends. `step` never goes back."""
        if step >= self._start + len(self._rows):
            self._rows, self._start = self._window(step, step + WINDOW_STEPS), step
        offset = step - self._start
        return self._rows[offset : offset + steps]


class Trace(Struct, frozen=True):
    pools: tuple[str, ...]
    cpu: Series
    """CPUs' worth of work arriving."""
    memory: Series | None
    """Bytes wanted."""
    steps: int
    wall_start_s: float = MONDAY_S
    remarks: tuple[str, ...] = ()
    """What looks like a mistake in its file, but can be run."""
