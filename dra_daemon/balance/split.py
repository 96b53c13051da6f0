"""How many items a worker should take next, from the speeds measured so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

SPEED_HALF_LIFE_SECONDS = 0.25
# Part of each fair share is held back, so a wrong estimate is corrected within the step.
HANDED_OUT_RATIO = 0.7
# Shorter chunks cost more in messages than they gain in balance.
SHORTEST_CHUNK_SECONDS = 0.001
# Longer chunks would leave a newly granted CPU with nothing to take.
LONGEST_CHUNK_SECONDS = 0.25


@dataclass(frozen=True)
class Speed:
    """A worker's recent throughput by the wall clock, so competing load is part of it."""

    items: float = 0.0
    seconds: float = 0.0

    @property
    def items_per_second(self) -> float:
        """Zero until the worker has finished something."""
        return self.items / self.seconds if self.seconds else 0.0

    def after(self, items: int, seconds: float) -> "Speed":
        kept = 0.5 ** (seconds / SPEED_HALF_LIFE_SECONDS)
        return Speed(self.items * kept + items, self.seconds * kept + seconds)


def chunk_size(waiting_items: int, own: Speed, everyone: Sequence[Speed]) -> int:
    """Between one item and all that wait. `everyone` includes `own`."""
    rate = own.items_per_second
    if not rate:
        return 1
    fair_share = waiting_items * rate / sum(speed.items_per_second or rate for speed in everyone)
    size = max(HANDED_OUT_RATIO * fair_share, min(fair_share, rate * SHORTEST_CHUNK_SECONDS))
    return min(waiting_items, math.ceil(min(size, rate * LONGEST_CHUNK_SECONDS)))


def worth_repeating(items: int, running_seconds: float, idle: Speed) -> bool:
    """Whether an idle worker should race another for a chunk that is still not back.

    Waiting twice as long as the repeat would take bounds both the delay and the waste.
    """
    if not idle.items_per_second:
        return running_seconds > LONGEST_CHUNK_SECONDS
    return running_seconds * idle.items_per_second > 2 * items
