"""From what a kernel shows to the queues that more CPUs would shorten."""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.interface import Observation

STEP_S = 0.1
"""The time between looks while a move could help, and the unit in which demand is learned."""

_EXACT = 1e-4
_NOTICEABLE_TASKS = 0.1
_BACKGROUND_MEMORY_S = 5.0
_LASTING_QUEUE_S = 1.0
_STANDING_AFTER_S = 3.0
_INSTANT_JOB_S = 0.35
_IDLE_UNITS = 0.6
_CEILING_AFTER_S = 0.65
"""Threads take 50 to 120 ms, and at worst about this long, to spread onto added CPUs."""
_CEILING_AGAIN_S = 0.25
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
    steady_s: Floats
    """How long it has held about the same number of tasks."""
    pressed: Flags
    """Worth another look soon."""


class Queues:
    def __init__(self, pools: int) -> None:
        self.tasks = np.zeros(pools)
        """Running and waiting."""
        self.ceiling = np.full(pools, np.inf)
        """The most that a pool used while it waited beside idle CPUs."""
        self._held = np.full(pools, np.inf)
        self._queue, self._queued_s = np.zeros(pools), np.zeros(pools)
        self._background = np.zeros(pools)
        self._most_tasks = np.zeros(pools)
        self._steady_tasks, self._steady_s = np.zeros(pools), np.zeros(pools)
        self._jitter, self._drift = np.zeros(pools), np.zeros(pools)
        self._standing = np.zeros(pools, dtype=np.bool_)
        self._idle_waiting_s = np.zeros(pools)
        self._idle_peak, self._filling_s = np.zeros(pools), np.zeros(pools)
        self._ceiling_seen_s = np.zeros(pools)
        self._watching_ceilings = self._watching_steady = False

    def read(self, seen: Observation, busy: Floats, waiting: Floats, job_s: Floats) -> Reading:
        held, elapsed_s = seen.cpu.held.astype(np.float64), max(seen.elapsed_s, STEP_S / 2)
        # CPUs given at the last look may have arrived only now.
        room = np.minimum(held, self._held)
        self._held = held
        # Kernels show some waiting at any load. It counts from 70% busy, and fully from 90%.
        fullness = np.minimum(np.maximum(busy / (0.2 * room + _EXACT) - 3.5, 0.0), 1.0)
        queue = waiting * fullness
        pressed = queue > _NOTICEABLE_TASKS
        unexplained = waiting - queue
        span_s = np.full(len(held), elapsed_s)
        any_burst = False
        if elapsed_s > 1.5 * STEP_S:
            # A mean over a long look dilutes a burst that began in its last step.
            steps = elapsed_s / STEP_S if seen.woken else min(elapsed_s / STEP_S, 10.0)
            excess = waiting - 3.0 * self._background
            burst = excess > _NOTICEABLE_TASKS / (steps if seen.woken else 2.0)
            burst &= (busy * steps > 0.6 * room) & (busy < room - 0.02)
            burst &= (self._queue == 0.0) & np.isinf(self.ceiling)
            pressed |= burst | (excess > _NOTICEABLE_TASKS)
            if any_burst := bool(np.count_nonzero(burst)):
                queue, busy = np.where(burst, waiting * steps, queue), np.where(burst, room, busy)
                unexplained[burst], span_s[burst] = 0.0, STEP_S
        share = min(elapsed_s / _BACKGROUND_MEMORY_S, 0.2)
        self._background += (unexplained - self._background) * share

        tasks = busy + queue
        queued = queue > 0.0
        # Threads that all run, or wait, show the same total whatever is queued behind them.
        all_threads_run = (np.abs(busy - held) < _EXACT * held) & (self._most_tasks < held + 0.5)
        hiding = np.where(queued, np.abs(tasks - self._most_tasks) < _EXACT, all_threads_run)
        if self._watching_ceilings or np.count_nonzero(unexplained > 0.5):
            self._find_ceilings(seen, busy, waiting, room)
            # Such a pool's waiting is ignored, but now and then it is offered more to try.
            limited = np.isfinite(self.ceiling)
            retry = seen.time_s - self._ceiling_seen_s > _CEILING_RETRY_S
            may_use_more = (busy > held - 0.05) & (retry | (held < self.ceiling - 0.3))
            may_use_more |= retry & (waiting > 0.5)
            hiding = np.where(limited, may_use_more, hiding)
            queue[limited], tasks[limited], queued[limited] = 0.0, busy[limited], False
            pressed = (pressed & ~limited) | (self._idle_waiting_s > 0.0) & (retry | ~limited)
        if not any_burst:
            np.maximum(self._most_tasks, tasks * queued, out=self._most_tasks)

        self._queued_s = (self._queued_s + elapsed_s) * queued
        if self._watching_steady or np.count_nonzero(self._queued_s > _LASTING_QUEUE_S):
            self._find_standing(tasks, hiding, job_s, elapsed_s)
            pressed = pressed > self._standing
        self.tasks, self._queue = tasks, queue
        return Reading(
            span_s, busy, queue, hiding, self._standing, self._steady_s, pressed | hiding
        )

    def _find_standing(self, tasks: Floats, hiding: Flags, job_s: Floats, span_s: float) -> None:
        """A queue of jobs wanders or trends, and so leaves a band set by its own jitter."""
        self._jitter += 0.1 * (np.abs(tasks - self.tasks) - self._jitter)
        self._drift += (tasks - self._steady_tasks - self._drift) * min(span_s / 0.3, 1.0)
        drift = np.abs(self._drift)
        steady = (self._queued_s > _LASTING_QUEUE_S) & (drift < 0.25 * self._steady_tasks)
        steady &= drift < (2.0 * self._jitter + 0.5) * (1.0 + self._standing)
        # A queue stuck at exactly its longest has only gone out of sight, and one that is slow
        # to respond to CPUs is made of long jobs.
        steady = (steady & (job_s < _INSTANT_JOB_S)) > hiding
        self._steady_tasks = np.where(steady, self._steady_tasks, (tasks + self.tasks) / 2.0)
        self._drift *= steady
        self._steady_s = (self._steady_s + span_s) * steady
        self._standing = self._steady_s > _STANDING_AFTER_S
        self._watching_steady = bool(np.count_nonzero(steady))

    def _find_ceilings(
        self, seen: Observation, busy: Floats, waiting: Floats, room: Floats
    ) -> None:
        """Notice pools that keep waiting beside idle CPUs, and forget it once they fill more."""
        peak = np.maximum(self._idle_peak, busy)
        suspect = (waiting > 0.5) & (room - peak > _IDLE_UNITS)
        self._idle_waiting_s = (self._idle_waiting_s + min(seen.elapsed_s, STEP_S)) * suspect
        known = np.isfinite(self.ceiling)
        found = self._idle_waiting_s > np.where(known, _CEILING_AGAIN_S, _CEILING_AFTER_S)
        self._ceiling_seen_s[found] = seen.time_s
        stale = seen.time_s - self._ceiling_seen_s > _CEILING_MEMORY_S
        fills_more = busy > np.maximum(self.ceiling + 0.3, 0.9 * room)
        self._filling_s = (self._filling_s + seen.elapsed_s) * fills_more
        self.ceiling[stale | (self._filling_s > _CEILING_AGAIN_S)] = np.inf
        self.ceiling[found] = peak[found]
        self._idle_waiting_s[found] = 0.0
        self._idle_peak = peak * (suspect > found)
        self._watching_ceilings = bool(np.count_nonzero(suspect | np.isfinite(self.ceiling)))
