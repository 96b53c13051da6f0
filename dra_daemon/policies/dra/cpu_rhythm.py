"""Bursts that come on a timer, so that CPUs can be in place before the next one."""

from collections import deque
from collections.abc import Iterable

from msgspec import Struct

from dra_daemon.policies.dra.cpu_detectors import STEP_S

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
        self._levels, self._watched_s = (0.0, 0.0, 0.0, 0.0), 0.0
        self._bursting = False
        self._opening: list[float] = []

    def follow(self, looks: Iterable[tuple[float, float, float, float]]) -> None:
        """Each look is its time, the time since the last, the level and the arrivals."""
        mean, top, recent, last = self._levels
        for time_s, span_s, level, arrivals in looks:
            # A burst's first look overshoots, and says nothing of the calm before it.
            lasting = min(level, last) if self._watched_s else level
            last = level
            self._watched_s += span_s
            mean += (lasting - mean) * span_s / min(self._watched_s, _MEAN_MEMORY_S + span_s)
            recent += 0.25 * (lasting - recent)
            top = max(recent, top + (mean - top) * span_s / (_TOP_MEMORY_S + span_s))
            if not self._bursting:
                if level > mean + 0.5 and level > mean + 0.3 * (top - mean):
                    self._bursting, self._opening = True, [arrivals]
                    self._onsets_s.appendleft(time_s)
                    self.beat = _next_beat(list(self._onsets_s))
            elif level < mean:
                self._bursting = False
                height = sum(self._opening) / len(self._opening)
                self.height = (self.height + height) / 2 if self.height else height
            elif time_s - self._onsets_s[0] < _OPENING_S:
                self._opening.append(arrivals)
        self._levels = mean, top, recent, last


def _next_beat(onsets_s: list[float]) -> Beat | None:
    """The longest evenly spaced run that ends at the first, and latest, of these times.

    Bursts may be stray or missing. Each makes a chance run likelier, so it takes a longer one.
    """
    best: dict[int, float] = {}
    for skipped, previous_s in enumerate(onsets_s[1:4]):
        run, period_s = {0: onsets_s[0], 1: previous_s}, onsets_s[0] - previous_s
        if period_s < _SHORTEST_PERIOD_S:
            continue
        tolerance_s = min(0.045 * period_s, 1.5) + 2.25 * STEP_S
        for onset_s in onsets_s[skipped + 2 :]:
            age_s = run[0] - onset_s
            beats = round(age_s / period_s)
            if 0 < beats - max(run) <= 2 and abs(age_s - beats * period_s) < tolerance_s:
                run[beats], period_s = onset_s, age_s / beats
        missed = max(run) + 1 - len(run)
        if len(run) >= 3 + skipped + missed and len(run) > len(best):
            best = run
    if not best:
        return None
    period_s = (best[0] - best[max(best)]) / max(best)
    due_s = [onset_s + (beats + 1) * period_s for beats, onset_s in best.items()]
    return Beat(period_s, min(due_s), max(due_s))
