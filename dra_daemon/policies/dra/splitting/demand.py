"""What each pool asks for, from its running and waiting tasks.

Work is conserved: arrivals = busy units + job length × the growth in tasks. That holds however
many units the pool has, so a move that lands late misleads nothing here.
"""

import math

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Floats

HORIZON_S = 1.0
"""About how long a shortage is felt: it has to be seen, answered and drained."""
QUEUE_TASKS = 0.5
_BACKGROUND_RATIO = 0.02
"""For each running task, kernels show about this much waiting however many CPUs are idle."""
_FULL_RATIO, _FUTILE_S, _FUTILE_MARGIN = 0.7, 2.0, 1.25
"""Waiting that goes on this long in a pool less busy than this is not for want of units. The
margin covers its noise."""
_ARRIVALS_S, _EAGERNESS, _MOST_BELIEF = 0.55, 0.12, 0.45
"""Arrivals are a mean over this time. A surprise of three deviations is followed twice as fast,
but one look never settles it."""
_CLUMP_S = 0.1
"""However short the jobs, they arrive in clumps of about this much work."""
_TRUSTED_SHARE = 0.25
"""A look counts half if it lasts this share of a job: in less, few jobs start or end."""
_USUAL_S = 5.0
"""Long enough that a burst stands out against it."""
_STEADY_S, _STEADY_RATIO, _STILL_S = (0.4, 1.0), 0.045, 3.5
"""Tasks are steady while their means over these times agree this well. Stillness is the share of
about the last so many seconds in which they were: a mean, because a kernel books waits unevenly
around a move."""
STILL = 0.3
"""Beyond this, a queue shows nothing about its jobs: every thread is in use."""
_ONSET_S, _LEAP_TASKS, _LEAP_RATIO = 0.25, 4.0, 0.5
"""Tasks that come this early in a queue's life, or in a leap of this many and this share more, may
be threads starting. In the clocked guest, pricing such threads as a backlog starved services."""
_SCATTER_S = 20.0
_FIRST_SCATTER, _LEAST_SCATTER, _MOST_SCATTER = 0.5, 0.07, 3.0
"""Variances of a look's work, where that of randomly running tasks is 1. A step in load counts
for no more than the most, and constant threads keep the least."""


class State(Struct, frozen=True):
    """By pool."""

    tasks: Floats
    """Running or queued."""
    queue: Floats
    use: Floats
    growth: Floats
    """Means of the busy units, and of the change in tasks per second."""
    usual_use: Floats
    scatter: Floats
    """How far a look's work strays from the use."""


class Demand:
    def __init__(self, busy: Floats, waiting: Floats) -> None:
        tasks, zeros = busy + waiting, np.zeros(len(busy))
        self.state = State(tasks, waiting, busy, zeros, busy, zeros)
        self.futile = zeros
        """Waiting beside idle units, as of pinned threads."""
        self.age_s = self.stillness = self.piled_up = zeros
        """Of its queue: how long it has lasted, how steady it is, and how much came gradually."""
        self._recent = self._earlier = tasks
        self._sudden = waiting
        self._variance = zeros + _FIRST_SCATTER

    def follow(
        self, busy: Floats, waiting: Floats, held: Counts, job_s: Floats, elapsed_s: float
    ) -> None:
        def toward(mean: Floats, latest: Floats, memory_s: float) -> Floats:
            return latest + (mean - latest) * math.exp(-elapsed_s / memory_s)

        before = self.state
        beside_idle = waiting * (busy < _FULL_RATIO * held)
        self.futile = np.minimum(toward(self.futile, beside_idle, _FUTILE_S), waiting)
        queue = np.maximum(waiting - _FUTILE_MARGIN * self.futile - _BACKGROUND_RATIO * busy, 0.0)
        tasks = busy + queue

        more_use, more_tasks = busy - before.use, tasks - before.tasks
        more_growth = more_tasks / elapsed_s - before.growth
        # Random arrivals have a variance like their rate, and an idle pool can still get a job.
        randomness = before.use + 0.5
        strayed = (more_use + more_tasks * job_s / (job_s + HORIZON_S)) ** 2 / randomness
        self._variance = toward(self._variance, np.minimum(strayed, _MOST_SCATTER), _SCATTER_S)
        variance = randomness * (job_s + _CLUMP_S) / elapsed_s
        surprise = (more_use + job_s * more_growth) ** 2 / variance
        belief = np.minimum(elapsed_s / _ARRIVALS_S * (1 + _EAGERNESS * surprise), _MOST_BELIEF)
        belief *= elapsed_s / (elapsed_s + _TRUSTED_SHARE * job_s)
        use, growth = before.use + belief * more_use, before.growth + belief * more_growth
        usual_use = toward(before.usual_use, busy, _USUAL_S)
        scatter = np.sqrt((use + 0.5) * (self._variance + _LEAST_SCATTER))
        self.state = State(tasks, queue, use, growth, usual_use, scatter)

        self._recent = toward(self._recent, tasks, _STEADY_S[0])
        self._earlier = toward(self._earlier, tasks, _STEADY_S[1])
        steady = np.abs(self._recent - self._earlier) < _STEADY_RATIO * tasks
        leap = more_tasks > _LEAP_TASKS + _LEAP_RATIO * before.tasks
        sudden, queued = leap | (self.age_s < _ONSET_S), queue > QUEUE_TASKS
        self.age_s = (self.age_s + elapsed_s) * queued
        self.stillness = toward(self.stillness, steady.astype(float), _STILL_S) * queued
        self._sudden = np.maximum(self._sudden, queue * sudden) * queued
        self.piled_up = np.maximum(queue - self._sudden, 0.0)
