"""Bursts that come on a timer, so that CPUs can be in place before the next one."""

import math
from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from dra_daemon.policies.dra.cpu_queues import STEP_S

_MEAN_MEMORY_S, _TOP_MEMORY_S = 100.0, 200.0
_OPENING_S = 1.5
"""The part of a burst from which its height is taken."""
_SHORTEST_PERIOD_S = 2.0


class Beat(Struct, frozen=True):
    """When the next burst should first be seen."""

    period_s: float
    earliest_s: float
    latest_s: float


class Rhythm:
    """Of one pool."""

    def __init__(self) -> None:
        self.beat: Beat | None = None
        self.height = 0.0
        self._onsets_s: deque[float] = deque(maxlen=8)
        self._mean = self._top = self._watched_s = 0.0
        self._bursting = False
        self._opening: list[float] = []

    def follow(self, looks: Iterable[tuple[float, float, float, float]]) -> None:
        """Each look is its time, the time since the last, the level and the arrivals."""
        mean, top = self._mean, self._top
        for time_s, span_s, level, arrivals in looks:
            self._watched_s += span_s
            mean += (level - mean) * span_s / min(self._watched_s, _MEAN_MEMORY_S + span_s)
            top = max(level, top + (mean - top) * span_s / (_TOP_MEMORY_S + span_s))
            if not self._bursting:
                if level > mean + 0.5 and level > mean + 0.4 * (top - mean):
                    self._bursting, self._opening = True, [arrivals]
                    self._onsets_s.appendleft(time_s)
                    self.beat = _next_beat(list(self._onsets_s))
            elif level < mean:
                self._bursting = False
                height = sum(self._opening) / len(self._opening)
                self.height = (self.height + height) / 2 if self.height else height
            elif time_s - self._onsets_s[0] < _OPENING_S:
                self._opening.append(arrivals)
        self._mean, self._top = mean, top


def _next_beat(onsets_s: list[float]) -> Beat | None:
    """The longest evenly spaced run that ends at the first, and latest, of these times.

    Stray bursts may lie between. Each one skipped makes chance likelier, so it takes a longer run.
    """
    best: list[float] = []
    for skipped, previous_s in enumerate(onsets_s[1:4]):
        run, period_s = [onsets_s[0], previous_s], onsets_s[0] - previous_s
        if period_s < _SHORTEST_PERIOD_S:
            continue
        tolerance_s = min(0.045 * period_s, 1.5) + 2.25 * STEP_S
        for onset_s in onsets_s[skipped + 2 :]:
            if math.isclose(run[0] - onset_s, len(run) * period_s, abs_tol=tolerance_s):
                period_s = (run[0] - onset_s) / len(run)
                run.append(onset_s)
        if len(run) >= 3 + skipped and len(run) > len(best):
            best = run
    if not best:
        return None
    period_s = (best[0] - best[-1]) / (len(best) - 1)
    due_s = [onset_s + (beats + 1) * period_s for beats, onset_s in enumerate(best)]
    return Beat(period_s, min(due_s), max(due_s))
