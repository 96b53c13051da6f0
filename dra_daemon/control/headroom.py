"""How far above its use each pool's memory limit must stay, whatever the policy thinks.

A pool whose unreclaimable memory reaches `memory.high` all but stops, and then looks idle.
"""

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import MemorySample, Sample
from dra_daemon.units import MIB

WATCH_GAP_S = 0.1

_LEAST_HEADROOM_BYTES = 64 * MIB
_HEADROOM_RATIO = 1 / 16
_LOOKAHEAD_S = 0.5
"""Covers a look and a write on a loaded host."""
_GROWTH_HALF_LIFE_S = 1.0
_STALL_RATIO = 0.5
_STALL_MARGINS = 4
_STALL_RAISE_LASTS_S = 10.0


class Headroom:
    """Without `rescues` it only holds limits up, and never asks for one to rise."""

    def __init__(self, pools: int, interval_s: float, slots: bool, rescues: bool) -> None:
        self._interval_s, self._slots = interval_s, slots
        self.rescues = rescues and not slots
        zeros = np.zeros(pools)
        self._unreclaimable: Floats | None = None
        self._growth_per_s = self._stall_bytes = self._stall_until_s = zeros
        self.floor_bytes = zeros
        """No limit is lowered past this."""
        self.wanted_bytes = zeros
        """Limits rise to this."""
        self.in_danger = self.stalling = zeros > 0
        self.any_in_danger = False
        self.watchful = False
        """Some pool could reach its limit before the next regular look."""

    def update(self, sample: Sample, memory: MemorySample, limit_bytes: Floats) -> None:
        unreclaimable = memory.unreclaimable_bytes
        if self._slots:
            self.floor_bytes = self.wanted_bytes = unreclaimable
            return
        margin = np.maximum(unreclaimable * _HEADROOM_RATIO, _LEAST_HEADROOM_BYTES)
        self.floor_bytes = self.wanted_bytes = unreclaimable + margin
        if not self.rescues:
            return

        if self._unreclaimable is not None and sample.elapsed_s > 0:
            growth = (unreclaimable - self._unreclaimable) / max(sample.elapsed_s, WATCH_GAP_S)
            fading = self._growth_per_s * 0.5 ** (sample.elapsed_s / _GROWTH_HALF_LIFE_S)
            self._growth_per_s = np.fmax(growth, fading)
        # What a pool holds when it comes back is not growth.
        self._unreclaimable = np.where(sample.measured, unreclaimable, np.nan)
        ahead = self._growth_per_s * _LOOKAHEAD_S
        room = limit_bytes - unreclaimable - margin / 2

        # A streamer also reclaims at its limit, but it neither refaults nor runs out of room.
        self.stalling = memory.waiting > _STALL_RATIO
        if self.stalling.any():
            self.stalling &= (memory.used_bytes + margin > limit_bytes) & (
                (room < 0) | (memory.refault_bytes_per_s > 0)
            )
            # Enough for code and hot files. Whether more cache is worth it is for the policy to
            # judge: a raise for every stall would feed a thrasher the whole host.
            raised = unreclaimable + _STALL_MARGINS * margin
            self._stall_bytes = np.where(self.stalling, raised, self._stall_bytes)
            until_s = sample.time_s + _STALL_RAISE_LASTS_S
            self._stall_until_s = np.where(self.stalling, until_s, self._stall_until_s)

        after_stall = self._stall_bytes * (self._stall_until_s > sample.time_s)
        self.wanted_bytes = np.maximum(self.floor_bytes + ahead, after_stall)
        self.in_danger = (room < ahead) | self.stalling
        self.any_in_danger = bool(self.in_danger.any())
        reach = self._growth_per_s * (2 * self._interval_s)
        self.watchful = bool(((reach > room) & (ahead > margin / 8)).any())
