"""The `selfish` scenario: fixed and learned ways to spread one job over loaded processors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.balance import policy_search, q_learning
from dra_daemon.balance.mdp import BOLTZMANN, EVEN, Jobs, Policy, always
from dra_daemon.balance.model import QUANTA_PER_DAY, run_queues

PROCESSORS = 8
TRAINING_SEEDS = range(12)
EVALUATION_SEEDS = range(12, 22)
JOBS_PER_DAY = 6

_DAY_ANGLE = np.linspace(0, 2 * np.pi, QUANTA_PER_DAY, endpoint=False)
_BUSIEST_AT_NOON = 1 - 0.5 * np.cos(_DAY_ANGLE)


@dataclass(frozen=True)
class SelfishResult:
    """Mean completion times in quanta.

    A job still running after a day counts as a day, and as one of `unfinished_jobs`.
    """

    policy: str
    cost: float
    cost_by_load: dict[str, float]
    unfinished_jobs: int = 0


def _calm(rng: np.random.Generator) -> Floats:
    """Every processor is nearly always free."""
    return np.outer(np.full(PROCESSORS, 0.02), _BUSIEST_AT_NOON)


def _skewed(rng: np.random.Generator) -> Floats:
    """Two processors are busy all day."""
    return np.outer(np.where(rng.permutation(PROCESSORS) < 2, 2.0, 0.1), _BUSIEST_AT_NOON)


def _shifting(rng: np.random.Generator) -> Floats:
    """Each processor has its own few busy hours."""
    peak_angle = rng.uniform(0, 2 * np.pi, (PROCESSORS, 1))
    busyness: Floats = np.exp(8 * (np.cos(_DAY_ANGLE - peak_angle) - 1))
    return 0.1 + 2.5 * busyness


LOADS: dict[str, Callable[[np.random.Generator], Floats]] = {
    "calm": _calm,
    "skewed": _skewed,
    "shifting": _shifting,
}


def draw_days(seed: int, day_seeds: range) -> Counts:
    """Run queues by day, processor and quantum: for each load in turn, a day per seed."""
    days = []
    for load_index, mean_jobs in enumerate(LOADS.values()):
        for day_seed in day_seeds:
            rng = np.random.default_rng([seed, 1 + load_index, day_seed])
            days.append(run_queues(mean_jobs(rng), rng))
    return np.stack(days)


def evaluate(name: str, policy: Policy, queues: Counts) -> SelfishResult:
    """Time jobs that start at even intervals through each day of `draw_days`."""
    days, slots = np.divmod(np.arange(len(queues) * JOBS_PER_DAY), JOBS_PER_DAY)
    jobs = Jobs(queues, days, slots * (QUANTA_PER_DAY // JOBS_PER_DAY))
    jobs.follow(policy)
    means = jobs.elapsed_quanta.reshape(len(LOADS), -1).mean(axis=1)
    by_load = dict(zip(LOADS, means.tolist(), strict=True))
    return SelfishResult(name, float(means.mean()), by_load, int((~jobs.finished).sum()))


def compare(seed: int) -> list[SelfishResult]:
    """Train each learner once on all loads together, then time every policy on unseen days."""
    training = draw_days(seed, TRAINING_SEEDS)
    policies: dict[str, Policy] = {
        "even": always(EVEN),
        "boltzmann": always(BOLTZMANN),
        "q-learning": q_learning.train(training, np.random.default_rng(seed)),
        "policy-search": policy_search.train(training, np.random.default_rng(seed)),
    }
    unseen = draw_days(seed, EVALUATION_SEEDS)
    return [evaluate(name, policy, unseen) for name, policy in policies.items()]
