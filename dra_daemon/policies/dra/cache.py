"""How much page cache a pool needs, and how much stall each part of it saves.

The saving is how often the last part of the cache is reread, times the stall of one refault.
No kernel shows the first. It is the slope of refaults against cache size, so fuzzy rules over
that size learn it whenever the size changes.
"""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.dra.trials import Trials
from dra_daemon.policies.fuzzy import triangles

SIZES = 4.0 ** np.arange(-3.0, 1.0)
"""The share of the host at the centre of each rule."""
RULES = tuple(f"cache is about {size:.0%} of the host" for size in SIZES)
MOST_TRIALS = 16.0

_HURT_TASKS = 0.002
_FEW_REFAULTS_PER_S = 1e-5
_FILL_AHEAD_S = 5.0
_PRIOR_REREADS_PER_S = 0.01
_PRIOR_REFAULT_S = 200.0
_PRIOR_TRIALS = 1.0
_POOLED_TRIALS = 2.0
_LEAST_PRIOR_RATIO = 0.1
_EVIDENCE_HALF_LIFE_S = 600.0
_TIMING_HALF_LIFE_S = 10.0
_SHORT_BLOCKS = 0.25
_DOUBT_RATIO = 0.18
_DOUBT_AFTER_S = 30.0
_HOTTER_EXPONENT = 0.25
_SWAY_PERIOD_S = 24.0
_MOST_SWAY = 4.0


class Reading(Struct, frozen=True):
    """Sizes are shares of the host, so that what is learned holds for any block size."""

    size: Floats
    active: Floats
    refaults_per_s: Floats
    waiting: Floats
    at_limit: Flags
    measured: Flags
    elapsed_s: float


class Cache:
    def __init__(self, pools: int, block: float, learning: bool) -> None:
        self._block, self._learning = block, learning
        self.slopes_per_s = np.zeros((pools, len(SIZES)))
        self.trials = np.zeros((pools, len(SIZES)))
        self.fired = self.outputs_per_s = np.zeros((pools, len(SIZES)))
        self._time_s = 0.0
        zeros = np.zeros(pools)
        self.need = self.size = self._proven = self._calm_s = zeros
        self._stall = self._refaults = self.defended = zeros
        self.rereads_per_s = zeros + _PRIOR_REREADS_PER_S
        self.refault_s = zeros + _PRIOR_REFAULT_S
        """The stall of reading a whole host's worth back."""
        self._running = Trials(pools, block)
        self.hurt = self.streams = self.thrashes = zeros > 0

    def observe(self, now: Reading) -> None:
        block, size = self._block, now.size
        self._time_s += now.elapsed_s
        # The kernel shows the share of time with any stall; this undoes that for independent tasks.
        tasks = -np.log1p(-np.minimum(now.waiting, 0.98)) * now.measured
        # With no idle cache to drop, a stall is memory in use going to swap, soon to come back.
        swapped_per_s = tasks / self.refault_s * (size - now.active <= np.minimum(size, block) / 2)
        refaults_per_s = np.where(now.refaults_per_s > 0, now.refaults_per_s, swapped_per_s)
        # Reclaim stalls a streamer too, but it never asks for the same page again.
        stall = tasks * refaults_per_s / (refaults_per_s + _FEW_REFAULTS_PER_S)
        self.hurt, self.size = stall > _HURT_TASKS, size
        self.streams = (tasks > _HURT_TASKS) & ~self.hurt
        self.fired = triangles(np.log2(np.maximum(size / SIZES[0], 1.0)) / 2, len(SIZES))
        # On this slope, twice the cache would end the refaults.
        doubling_per_s = refaults_per_s / (size + block)
        if self._learning:
            self._learn(now, np.where(self.hurt, refaults_per_s, np.nan), stall, doubling_per_s)
        if self.hurt.any():
            self._time_refaults(stall, refaults_per_s, now.elapsed_s)
        self.outputs_per_s = self._outputs(np.maximum(doubling_per_s, _PRIOR_REREADS_PER_S))
        self.rereads_per_s = (self.fired * self.outputs_per_s).sum(axis=1)
        self.thrashes = self.hurt & (self.rereads_per_s < doubling_per_s / 2)

        shortfall = refaults_per_s / self.rereads_per_s * self.hurt
        short = shortfall > block * _SHORT_BLOCKS
        # Cache stays "active" long after its last use. Only taking some shows whether it is.
        self._calm_s = np.where(short, 0.0, self._calm_s + now.elapsed_s)
        doubt = _DOUBT_RATIO * np.minimum(self._calm_s / _DOUBT_AFTER_S, 1.0)
        # And cache that a pool was short of is in use, whichever list the kernel keeps it on.
        self._proven = np.where(short, size, np.minimum(self._proven, size))
        ahead = np.minimum(np.maximum(refaults_per_s * _FILL_AHEAD_S, block), shortfall)
        self.need = np.maximum(now.active, self._proven) * (1 - doubt) + ahead
        # Linux 6.12 calls even hot cache inactive, so no cache is given up all at once.
        self.defended = np.maximum(self.need, size * (1 - _DOUBT_RATIO) * ~self.streams - block)

    def saving(self, size: Floats) -> Floats:
        """For each pool's row of sizes, the stalled tasks that cache there saves if needed."""
        smaller = (self.size[:, None] + self._block) / (np.maximum(size, 0) + self._block)
        # Two pools whose guesses balance would never trade, and so never learn. Guesses that rest
        # on few trials therefore sway, each pool's in its own phase.
        phase = 2 * np.pi * (self._time_s / _SWAY_PERIOD_S + 0.38 * np.arange(len(size)))
        unsure = self._learning * self.hurt / (1 + (self.fired * self.trials).sum(axis=1))
        last = self.rereads_per_s * self.refault_s * _MOST_SWAY ** (unsure * np.sin(phase))
        saving: Floats = last[:, None] * smaller**_HOTTER_EXPONENT
        return saving

    def _time_refaults(self, stall: Floats, refaults_per_s: Floats, elapsed_s: float) -> None:
        """A pool that has not refaulted yet probably reads from the same disks as the others."""
        step = self.hurt * (1 - 0.5 ** (elapsed_s / _TIMING_HALF_LIFE_S))
        self._stall = self._stall + step * (stall - self._stall)
        self._refaults = self._refaults + step * (refaults_per_s - self._refaults)
        usual_s = self._stall.sum() / self._refaults.sum()
        few = _FEW_REFAULTS_PER_S
        self.refault_s = (self._stall + usual_s * few) / (self._refaults + few)

    def _outputs(self, prior_per_s: Floats) -> Floats:
        """A rule with few trials leans on the pool's other rules, and those on the prior."""
        sums = self.slopes_per_s * self.trials
        pooled = (sums.sum(axis=1) + prior_per_s * _PRIOR_TRIALS) / (
            self.trials.sum(axis=1) + _PRIOR_TRIALS
        )
        outputs: Floats = (sums + pooled[:, None] * _POOLED_TRIALS) / (self.trials + _POOLED_TRIALS)
        # A scan of a file gains nothing until all of it fits, so idle memory is always worth a try.
        return np.maximum(outputs, prior_per_s[:, None] * _LEAST_PRIOR_RATIO)

    def _learn(
        self, now: Reading, refaults_per_s: Floats, stall: Floats, doubling_per_s: Floats
    ) -> None:
        self.trials *= 0.5 ** (now.elapsed_s / _EVIDENCE_HALF_LIFE_S)
        ended, slope = self._running.run(
            self._time_s, now.size, refaults_per_s, stall, now.at_limit
        )
        # Demand can change during a trial, so no single one counts for much.
        slope = np.minimum(slope, 3 * np.maximum(self.rereads_per_s, doubling_per_s))
        credit = self.fired * ended[:, None]
        self.trials[:] = np.minimum(self.trials + credit, MOST_TRIALS)
        step = credit / np.maximum(self.trials, 1e-9)
        self.slopes_per_s += step * (slope[:, None] - self.slopes_per_s)
