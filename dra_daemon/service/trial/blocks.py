"""One trial's timetable and measurements. It reads no clock and does no I/O."""

from collections import defaultdict
from collections.abc import Mapping
from random import Random
from typing import TypeAlias

from dra_daemon.service.protocol import Against, Contrast, Outcome, PoolContrast, TrialReport
from dra_daemon.service.trial.contrast import FEWEST_PAIRS, contrast

_GOOD_BLOCK_S = 30.0
_MOST_PAIRS = 30
_LONGEST_SETTLING_S = 30.0
_SMALLEST_EFFECT = 0.05
"""Of the cost. A smaller difference is none to an operator, however certain it is."""
_NEGLIGIBLE_COST = 0.01

Figures: TypeAlias = Mapping[tuple[str, str], float]
"""By measure (`busy`, `waiting`, `latency_s` or `cost`) and pool."""
_MEASURES = ("waiting", "busy", "latency_s")
COST = ("cost", "")


class Trial:
    def __init__(self, duration_s: float, against: Against, start_s: float, coin: Random) -> None:
        """Times are on the backend's monotonic clock."""
        self.against, self._start_s = against, start_s
        pairs = min(max(int(duration_s / _GOOD_BLOCK_S / 2), FEWEST_PAIRS), _MOST_PAIRS)
        self.block_s = duration_s / pairs / 2
        # The start of a block still shows the one before: writes land late, and queues drain.
        self._settling_s = min(self.block_s / 3, _LONGEST_SETTLING_S)
        self._is_on = [is_on for _ in range(pairs) for is_on in coin.sample((True, False), 2)]
        self._block = 0
        self._sums: list[defaultdict[tuple[str, str], list[float]]] = [
            defaultdict(lambda: [0.0, 0.0]) for _ in self._is_on
        ]
        """For each block and figure, its integral and the seconds that this covers."""

    @property
    def is_over(self) -> bool:
        return self._block >= len(self._is_on)

    @property
    def is_on(self) -> bool:
        return self._is_on[self._block]

    def record(self, figures: Figures, until_s: float, elapsed_s: float) -> None:
        """Means over a span in which the current block's setting was in force."""
        if until_s - elapsed_s >= self._start_s + self._block * self.block_s + self._settling_s:
            for key, value in figures.items():
                sums = self._sums[self._block][key]
                sums[0] += value * elapsed_s
                sums[1] += elapsed_s

    def advance(self, now_s: float) -> bool:
        """Whether another block has begun, or the last has ended."""
        before, self._block = self._block, int((now_s - self._start_s) / self.block_s)
        return self._block != before

    def report(self, started_wall_s: float) -> TrialReport:
        names = dict.fromkeys(pool for sums in self._sums for _, pool in sums if pool)
        pools = tuple(
            PoolContrast(name, *(contrast(self._pairs((measure, name))) for measure in _MEASURES))
            for name in names
        )
        cost = contrast(self._pairs(COST))
        return TrialReport(
            "finished" if self.is_over else "running",
            self.against,
            started_wall_s,
            self.block_s,
            len(self._is_on) // 2,
            len(self._pairs(COST)),
            # Whoever stops at the first good look would find an effect in noise.
            _outcome(cost) if self.is_over else None,
            cost,
            pools,
        )

    def _pairs(self, key: tuple[str, str]) -> list[tuple[float, float]]:
        pairs = []
        for first in range(0, min(self._block, len(self._is_on)) - 1, 2):
            blocks = (first, first + 1) if self._is_on[first] else (first + 1, first)
            on, off = (self._sums[block].get(key) for block in blocks)
            if on and off:
                pairs.append((on[0] / on[1], off[0] / off[1]))
        return pairs


def _outcome(cost: Contrast | None) -> Outcome | None:
    if cost is None:
        return None
    smallest = max(_SMALLEST_EFFECT * cost.off, _NEGLIGIBLE_COST)
    if cost.low <= 0 <= cost.high or abs(cost.on - cost.off) < smallest:
        return "no difference"
    return "helps" if cost.high < 0 else "hurts"
