"""How much page cache a pool needs, and how much stall each part of it saves.

No kernel says what more cache would do. So the saving is measured whenever a pool's cache
changes size, by fuzzy rules over that size, and assumed to be good where it has not been.
"""

import numpy as np

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.fuzzy import triangles

SIZES = 2.0 ** np.arange(-6.0, 1.0)
"""The share of the host at the centre of each rule."""
RULES = tuple(f"cache near {size:.0%} of the host" for size in SIZES)

_HURT_TASKS = 0.004
_FEW_REFAULTS_PER_S = 1e-5
_FILL_AHEAD_S = 3.0
_TRIAL_RATIO = 0.06
_PRIOR_TRIALS = 0.3
_PRIOR_TASKS = 0.5
_MOST_TRIALS = 4.0
_EVIDENCE_HALF_LIFE_S = 600.0
_DOUBT_RATIO = 0.25
_LEAST_PATIENCE_S, _MOST_PATIENCE_S = 30.0, 600.0


class Cache:
    """Sizes are shares of the host, and savings are stalled tasks per whole host."""

    def __init__(self, pools: int, block: float) -> None:
        self._block = block
        self.measured_savings = np.zeros((pools, len(SIZES)))
        self.trials = np.zeros((pools, len(SIZES)))
        zeros = np.zeros(pools)
        self.need = self.size = self.stall = self._proven = self._calm_s = zeros
        self._size_before = self._stall_before = np.full(pools, np.nan)
        self._patience_s = zeros + _LEAST_PATIENCE_S
        self.hurt = zeros > 0

    def observe(
        self,
        size: Floats,
        active: Floats,
        refaults_per_s: Floats,
        waiting: Floats,
        measured: Flags,
        elapsed_s: float,
        learning: bool,
    ) -> None:
        # The kernel shows the share of time with any stall; this undoes that for independent tasks.
        tasks = -np.log1p(-np.minimum(waiting, 0.98))
        # Reclaim stalls a streamer too, but it never asks for the same page again.
        self.stall = tasks * refaults_per_s / (refaults_per_s + _FEW_REFAULTS_PER_S)
        self.hurt, self.size = self.stall > _HURT_TASKS, size
        if learning:
            self._learn(np.where(measured, size, np.nan), elapsed_s)

        # Cache stays "active" long after its last use. Only taking some shows whether it is.
        self._calm_s = np.where(self.hurt, 0.0, self._calm_s + elapsed_s)
        self._proven = np.where(self.hurt, size, np.minimum(self._proven, size))
        doubt = _DOUBT_RATIO * np.minimum(self._calm_s / self._patience_s, 1.0)
        ahead = np.maximum(refaults_per_s * _FILL_AHEAD_S, self._block)
        self.need = np.where(
            self.hurt, size + ahead, np.maximum(active, self._proven) * (1 - doubt)
        )

    def savings(self) -> Floats:
        """By rule, and never more for a larger cache."""
        prior = np.maximum(self.stall, _PRIOR_TASKS)[:, None] / (SIZES + SIZES[0])
        trust = self.trials / (self.trials + _PRIOR_TRIALS)
        return np.minimum.accumulate(prior + trust * (self.measured_savings - prior), axis=1)

    def saving(self, size: Floats) -> Floats:
        """For each pool's row of sizes, what cache saves there if it is needed."""
        return np.array([np.interp(x, SIZES, y) for x, y in zip(size, self.savings(), strict=True)])

    def _learn(self, size: Floats, elapsed_s: float) -> None:
        self.trials *= 0.5 ** (elapsed_s / _EVIDENCE_HALF_LIFE_S)
        change = size - self._size_before
        changed = np.abs(change) > np.maximum(size * _TRIAL_RATIO, self._block / 2)
        # Only a size at which the pool stalls says anything about what cache saves.
        telling = changed & (np.where(change > 0, self._stall_before, self.stall) > _HURT_TASKS)
        if telling.any():
            saved = np.fmax((self._stall_before - self.stall) / np.where(telling, change, 1.0), 0)
            credit = fired(np.where(telling, size - change / 2, 0.0)) * telling[:, None]
            self.trials = np.minimum(self.trials + credit, _MOST_TRIALS)
            step = credit / np.maximum(self.trials, 1e-9)
            self.measured_savings += step * (saved[:, None] - self.measured_savings)
        anew = changed | ~(np.abs(change) > self._block / 8)
        self._size_before = np.where(changed | np.isnan(change), size, self._size_before)
        self._stall_before = np.where(anew, self.stall, self._stall_before)


def fired(size: Floats) -> Floats:
    return triangles(np.log2(np.maximum(size / SIZES[0], 1.0)), len(SIZES))
