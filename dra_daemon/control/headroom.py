"""How far above its use each pool's memory limit must stay, whatever the policy thinks.

A pool whose unreclaimable memory reaches `memory.high` all but stops, and then looks idle.
"""

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import MemorySample, Sample
from dra_daemon.units import MIB

WATCH_GAP_S = 0.1
LEAST_HEADROOM_BYTES = 64 * MIB

_HEADROOM_RATIO = 1 / 16
_LOOKAHEAD_S = 0.5
"""Covers a look and a write on a loaded host."""
_GROWTH_HALF_LIFE_S = 1.0
_DRIFT_BYTES = 4 * MIB
_STALL_RATIO = 0.5
_STALL_MARGINS = 3
_STALL_RAISE_LASTS_S = 10.0


class Headroom:
    """Without `rescues` it only holds limits up, and never asks for one to rise."""

    def __init__(self, pools: int, interval_s: float, slots: bool, rescues: bool) -> None:
        self._interval_s, self._slots = interval_s, slots
        self.rescues = rescues and not slots
        zeros = np.zeros(pools)
        self._unreclaimable = zeros + np.nan
        self._growth_per_s = self._stall_bytes = self._stall_until_s = self._stride_bytes = zeros
        self._at_rest: tuple[Floats, Floats] | None = None
        """The unreclaimable memory and the limits, when neither needed watching."""
        self._found_at_rest: MemorySample | None = None
        self.floor_bytes = zeros
        """No limit is lowered past this."""
        self.wanted_bytes = zeros
        """Limits rise to this. It is the same object for as long as nothing changes."""
        self.in_danger = self.stalling = self.stalled_lately = zeros > 0
        self.any_in_danger = False
        self.watchful = False
        """Some pool could reach its limit before the next regular look."""

    def update(self, sample: Sample, memory: MemorySample, limit_bytes: Floats) -> None:
        unreclaimable = memory.unreclaimable_bytes
        if self._slots:
            self.floor_bytes = self.wanted_bytes = unreclaimable
            return
        if self._at_rest and limit_bytes is self._at_rest[1]:
            if memory is self._found_at_rest:
                return
            drift = np.abs(unreclaimable - self._at_rest[0]).max()
            if drift < _DRIFT_BYTES and memory.waiting.max() <= _STALL_RATIO:
                self._found_at_rest = memory
                return
        margin = np.maximum(unreclaimable * _HEADROOM_RATIO, LEAST_HEADROOM_BYTES)
        self.floor_bytes = self.wanted_bytes = unreclaimable + margin
        if not self.rescues:
            return

        if sample.elapsed_s > 0:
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
            # One that refaults gets enough for its code. Whether more cache is worth it is for the
            # policy to judge: a raise for every stall would feed a thrasher the whole host.
            extra = _STALL_MARGINS * np.where(room < 0, margin, LEAST_HEADROOM_BYTES)
            self._stall_bytes = np.where(self.stalling, self.floor_bytes + extra, self._stall_bytes)
            until_s = sample.time_s + _STALL_RAISE_LASTS_S
            self._stall_until_s = np.where(self.stalling, until_s, self._stall_until_s)

        self.stalled_lately = self._stall_until_s > sample.time_s
        after_stall = self._stall_bytes * self.stalled_lately
        # A limit that must rise goes twice as far, or it would be written again at every look.
        soon = self.floor_bytes + ahead
        stride = soon + ahead
        overtaken = soon > np.maximum(limit_bytes, self._stride_bytes)
        self._stride_bytes = np.where(overtaken, stride, np.minimum(self._stride_bytes, stride))
        self.wanted_bytes = np.maximum(np.maximum(soon, self._stride_bytes), after_stall)
        self.in_danger = (room < ahead) | self.stalling
        self.any_in_danger = bool(self.in_danger.any())
        reach = self._growth_per_s * (2 * self._interval_s)
        self.watchful = bool(((reach > room) & (ahead > margin / 8)).any())
        moving = self.any_in_danger or self.stalled_lately.any() or ahead.max() > _DRIFT_BYTES
        self._at_rest = None if moving else (unreclaimable, limit_bytes)
