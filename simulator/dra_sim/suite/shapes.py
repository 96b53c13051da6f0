"""Envelopes of demand, and the random arrivals drawn from them. Values are CPUs, one per step."""

from collections.abc import Sequence

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.config.simulation import STEP_S


class Shapes:
    def __init__(self, rng: np.random.Generator, duration_s: float) -> None:
        self.rng = rng
        self.times_s = np.arange(round(duration_s / STEP_S)) * STEP_S

    def steady(self, cpus: float) -> Floats:
        return np.full(len(self.times_s), float(cpus))

    def wander(self, cpus: float, spread: float, memory_s: float) -> Floats:
        """Log-normal about `cpus`: `spread` is the logarithm's deviation, `memory_s` its decay."""
        kernel = np.exp(-self.times_s / memory_s)
        noise = np.fft.rfft(self.rng.normal(size=len(kernel))) * np.fft.rfft(kernel)
        logarithm = np.fft.irfft(noise, len(kernel))
        levels: Floats = np.exp(spread * logarithm / logarithm.std())
        return cpus * levels / float(levels.mean())

    def on_off(self, cpus: float, on_s: float, off_s: float, tail: float | None = None) -> Floats:
        """Spells have exponential lengths with these means or, given its `tail` index, Pareto."""
        spells = 2 * int(4 * self.times_s[-1] / (on_s + off_s) + 20)
        lengths = self.rng.pareto(tail, spells) * (tail - 1) if tail else self._waits(spells)
        ends_s = (lengths * np.tile([off_s, on_s], spells // 2)).cumsum()
        return np.where(ends_s.searchsorted(self.times_s) % 2, float(cpus), 0.0)

    def cron(self, cpus: float, period_s: float, on_s: float, offset_s: float = 0.0) -> Floats:
        """Starts on the dot; each run's length varies by a tenth or so."""
        runs, since_s = np.divmod(self.times_s + period_s - offset_s % period_s, period_s)
        lengths_s = on_s * self.rng.lognormal(0.0, 0.1, int(runs[-1]) + 1)
        return np.where(since_s < lengths_s[runs.astype(int)], float(cpus), 0.0)

    def wave(self, low: float, high: float, period_s: float, phase_ratio: float = 0.0) -> Floats:
        angles = 2 * np.pi * (self.times_s / period_s + phase_ratio)
        swing: Floats = (1 - np.cos(angles)) / 2
        return low + (high - low) * swing

    def spikes(self, cpus: float, every_s: float, decay_s: float) -> Floats:
        """Flash crowds: at random times, jumps of about `cpus` that die away."""
        total = np.zeros(len(self.times_s))
        for _ in range(self.rng.poisson(self.times_s[-1] / every_s)):
            start = int(self.rng.integers(len(total)))
            fading = np.exp(-self.times_s[: len(total) - start] / decay_s)
            total[start:] += cpus * self.rng.lognormal(-0.08, 0.4) * fading
        return total

    def levels(self, choices: Sequence[float], hold_s: float) -> Floats:
        """Jumps among levels, as a deployment or a rebalanced shard makes load do."""
        ends_s = (hold_s * self._waits(int(4 * self.times_s[-1] / hold_s + 20))).cumsum()
        drawn = self.rng.choice(np.array(choices, float), len(ends_s) + 1)
        return drawn[ends_s.searchsorted(self.times_s)]

    def switch(self, at_s: float, before: Floats, after: Floats) -> Floats:
        return np.where(self.times_s < at_s, before, after)

    def arrivals(self, envelope: Floats, job_s: float, clump: float) -> Floats:
        """Whole jobs, in Poisson clumps of geometric size with mean `clump`."""
        clumps = self.rng.poisson(envelope * STEP_S / job_s / clump)
        extra = self.rng.negative_binomial(np.maximum(clumps, 1), 1 / clump) * (clumps > 0)
        return (clumps + extra) * (job_s / STEP_S)

    def _waits(self, count: int) -> Floats:
        return self.rng.exponential(size=count)
