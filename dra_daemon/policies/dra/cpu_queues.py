"""From what a kernel shows to the queues that more CPUs would shorten."""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.policies.interface import Observation

STEP_S = 0.1
"""The time between looks while a move could help, and the unit in which demand is learned."""

_EXACT = 1e-4
_NOTICEABLE_TASKS = 0.1
_BACKGROUND_MEMORY_S = 5.0
_STANDING_AFTER_S = 4.0
_IDLE_UNITS = 0.75
_CEILING_AFTER_S = 0.65
"""Threads take 50 to 120 ms, and at worst about this long, to spread onto added CPUs."""
_CEILING_RETRY_S = 10.0
_CEILING_MEMORY_S = 60.0


class Reading(Struct, frozen=True):
    """Each pool over the last `span_s`."""

    span_s: Floats
    busy: Floats
    queue: Floats
    hiding: Flags
    """Every thread is in use, so the real queue may be longer."""
    standing: Flags
    """The queue neither grows nor drains: CPU-bound threads, not jobs that will finish."""
    pressed: Flags
    """Worth another look soon."""


class Queues:
    def __init__(self, pools: int) -> None:
        self.tasks = np.zeros(pools)
        """Running and waiting."""
        self.steady_s = np.zeros(pools)
        """How long the pool has queued with about the same number of tasks."""
        self.ceiling = np.full(pools, np.inf)
        """The most that a pool used while it waited beside idle CPUs."""
        self._held: Counts | None = None
        self._queue = np.zeros(pools)
        self._background = np.zeros(pools)
        self._most_tasks = np.zeros(pools)
        self._steady_tasks = np.zeros(pools)
        self._jitter = np.zeros(pools)
        self._has_moved = np.zeros(pools, dtype=np.bool_)
        self._idle_waiting_s = np.zeros(pools)
        self._idle_peak = np.zeros(pools)
        self._ceiling_seen_s = np.zeros(pools)
        self._watching_ceilings = False

    def read(self, seen: Observation, busy: Floats, waiting: Floats) -> Reading:
        held, elapsed_s = seen.cpu.held, max(seen.elapsed_s, STEP_S / 2)
        # CPUs given at the last look may have arrived only now.
        room = np.minimum(held, held if self._held is None else self._held).astype(np.float64)
        self._held = held
        # Kernels show some waiting at any load. It counts from 70% busy, and fully from 90%.
        fullness = np.minimum(np.maximum(busy / (0.2 * room + _EXACT) - 3.5, 0.0), 1.0)
        queue, excess = waiting * fullness, waiting - 3.0 * self._background
        pressed = excess > _NOTICEABLE_TASKS
        unexplained = waiting - queue
        span_s = np.full(len(held), elapsed_s)
        exact = True
        if elapsed_s > 1.5 * STEP_S:
            # A mean over a long look dilutes a burst that began in its last step.
            steps = elapsed_s / STEP_S if seen.woken else min(elapsed_s / STEP_S, 10.0)
            least = _NOTICEABLE_TASKS / (steps if seen.woken else 2.0)
            burst = (excess > least) & (self._queue == 0.0) & (busy < room - 0.02)
            burst &= (busy * steps > 0.6 * room) & np.isinf(self.ceiling)
            if np.count_nonzero(burst):
                queue = np.where(burst, waiting * steps, queue)
                busy = np.where(burst, room, busy)
                unexplained[burst], span_s[burst] = 0.0, STEP_S
                pressed |= burst
                exact = False
        self._background += (unexplained - self._background) * min(
            elapsed_s / _BACKGROUND_MEMORY_S, 0.2
        )

        tasks = busy + queue
        queued = queue > 0.0
        all_threads_run = (busy > held - _EXACT) & (self._most_tasks < held + 0.5)
        hiding = np.where(queued, np.abs(tasks - self._most_tasks) < _EXACT, all_threads_run)
        hiding &= held > 0
        if self._watching_ceilings or np.count_nonzero(unexplained > 0.5):
            self._find_ceilings(seen, busy, waiting, room)
            limited = np.isfinite(self.ceiling)
            retry = seen.time_s - self._ceiling_seen_s > _CEILING_RETRY_S
            may_use_more = (busy > held - 0.05) & (retry | (held < self.ceiling - 0.3))
            hiding = np.where(limited, may_use_more, hiding)
            queue[limited], tasks[limited], queued[limited] = 0.0, busy[limited], False
            pressed = (pressed & ~limited) | (self._idle_waiting_s > 0.0) & (retry | ~limited)
        if exact:
            np.maximum(self._most_tasks, tasks * queued, out=self._most_tasks)

        standing = self._find_standing(tasks, queued, hiding, elapsed_s)
        self.tasks, self._queue = tasks, queue
        hiding = hiding > standing
        return Reading(span_s, busy, queue, hiding, standing, (pressed | hiding) > standing)

    def _find_standing(self, tasks: Floats, queued: Flags, hiding: Flags, span_s: float) -> Flags:
        """A queue of jobs wanders or trends, and so leaves a band set by its own jitter."""
        self._jitter += 0.1 * (np.abs(tasks - self.tasks) - self._jitter)
        band = np.minimum(4.0 * self._jitter + 1.0, 0.2 * tasks + 0.5)
        # A queue that once grew, and is now stuck at its longest, has only gone out of sight.
        self._has_moved |= (self._queue > 0.0) > hiding
        steady = (queued & (np.abs(tasks - self._steady_tasks) < band)) > (hiding & self._has_moved)
        self._steady_tasks = np.where(steady, self._steady_tasks, tasks)
        self.steady_s = (self.steady_s + span_s) * steady
        return self.steady_s > _STANDING_AFTER_S

    def _find_ceilings(
        self, seen: Observation, busy: Floats, waiting: Floats, room: Floats
    ) -> None:
        """Notice pools that keep waiting beside idle CPUs, and forget it once they use more."""
        peak = np.maximum(self._idle_peak, busy)
        suspect = (waiting > 0.5) & (room - peak > _IDLE_UNITS)
        self._idle_waiting_s = (self._idle_waiting_s + min(seen.elapsed_s, STEP_S)) * suspect
        found = self._idle_waiting_s > _CEILING_AFTER_S
        self._ceiling_seen_s[found] = seen.time_s
        stale = seen.time_s - self._ceiling_seen_s > _CEILING_MEMORY_S
        self.ceiling[stale | (busy > self.ceiling + 0.3)] = np.inf
        self.ceiling[found] = peak[found]
        self._idle_waiting_s[found] = 0.0
        self._idle_peak = peak * (suspect > found)
        self._watching_ceilings = bool(np.count_nonzero(suspect | np.isfinite(self.ceiling)))
