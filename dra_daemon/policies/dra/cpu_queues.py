"""From what a kernel shows to the queues that more CPUs would shorten."""

from collections import deque
from functools import reduce

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.dra.cpu_detectors import EXACT, STEP_S, Ceilings, FullPools, SteadyTasks
from dra_daemon.policies.interface import Observation

_NOTICEABLE_TASKS = 0.1
_BRIEF_WAIT_S = 0.01
_BACKGROUND_MEMORY_S = 5.0
_LASTING_QUEUE_S = 1.0
_OVERLOAD_AFTER_S = 10.0
_SETTLING_S = 0.55
"""On a loaded host, a move takes up to this long to be written and for threads to spread."""


class Reading(Struct, frozen=True):
    """Each pool over the last `span_s`."""

    span_s: Floats
    busy: Floats
    queue: Floats
    change: Floats
    """In running and waiting tasks together, up or down."""
    hiding: Flags
    """Every thread is in use, so the real queue may be longer."""
    stuck: Flags
    """Its CPUs have had no idle moment for a while."""
    jammed: Flags | None
    """Pools, if any, whose CPUs are full and whose queue is just as it was a look ago."""
    standing: Flags
    """The tasks neither multiply nor finish: CPU-bound threads, not jobs."""
    steady_s: Floats
    """How long there have been about as many."""
    waited_s: Floats
    """How long it has had a queue, seen or suspected, without a break."""
    pressed: Flags
    """Worth another look soon."""


class Queues:
    def __init__(self, pools: int) -> None:
        self.tasks = np.zeros(pools)
        """Running and waiting."""
        self.ceilings = Ceilings(pools)
        self._full, self._steady = FullPools(pools), SteadyTasks(pools)
        self._held = np.full(pools, np.inf)
        self._recent_room: deque[tuple[float, Floats]] = deque()
        self._queue, self._queued_s, self._waited_s = np.zeros((3, pools))
        self._background = np.zeros(pools)
        self._most_tasks, self._unconfined_use = np.zeros(pools), np.zeros(pools)
        self._balanced = np.zeros(pools, dtype=np.bool_)
        self._stuck, self._unexamined_s = np.zeros(pools, dtype=np.bool_), 0.0

    def read(self, seen: Observation, busy: Floats, waiting: Floats, job_s: Floats) -> Reading:
        held, elapsed_s = seen.cpu.held.astype(np.float64), max(seen.elapsed_s, STEP_S / 2)
        # CPUs given at the last look may have arrived only now.
        room = np.minimum(held, self._held)
        # Kernels show some waiting at any load. It counts from 70% busy, and fully from 90%.
        settled = self._settled(seen.time_s, room)
        fullness = np.minimum(np.maximum(busy / (0.2 * settled + EXACT) - 3.5, 0.0), 1.0)
        queue = waiting * fullness
        pressed, unexplained = queue > _NOTICEABLE_TASKS, waiting - queue
        span_s = np.array([elapsed_s] * len(held))
        any_burst = False
        if elapsed_s > 1.5 * STEP_S:
            # A mean over a long look dilutes a burst that began in its last step.
            steps = elapsed_s / STEP_S if seen.woken else min(elapsed_s / STEP_S, 10.0)
            excess = waiting - 3.0 * self._background
            burst = excess > _NOTICEABLE_TASKS / (steps if seen.woken else 2.0)
            burst &= (busy * steps > 0.6 * room) & (busy < room - 0.02)
            burst &= (self._queue == 0.0) & np.isinf(self.ceilings.use)
            pressed |= burst | (excess > _NOTICEABLE_TASKS)
            if any_burst := bool(np.count_nonzero(burst)):
                queue, busy = np.where(burst, waiting * steps, queue), np.where(burst, room, busy)
                unexplained[burst], span_s[burst] = 0.0, STEP_S
        share = min(elapsed_s / _BACKGROUND_MEMORY_S, 0.2)
        self._background += (unexplained - self._background) * share

        tasks, queued = busy + queue, queue > 0.0
        full = np.abs(busy - held) < EXACT * held
        # A move would change a queue of threads. One that stays is jobs, arriving as they end.
        balanced = queued & (np.abs(queue - self._queue) < EXACT)
        if np.count_nonzero(balanced):
            balanced &= full & (self._balanced | (held != self._held))
        self._balanced = balanced
        hiding = self._find_hidden(seen.time_s, tasks, queued, full, held)
        if self.ceilings.watching or np.count_nonzero(unexplained > 0.5):
            limited, may_use_more, unsure = self.ceilings.follow(seen, busy, waiting, room)
            hiding = np.where(limited, may_use_more, hiding)
            queue[limited], tasks[limited], queued[limited] = 0.0, busy[limited], False
            pressed = (pressed > limited) | unsure
        if not any_burst:
            np.maximum(self._most_tasks, tasks * queued, out=self._most_tasks)

        self._queued_s = (self._queued_s + elapsed_s) * queued
        change, steady = np.abs(tasks - self.tasks), self._steady
        self._unexamined_s += elapsed_s
        # Taking a CPU from busy threads turns one from running to waiting, and no more.
        squeezed = (change < np.minimum(queue - 0.5, 0.25)) > self._balanced
        # Steadiness takes seconds to show, but its end must be seen at once.
        if self._unexamined_s > 2.5 * STEP_S or np.count_nonzero(steady.standing):
            lasting = (self._queued_s > _LASTING_QUEUE_S) > self._balanced
            if steady.watching or np.count_nonzero(lasting | squeezed):
                not_threads = hiding | self._balanced
                steady.follow(
                    tasks,
                    self.tasks,
                    queue,
                    lasting,
                    squeezed,
                    not_threads,
                    job_s,
                    self._unexamined_s,
                )
                pressed = pressed > steady.standing
            self._stuck, self._unexamined_s = lasting & full, 0.0
        self.tasks, self._queue, self._held = tasks, queue, held
        stuck, pressed = self._stuck & full, pressed | hiding
        jammed = squeezed & pressed & (busy > 0.9 * held) if np.count_nonzero(squeezed) else None
        waits = (queue > _NOTICEABLE_TASKS) | hiding
        self._waited_s = (self._waited_s + span_s) * waits
        threads = steady.standing, steady.for_s
        return Reading(
            span_s, busy, queue, change, hiding, stuck, jammed, *threads, self._waited_s, pressed
        )

    def may_be_starting(self, seen: Observation, now: Reading) -> bool:
        """Whether some pool has waited, though too briefly yet for that to pass as a queue."""
        waited_s = (seen.cpu.waiting - now.queue - self._background) * seen.elapsed_s
        return bool(np.count_nonzero((waited_s > _BRIEF_WAIT_S) & np.isinf(self.ceilings.use)))

    def _settled(self, time_s: float, room: Floats) -> Floats:
        """The CPUs that each pool has had for so long that its threads must be on them."""
        recent = self._recent_room
        while recent and recent[0][0] < time_s - _SETTLING_S:
            recent.popleft()
        recent.append((time_s, room))
        return reduce(np.minimum, [earlier for _, earlier in recent])

    def _find_hidden(
        self, time_s: float, tasks: Floats, queued: Flags, full: Flags, held: Floats
    ) -> Flags:
        """Threads that all run, or wait, show the same total whatever is queued behind them."""
        hiding = queued & (np.abs(tasks - self._most_tasks) < EXACT)
        if np.count_nonzero(hiding):
            # Nothing is behind threads that were just as many with CPUs to spare.
            hiding &= (np.abs(tasks - self._unconfined_use) > EXACT) > self._balanced
        np.copyto(self._unconfined_use, tasks, where=~(queued | full))
        no_queue = full > queued
        if self._full.watching or np.count_nonzero(no_queue):
            same_always = np.abs(self._most_tasks - self._unconfined_use) < EXACT
            no_queue &= (self._most_tasks < held + EXACT) > (same_always & (self._most_tasks > 0))
            overloaded = bool(self._queued_s.max() > _OVERLOAD_AFTER_S)
            all_fit = bool((self._balanced | (full > queued)).all())
            hiding |= self._full.follow(
                time_s, no_queue, tasks, held, self._held, overloaded, all_fit
            )
        return hiding
