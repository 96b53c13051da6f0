"""A learner that sees what a linear one cannot: a step ends when its slowest processor does.

From the same state it forecasts when the step would end under each action, and takes the
earliest. The cross-entropy method learns how much a competing job slows a processor, and
how far to trust each forecast, given that load moves on and that a poll also serves later
steps.
"""

from dataclasses import dataclass

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.balance.mdp import (
    EVEN_WORK_QUANTA,
    NOTHING,
    POLLING_QUANTA,
    Jobs,
    State,
    boltzmann_allocation,
    random_starts,
)
from dra_daemon.balance.model import share

GENERATIONS = 6
CANDIDATES = 24
SURVIVORS = 6
JOBS_PER_CANDIDATE = 72
TRIAL_QUANTA = 400
INITIAL_DEVIATION = 0.25
PARAMETER_COUNT = 4


@dataclass(frozen=True)
class Forecaster:
    """All parameters at 1 take the forecasts at face value, with Boltzmann's own beta."""

    parameters: Floats  # One column, or one for each job.

    def __call__(self, state: State) -> Counts:
        beta, even_factor, poll_factor, restart_factor = self.parameters
        slowdown = 1 / share(state.load, beta)
        even = EVEN_WORK_QUANTA * slowdown.max(axis=0)
        polled = POLLING_QUANTA + (boltzmann_allocation(state.load) * slowdown).max(axis=0)
        repeated = (state.allocated * slowdown).max(axis=0)
        afresh = np.stack([even_factor * even, poll_factor * polled, repeated])
        carrying_on = (state.remaining * slowdown).max(axis=0)
        allocate = state.at_step_start | (restart_factor * afresh.min(axis=0) < carrying_on)
        return np.where(allocate, afresh.argmin(axis=0), NOTHING)


def train(queues: Counts, rng: np.random.Generator) -> Forecaster:
    log_mean = np.zeros((PARAMETER_COUNT, 1))
    log_deviation = np.full_like(log_mean, INITIAL_DEVIATION)
    for _ in range(GENERATIONS):
        candidates = rng.normal(log_mean, log_deviation, (PARAMETER_COUNT, CANDIDATES))
        ranking = _quanta_per_step(np.exp(candidates), queues, rng).argsort(kind="stable")
        survivors = candidates[:, ranking[:SURVIVORS]]
        log_mean = survivors.mean(axis=1, keepdims=True)
        # So few survivors understate the spread, which would end the search early.
        log_deviation = (log_deviation + survivors.std(axis=1, keepdims=True)) / 2
    return Forecaster(np.exp(log_mean))


def _quanta_per_step(candidates: Floats, queues: Counts, rng: np.random.Generator) -> Floats:
    """Try every candidate on the same jobs, so that luck does not rank them."""
    days, starts = random_starts(queues, JOBS_PER_CANDIDATE, rng)
    jobs = Jobs(queues, np.tile(days, CANDIDATES), np.tile(starts, CANDIDATES))
    jobs.follow(Forecaster(candidates.repeat(JOBS_PER_CANDIDATE, axis=1)), TRIAL_QUANTA)
    # The step under way when the trial ends counts as half done.
    pace = jobs.elapsed_quanta / (jobs.steps_done + 0.5)
    means: Floats = pace.reshape(CANDIDATES, JOBS_PER_CANDIDATE).mean(axis=1)
    return means
