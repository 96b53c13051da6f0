"""The decision problem, for many independent jobs at once.

Arrays are indexed by job, or by processor and job. Work is in quanta of an idle processor.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.balance.model import (
    QUANTA_PER_DAY,
    QUANTA_PER_HOUR,
    QUANTA_PER_MINUTE,
    boltzmann_fractions,
    share,
)

# REPEAT hands out the previous allocation again, which needs no poll.
ACTIONS = EVEN, BOLTZMANN, REPEAT, NOTHING = range(4)

ALLOCATION_COST = 10.0
WAITING_COST = 1.0
COMPLETION_REWARD = 1000.0
POLLING_QUANTA = 5
STEPS_PER_JOB = 25
EVEN_WORK_QUANTA = 20.0


@dataclass(frozen=True)
class State:
    """The source's (L, D, J, H, M, Q, R); `features` adds the bias B."""

    load: Counts
    allocated: Floats
    remaining: Floats
    quantum_of_day: Counts
    quanta_in_step: Counts
    at_step_start: Flags

    def features(self) -> Floats:
        """The state vector, in units that make each entry about 1."""
        hour, quantum_of_hour = np.divmod(self.quantum_of_day, QUANTA_PER_HOUR)
        return np.vstack(
            [
                self.load,
                self.allocated / EVEN_WORK_QUANTA,
                self.remaining / EVEN_WORK_QUANTA,
                hour / 24,
                quantum_of_hour // QUANTA_PER_MINUTE / 60,
                self.quanta_in_step / EVEN_WORK_QUANTA,
                self.at_step_start,
                np.ones(len(hour)),
            ]
        )


Policy = Callable[[State], Counts]


def always(action: int) -> Policy:
    """The fixed rule that allocates each step one way and never intervenes."""
    return lambda state: np.where(state.at_step_start, action, NOTHING)


def boltzmann_allocation(load: Counts) -> Floats:
    return boltzmann_fractions(load) * EVEN_WORK_QUANTA * len(load)


class Jobs:
    """Job i starts at quantum `starts[i]` of `queues[days[i]]`. Jobs do not load each other."""

    def __init__(
        self, queues: Counts, days: Counts, starts: Counts, steps: int = STEPS_PER_JOB
    ) -> None:
        self._queues = np.concatenate(list(queues), axis=1)
        self._day_offsets = days * QUANTA_PER_DAY
        self._steps = steps
        self._polling_quanta_left = np.zeros_like(starts)
        self.steps_done = np.zeros_like(starts)
        self.elapsed_quanta = np.zeros_like(starts)
        load = self._load_at(starts)
        self.state = State(
            load=load,
            allocated=np.full(load.shape, EVEN_WORK_QUANTA),
            remaining=np.zeros(load.shape),
            quantum_of_day=starts,
            quanta_in_step=np.zeros_like(starts),
            at_step_start=np.ones(len(starts), dtype=np.bool_),
        )

    @property
    def finished(self) -> Flags:
        return self.steps_done >= self._steps

    @property
    def deciding(self) -> Flags:
        """The jobs whose next action counts: the others are polling or finished."""
        deciding: Flags = (self._polling_quanta_left == 0) & ~self.finished
        return deciding

    def advance(self, actions: Counts) -> Floats:
        """Act, let one quantum pass, and return the rewards."""
        state, deciding, running = self.state, self.deciding, ~self.finished
        allocating = deciding & (actions != NOTHING)
        allocated, remaining = state.allocated.copy(), state.remaining.copy()
        allocated[:, allocating & (actions == EVEN)] = EVEN_WORK_QUANTA
        remaining[:, allocating] = allocated[:, allocating]  # Any progress is lost.
        self._polling_quanta_left[allocating & (actions == BOLTZMANN)] = POLLING_QUANTA
        polling = self._polling_quanta_left > 0
        unallocated = state.at_step_start & ~allocating

        working = ~polling & ~unallocated
        remaining = np.maximum(remaining - share(state.load) * working, 0.0)
        step_ended = working & ~remaining.any(axis=0)
        self.steps_done += step_ended
        self.elapsed_quanta += running

        quantum_of_day = (state.quantum_of_day + 1) % QUANTA_PER_DAY
        load = self._load_at(quantum_of_day)
        polled = self._polling_quanta_left == 1
        self._polling_quanta_left -= polling
        if polled.any():
            allocated[:, polled] = remaining[:, polled] = boltzmann_allocation(load[:, polled])

        quanta_in_step = np.where(step_ended, 0, state.quanta_in_step + 1)
        self.state = State(
            load, allocated, remaining, quantum_of_day, quanta_in_step, unallocated | step_ended
        )
        costs = np.where(allocating, ALLOCATION_COST, WAITING_COST) * deciding
        rewards: Floats = COMPLETION_REWARD * (running & self.finished) - costs
        return rewards

    def follow(self, policy: Policy, limit_quanta: int = QUANTA_PER_DAY) -> None:
        """Run until every job has finished, or for `limit_quanta`."""
        for _ in range(limit_quanta):
            if self.finished.all():
                return
            self.advance(policy(self.state))

    def _load_at(self, quantum_of_day: Counts) -> Counts:
        return self._queues.take(self._day_offsets + quantum_of_day, axis=1)


def random_starts(queues: Counts, count: int, rng: np.random.Generator) -> tuple[Counts, Counts]:
    """Days and starting quanta for training jobs, using every day equally."""
    return np.arange(count) % len(queues), rng.integers(QUANTA_PER_DAY, size=count)
