"""One step of one pool's memory, on a host without swap. Sizes are bytes."""

import math
from typing import NamedTuple, Self

from dra_daemon.config.simulation import STEP_S, Simulation, Workload
from dra_daemon.units import GIB

ALLOCATION_BYTES_PER_S = 2 * GIB
FROZEN_SPEED = 0.02
"""What is left of its speed to a pool whose anonymous memory has reached its limit."""


class Pages(NamedTuple):
    anonymous: float
    live: float
    """Cache of the files in use."""
    stale: float
    """Cache of files no longer in use. Until it is reclaimed a kernel still calls it active."""
    streamed: float
    files: float
    most_files: float
    """The size of the files in use, and the most it has been."""

    @property
    def used(self) -> float:
        return self.anonymous + self.live + self.stale + self.streamed


class Outcome(NamedTuple):
    speed: float
    stalled_tasks: float
    pressure: float
    """The share of time in which any task is stalled, which is all that a kernel shows."""
    refaults_per_s: float


class Habits(NamedTuple):
    """How a pool uses memory, and how fast its host is."""

    cache_ratio: float
    reuse_s: float
    hit_exponent: float
    stream_per_s: float
    tasks: int
    disk_per_s: float
    reclaim_per_s: float
    shown_stall: float

    @classmethod
    def of(cls, workload: Workload, simulation: Simulation) -> Self:
        return cls(
            workload.cache_ratio,
            workload.reuse,
            1 - workload.skew,
            workload.stream_rate,
            workload.memory_tasks,
            simulation.disk_rate,
            simulation.reclaim_rate,
            simulation.shown_stall,
        )

    def warm(self, wanted: float, limit: float) -> Pages:
        """As after running for a while, so every later miss is a refault."""
        files = wanted * self.cache_ratio
        anonymous = min(wanted - files, limit)
        return Pages(anonymous, min(files, limit - anonymous), 0.0, 0.0, files, files)

    def step(
        self, pages: Pages, wanted: float, limit: float, reclaim_to: float = math.inf
    ) -> tuple[Pages, Outcome]:
        cache_ratio, reuse_s, exponent, stream_per_s, tasks, disk_per_s, reclaim_per_s, shown = self
        anonymous, live, stale, streamed, files_before, most_files = pages
        files = wanted * cache_ratio
        if files != files_before:
            if files < files_before:
                revived = live * (files / files_before - 1)
            else:
                revived = stale * min((files - files_before) / (most_files - files_before + 1), 1)
            live, stale, most_files = live + revived, stale - revived, max(most_files, files)

        reclaimable = reclaim_per_s * STEP_S
        cache = live + stale + streamed
        anonymous = min(anonymous, wanted - files)
        free = max(limit - anonymous - cache, 0.0)
        asked = min(wanted - files - anonymous, ALLOCATION_BYTES_PER_S * STEP_S)
        allocated = min(asked, free + reclaimable, max(limit - anonymous, 0.0))
        anonymous += allocated
        frozen = anonymous > limit or (allocated < asked and anonymous >= limit - 1)

        misses_per_s = 0.0
        if live < files:
            misses_per_s = files / reuse_s * (1 - (live / files) ** exponent)
        reads_per_s = misses_per_s + stream_per_s
        # A page that finds no room waits while its task reclaims another.
        crowded = max(reads_per_s - max(free - allocated, 0.0) / STEP_S, 0.0)
        delay = (misses_per_s / disk_per_s + crowded / reclaim_per_s) / tasks
        running = tasks - max(allocated - free, 0.0) / reclaimable
        speed = FROZEN_SPEED if frozen else running / tasks / (1 + delay)
        # Whole bytes, so that a cache that is filling comes to be full.
        live = min(live + math.ceil(misses_per_s * speed * STEP_S), files)
        streamed += stream_per_s * speed * STEP_S

        kept = min(limit - anonymous, max(reclaim_to - anonymous, cache - reclaimable))
        kept = max(kept, 0.0)
        live = min(live, kept)
        stale = min(stale, kept - live)
        streamed = min(streamed, kept - live - stale)
        pressure = 1 - (speed if frozen else 1 - shown * (1 - speed)) ** tasks
        return (
            Pages(anonymous, live, stale, streamed, files, most_files),
            Outcome(speed, tasks * (1 - speed), pressure, misses_per_s * speed),
        )
