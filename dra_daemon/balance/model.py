"""The simulated machine: run queues of other people's jobs, and the share that they leave."""

import numpy as np

from dra_daemon.arrays import Counts, Floats

QUANTA_PER_MINUTE = 6
QUANTA_PER_HOUR = 60 * QUANTA_PER_MINUTE
QUANTA_PER_DAY = 24 * QUANTA_PER_HOUR
MEAN_SERVICE_QUANTA = 20 * QUANTA_PER_MINUTE
# One competing job takes about half of a processor, as under a fair scheduler.
BETA = 0.7


def run_queues(mean_jobs: Floats, rng: np.random.Generator) -> Counts:
    """Draw queue lengths around `mean_jobs`; both are indexed by processor and quantum.

    Arrivals are Poisson and each job stays for an exponential time. Jobs that outlast the
    period wrap round to its start, so there is no warm-up and a run can begin at any hour.
    """
    arrivals = rng.poisson(mean_jobs / MEAN_SERVICE_QUANTA)
    queues = np.zeros(mean_jobs.shape, dtype=np.int64)
    for processor, arrival in np.argwhere(arrivals):
        for service in rng.exponential(MEAN_SERVICE_QUANTA, arrivals[processor, arrival]):
            present = np.arange(arrival, arrival + round(service)) % mean_jobs.shape[1]
            queues[processor, present] += 1
    return queues


def share(load: Counts, beta: float | Floats = BETA) -> Floats:
    """The fraction of a quantum that our job gets beside `load` others."""
    return np.exp(-beta * load)


def boltzmann_fractions(load: Counts) -> Floats:
    weights = share(load, beta=1.0)
    fractions: Floats = weights / weights.sum(axis=0)
    return fractions
