"""CPU rules in the style of other resource managers, each at its own period."""

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.interface import Decision, Observation, Policy, Proposal, Setup
from dra_sim.rules.targets import EPSILON, claim, rounded_up, water_fill

FAST_PERIOD_S = 0.1


class Poold(Policy):
    """Solaris poold with `wt-load`: one CPU at a time, toward shares in proportion to use."""

    def __init__(self, setup: Setup, period_s: float) -> None:
        super().__init__(setup)
        self._period_s = period_s

    def decide(self, seen: Observation) -> Decision:
        cpu, stay = seen.cpu, Decision(self._period_s)
        busy = cpu.busy * (cpu.maximum > 0)
        if not busy.any():
            return stay
        above = cpu.held - np.rint(cpu.held.sum() * busy / busy.sum())
        surplus = np.where(cpu.held > cpu.minimum, above, 0)
        shortfall = np.where(cpu.held < cpu.maximum, -above, 0)
        if surplus.max() <= 0 or shortfall.max() <= 0:
            return stay
        counts = cpu.held.copy()
        counts[surplus.argmax()] -= 1
        counts[shortfall.argmax()] += 1
        return Decision(self._period_s, Proposal(counts))


class Layered(Policy):
    """scx_layered: keep each pool's utilisation within a range.

    CPUs that a pool has shed stay with it until another claims them, so the size that the rule
    reasons about is kept here, apart from what the pool holds.
    """

    HALF_LIFE_S = 0.1

    def __init__(self, setup: Setup, low_ratio: float, high_ratio: float) -> None:
        super().__init__(setup)
        self._low_ratio, self._high_ratio = low_ratio, high_ratio
        self._use: Floats | None = None
        self._sizes: Counts | None = None

    def decide(self, seen: Observation) -> Decision:
        cpu = seen.cpu
        use = cpu.busy if self._use is None else self._use
        self._use = use = cpu.busy + (use - cpu.busy) * 0.5 ** (seen.elapsed_s / self.HALF_LIFE_S)
        least = rounded_up(use / self._high_ratio)
        most = np.maximum((use / self._low_ratio + EPSILON).astype(np.int64), least)
        sizes = cpu.held if self._sizes is None else np.minimum(self._sizes, cpu.held)
        shed = (np.maximum(sizes - most, 0) + 1) // 2
        self._sizes = np.maximum(sizes - shed, least)
        return Decision(FAST_PERIOD_S, claim(self._sizes, seen.weights, cpu))


class Mitosis(Policy):
    """scx_mitosis: when utilisations drift apart, divide the CPUs in proportion to them."""

    PERIOD_S = 1.0
    SMOOTHING_RATIO = 0.3
    SPREAD_RATIO = 0.2
    COOLDOWN_S = 5.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._smoothed: Floats | None = None
        self._changed_s = -np.inf

    def decide(self, seen: Observation) -> Decision:
        cpu, stay = seen.cpu, Decision(self.PERIOD_S)
        sharing = cpu.maximum > 0
        utilisation = cpu.busy / np.maximum(cpu.held, 1) * sharing
        before = utilisation if self._smoothed is None else self._smoothed
        self._smoothed = smoothed = before + self.SMOOTHING_RATIO * (utilisation - before)
        cooling = seen.time_s - self._changed_s < self.COOLDOWN_S - EPSILON
        if cooling or not sharing.any() or np.ptp(smoothed[sharing]) < self.SPREAD_RATIO:
            return stay
        first = sharing.astype(np.int64)
        rest = int((cpu.held - first).sum())
        counts = first + water_fill(cpu.maximum - first, smoothed, cpu.minimum - first, rest)
        if (counts == cpu.held).all():
            return stay
        self._changed_s = seen.time_s
        return Decision(self.PERIOD_S, Proposal(counts))


class Buffer(Policy):
    """PerfIso: keep a fixed number of idle CPUs beside each pool's busy ones."""

    def __init__(self, setup: Setup, spare_cpus: int) -> None:
        super().__init__(setup)
        self._spare_cpus = spare_cpus

    def decide(self, seen: Observation) -> Decision:
        targets = rounded_up(seen.cpu.busy) + self._spare_cpus
        return Decision(FAST_PERIOD_S, claim(targets, seen.weights, seen.cpu))
