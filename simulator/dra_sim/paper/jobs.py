"""One first-come, first-served queue of jobs that each hold a slot, in continuous time."""

import math
from collections.abc import Callable, Iterator
from heapq import heappop, heappush

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.config.slots import SlotJobs

VARIABILITY = {"fixed": 0.0, "uniform": 1 / 3, "exponential": 1.0, "lognormal": math.e - 1}
"""Each distribution's squared coefficient of variation."""

_BATCH = 1024


def arrival_times_s(rate: float, random: np.random.Generator) -> Iterator[float]:
    """A Poisson process."""
    now_s = 0.0
    while rate:
        times_s = now_s + random.exponential(1 / rate, _BATCH).cumsum()
        now_s = times_s[-1]
        yield from times_s.tolist()


def lengths_s(jobs: SlotJobs, random: np.random.Generator) -> Iterator[float]:
    draws: dict[str, Callable[[], Floats]] = {
        "fixed": lambda: np.ones(_BATCH),
        "uniform": lambda: random.uniform(0.0, 2.0, _BATCH),
        "exponential": lambda: random.exponential(1.0, _BATCH),
        "lognormal": lambda: random.lognormal(-0.5, 1.0, _BATCH),
    }
    while True:
        yield from (jobs.length * draws[jobs.distribution]()).tolist()


class SlotQueue:
    """Jobs start in their order of arrival, so each gets the same length under any policy."""

    def __init__(
        self, arrivals_s: Iterator[float], job_lengths_s: Iterator[float], downtime_s: float = 0.0
    ) -> None:
        self._arrivals_s, self._lengths_s, self._downtime_s = arrivals_s, job_lengths_s, downtime_s
        self._next_arrival_s = next(arrivals_s, math.inf)
        self._ends_s: list[float] = []
        self._slots = math.inf
        self._now_s = 0.0
        self.waiting = 0

    @property
    def busy(self) -> int:
        return len(self._ends_s)

    def resize(self, slots: float) -> None:
        """A slot that arrives is busy for the downtime. Running jobs are never evicted."""
        if self._downtime_s and self._slots < slots < math.inf:
            for _ in range(int(slots - self._slots)):
                heappush(self._ends_s, self._now_s + self._downtime_s)
        self._slots = slots

    def run_until(self, time_s: float) -> None:
        ends_s, now_s = self._ends_s, self._now_s
        while True:
            while self.waiting and len(ends_s) < self._slots:
                self.waiting -= 1
                heappush(ends_s, now_s + next(self._lengths_s))
            if ends_s and ends_s[0] <= self._next_arrival_s:
                if ends_s[0] > time_s:
                    break
                now_s = heappop(ends_s)
            elif self._next_arrival_s <= time_s:
                now_s, self._next_arrival_s = self._next_arrival_s, next(self._arrivals_s, math.inf)
                self.waiting += 1
            else:
                break
        self._now_s = time_s
