"""The Kubernetes vertical autoscaler's rule: a margin over a high percentile of past use."""

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.interface import Decision, Observation, Policy, Setup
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
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cpu = History(len(setup.pools))

    def decide(self, seen: Observation) -> Decision:
        return Decision(PERIOD_S, claim(self._cpu.targets(seen.cpu.busy), seen.weights, seen.cpu))
