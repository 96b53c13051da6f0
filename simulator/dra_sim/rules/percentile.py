"""The Kubernetes vertical autoscaler's rule: a margin over a high percentile of past use."""

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.interface import Decision, Observation, Policy, Proposal, Setup
from dra_sim.rules.targets import claim, rounded_up

PERIOD_S = 60.0
HALF_LIFE_S = 86400.0
PERCENTILE_RATIO = 0.9
MARGIN_RATIO = 1.15
KEPT_SAMPLES = round(8 * HALF_LIFE_S / PERIOD_S)


class History:
    """One resource's use, sampled once a period."""

    def __init__(self, pools: int) -> None:
        self._samples = np.empty((0, pools))

    def targets(self, use: Floats) -> Counts:
        """Add a sample, and return the units that each pool should have."""
        self._samples = np.vstack((use, self._samples[: KEPT_SAMPLES - 1]))
        ages = self._samples.argsort(axis=0, kind="stable")
        mass = (0.5 ** (ages * PERIOD_S / HALF_LIFE_S)).cumsum(axis=0)
        ranks, pools = (mass >= PERCENTILE_RATIO * mass[-1]).argmax(axis=0), np.arange(len(use))
        return rounded_up(MARGIN_RATIO * self._samples[ages[ranks, pools], pools])


class Percentile(Policy):
    """With memory it looks every second for the peaks, and still acts once a period."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cpu, self._memory = History(len(setup.pools)), History(len(setup.pools))
        self._peak = self._cpu_s = np.zeros(len(setup.pools))
        self._elapsed_s, self._due_s = 0.0, -np.inf

    def decide(self, seen: Observation) -> Decision:
        if not (memory := seen.memory):
            return Decision(PERIOD_S, self._claim_cpus(seen, seen.cpu.busy))
        self._peak = np.maximum(self._peak, memory.busy)
        self._cpu_s = self._cpu_s + seen.cpu.busy * seen.elapsed_s
        self._elapsed_s += seen.elapsed_s
        if seen.time_s < self._due_s:
            return Decision(1.0)
        cpus = self._claim_cpus(seen, self._cpu_s / self._elapsed_s)
        proposal = claim(self._memory.targets(self._peak), seen.weights, memory)
        self._peak = self._cpu_s = np.zeros_like(self._peak)
        self._elapsed_s, self._due_s = 0.0, seen.time_s + PERIOD_S - 1e-3
        return Decision(1.0, cpus, proposal)

    def _claim_cpus(self, seen: Observation, busy: Floats) -> Proposal | None:
        return claim(self._cpu.targets(busy), seen.weights, seen.cpu)
