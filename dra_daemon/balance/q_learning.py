"""The source's solver: guided off-line Q-learning, linear in the state vector."""

from dataclasses import dataclass

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.balance.mdp import ACTIONS, BOLTZMANN, NOTHING, Jobs, State, always, random_starts

# Larger rates, or discounts nearer 1, often learn to restart a step for ever.
LEARNING_RATE = 0.003
DISCOUNT_PER_QUANTUM = 0.97
GUIDED_RATIO = 0.7
RANDOM_RATIO = 0.02
ROUNDS = 4
JOBS_PER_ROUND = 96
QUANTA_PER_ROUND = 1500


@dataclass(frozen=True)
class LinearQ:
    coefficients: Floats  # By action and feature.

    def values(self, state: State, features: Floats) -> Floats:
        values = self.coefficients @ features
        # Before a step has been handed out there is nothing to wait for.
        values[NOTHING, state.at_step_start] = -np.inf
        return values

    def __call__(self, state: State) -> Counts:
        actions: Counts = self.values(state, state.features()).argmax(axis=0)
        return actions


def squashed_update(features: Floats, differences: Floats) -> Floats:
    """The change alpha * x * sigmoid(dv) for each feature and job.

    tanh(dv / 2) is the logistic curve centred on zero. The plain one is always positive,
    as the features are, so coefficients could only grow.
    """
    return LEARNING_RATE * features * np.tanh(differences / 2)


def train(queues: Counts, rng: np.random.Generator) -> LinearQ:
    rounds = [Jobs(queues, *random_starts(queues, JOBS_PER_ROUND, rng)) for _ in range(ROUNDS)]
    learner = LinearQ(np.zeros((len(ACTIONS), len(rounds[0].state.features()))))
    for jobs in rounds:
        _learn_from(jobs, learner, rng)
    return learner


def _guided_actions(state: State, greedy: Counts, rng: np.random.Generator) -> Counts:
    """Lean toward the naively correct action: poll as a step begins, then let it run."""
    draw = rng.random(len(greedy))
    actions = np.where(draw < GUIDED_RATIO, always(BOLTZMANN)(state), greedy)
    # A step has one start among dozens of quanta, so starts are explored more often.
    exploring = draw > np.where(state.at_step_start, GUIDED_RATIO, 1 - RANDOM_RATIO)
    return np.where(exploring, rng.integers(NOTHING, size=len(greedy)), actions)


def _learn_from(jobs: Jobs, learner: LinearQ, rng: np.random.Generator) -> None:
    """Update after each decision. A poll makes one last several quanta, all discounted."""
    features = decided_features = jobs.state.features()
    values = learner.values(jobs.state, features)
    each_job = np.arange(JOBS_PER_ROUND)
    actions = np.zeros_like(each_job)
    rewards, discounts = np.zeros(JOBS_PER_ROUND), np.ones(JOBS_PER_ROUND)
    for _ in range(QUANTA_PER_ROUND):
        deciding, running = jobs.deciding, ~jobs.finished
        chosen = _guided_actions(jobs.state, values.argmax(axis=0), rng)
        actions = np.where(deciding, chosen, actions)
        decided_features = np.where(deciding, features, decided_features)
        rewards = np.where(deciding, 0.0, rewards) + jobs.advance(actions)
        discounts = np.where(deciding, 1.0, discounts) * DISCOUNT_PER_QUANTUM

        features = jobs.state.features()
        values = learner.values(jobs.state, features)
        targets = rewards + discounts * values.max(axis=0) * ~jobs.finished
        estimates = (learner.coefficients @ decided_features)[actions, each_job]
        updates = squashed_update(decided_features, targets - estimates)
        resolved = running & (jobs.deciding | jobs.finished)
        taken = np.equal.outer(ACTIONS, actions) & resolved
        # The jobs run side by side, so each action moves by the mean of their updates.
        learner.coefficients[:] += taken @ updates.T / taken.sum(axis=1, keepdims=True).clip(1)
