"""Pools that do not behave as a queue of jobs, and how to tell.

Each detector runs only while it has a suspect, or is `watching` one.
"""

import numpy as np

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.interface import Observation

STEP_S = 0.1
"""The time between looks while a move could help, and the unit in which demand is learned."""
EXACT = 1e-4
"""Counts of tasks this close are the same, which noise would not bring about."""

_RETRY_S = 10.0
_STANDING_AFTER_S, _SLOWLY_STANDING_AFTER_S = 3.0, 15.0
_INSTANT_JOB_S = 0.35
_IDLE_UNITS = 0.6
_CEILING_AFTER_S = 0.65
"""Threads take 50 to 120 ms, and at worst about this long, to spread onto added CPUs."""
_CEILING_AGAIN_S = 0.25
_CEILING_MEMORY_S = 60.0


class SteadyTasks:
    """CPU-bound threads. Jobs wander or trend, and leave a band set by their own jitter."""

    def __init__(self, pools: int) -> None:
        self.watching = False
        self.for_s = np.zeros(pools)
        self.standing = np.zeros(pools, dtype=np.bool_)
        self._tasks, self._drift, self._jitter = np.zeros((3, pools))
        self._was_squeezed = np.zeros(pools, dtype=np.bool_)

    def follow(
        self,
        tasks: Floats,
        before: Floats,
        queue: Floats,
        lasting: Flags,
        squeezed: Flags,
        hiding: Flags,
        job_s: Floats,
        span_s: float,
    ) -> None:
        self._jitter += 0.1 * (np.abs(tasks - before) - self._jitter)
        self._tasks = np.where(self.for_s > 0.0, self._tasks, (tasks + before) / 2.0)
        change = tasks - self._tasks
        self._drift += (change - self._drift) * min(span_s / 0.3, 1.0)
        # Waiting is a noisy measure, and running a sharp one.
        band = np.minimum((2.0 * self._jitter + 0.5) * (1.0 + self.standing), 0.25 * tasks + 0.1)
        steady = np.where(
            queue > 0.3, np.abs(self._drift) < band, np.abs(change) < 0.25 + 0.04 * tasks
        )
        self._was_squeezed |= squeezed
        steady = (steady & (lasting | self._was_squeezed)) > hiding
        self._was_squeezed &= steady
        self._drift *= steady
        self.for_s = (self.for_s + span_s) * steady
        # A queue of long jobs also changes slowly.
        after_s = np.where(job_s < _INSTANT_JOB_S, _STANDING_AFTER_S, _SLOWLY_STANDING_AFTER_S)
        self.standing = self.for_s > after_s
        self.watching = bool(np.count_nonzero(steady))


class Ceilings:
    """Pools that keep waiting beside idle CPUs: pinned threads, or a backlog that needs no CPU."""

    def __init__(self, pools: int) -> None:
        self.watching = False
        self.use = np.full(pools, np.inf)
        """The most that each used meanwhile."""
        self._idle_s, self._peak, self._filling_s, self._seen_s = np.zeros((4, pools))

    def follow(
        self, seen: Observation, busy: Floats, waiting: Floats, room: Floats
    ) -> tuple[Flags, Flags, Flags]:
        """Whose waiting to ignore, who should try more CPUs, and who needs another look."""
        peak = np.maximum(self._peak, busy)
        suspect = (waiting > 0.5) & (room - peak > _IDLE_UNITS)
        self._idle_s = (self._idle_s + min(seen.elapsed_s, STEP_S)) * suspect
        found = self._idle_s > np.where(np.isinf(self.use), _CEILING_AFTER_S, _CEILING_AGAIN_S)
        self._seen_s[found], self._idle_s[found] = seen.time_s, 0.0
        self._peak = peak * (suspect > found)
        fills_more = busy > np.maximum(self.use + 0.3, 0.9 * room)
        self._filling_s = (self._filling_s + seen.elapsed_s) * fills_more
        age_s = seen.time_s - self._seen_s
        self.use[(age_s > _CEILING_MEMORY_S) | (self._filling_s > _CEILING_AGAIN_S)] = np.inf
        self.use[found] = peak[found]

        limited, retry, held = np.isfinite(self.use), age_s > _RETRY_S, seen.cpu.held
        self.watching = bool(np.count_nonzero(suspect | limited))
        may_use_more = (busy > held - 0.05) & (retry | (held < self.use - 0.3))
        unsure = (suspect > found) & (retry | ~limited)
        return limited, may_use_more | retry & (waiting > 0.5), unsure


class FullPools:
    """Pools that fill their CPUs exactly and show no queue, perhaps for want of threads.

    Only a spare CPU tells. A pool that leaves it idle, and has never hidden work, is asked again
    only when CPUs are plentiful or all allocations are in question.
    """

    def __init__(self, pools: int) -> None:
        self.watching = False
        self._doubtful, self._has_hidden = np.zeros((2, pools), dtype=np.bool_)
        self._fitted_s, self._fitted_in = np.zeros((2, pools))

    def follow(
        self,
        time_s: float,
        full: Flags,
        tasks: Floats,
        held: Floats,
        held_before: Floats,
        overloaded: bool,
        all_fit: bool,
    ) -> Flags:
        """Who should try a spare."""
        tried = self._doubtful & (held > held_before)
        fits = tried & (tasks < held_before + EXACT)
        self._has_hidden |= tried > fits
        self._fitted_s[fits], self._fitted_in[fits] = time_s, held_before[fits]
        due = held != self._fitted_in
        if overloaded or (held - tasks).max() >= 2.0:
            due |= time_s - self._fitted_s > _RETRY_S
        if all_fit:
            # A trial would start a backlog that no CPU is free to drain.
            due[:] = False
        if not overloaded:
            due |= self._has_hidden
        doubtful: Flags = full & due
        self._doubtful, self.watching = doubtful, bool(np.count_nonzero(doubtful))
        return doubtful
