"""What pools and the host hold in memory, and how much of it could come free."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dra_daemon.backends.interface import MemorySample
from dra_daemon.backends.linux.files import KeptFile, field, limit_bytes, stall_us
from dra_daemon.units import KIB, MIB

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_DRIFT_BYTES = 2 * MIB
_STILL_BYTES = MIB
"""Use that moves by less is reported as unchanged, until `memory.stat` is next read."""
_HOST_STILL_BYTES = 8 * MIB
_LONGEST_UNREAD_S = 8.0
_NOTICEABLE_STALL = 1e-3
_THRASHING_STALL = 0.1
_HOT_HEAP_S = 600.0


class HostMemory(NamedTuple):
    total_bytes: int
    """Without reserved huge pages."""
    available_bytes: int
    free_swap_bytes: int

    @classmethod
    def parse(cls, meminfo: bytes) -> "HostMemory":
        return cls(
            (field(meminfo, b"MemTotal:") - field(meminfo, b"Hugetlb:")) * KIB,
            field(meminfo, b"MemAvailable:") * KIB,
            field(meminfo, b"SwapFree:") * KIB,
        )

    def is_near(self, other: "HostMemory") -> bool:
        return all(
            abs(now - then) < _HOST_STILL_BYTES for now, then in zip(self, other, strict=True)
        )

    def unmanaged_bytes(self, pools_resident_bytes: float) -> float:
        """`pools_resident_bytes` is what the managed pools hold besides cache."""
        return max(self.total_bytes - self.available_bytes - pools_resident_bytes, 0.0)


def cache_bytes(stat: bytes) -> int:
    """File pages that reclaim can drop. Unlike `file`, these lists leave out tmpfs."""
    return field(stat, b"active_file ") + field(stat, b"inactive_file ")


class MemoryStat(NamedTuple):
    """What dra uses of a cgroup's `memory.stat`. Refaults are pages since its birth."""

    idle_bytes: int
    cache_bytes: int
    refaults: int
    swap_ins: int = 0
    anonymous_bytes: int = 0


def _parse_stat(stat: bytes) -> MemoryStat:
    swap_ins = field(stat, b"workingset_refault_anon ")
    refaults = field(stat, b"workingset_refault_file ") + swap_ins
    return MemoryStat(
        field(stat, b"inactive_file "),
        cache_bytes(stat) + field(stat, b"slab_reclaimable "),
        # Kernels before 5.9 have one counter, without a suffix.
        refaults or field(stat, b"workingset_refault "),
        swap_ins,
        field(stat, b"active_anon ") + field(stat, b"inactive_anon "),
    )


class MemoryGauge:
    """`memory.stat` costs ten times any other file, so it is read only when it may have changed."""

    def __init__(
        self,
        ancestry: Sequence[Path],
        usage_file: str = "memory.current",
        parse_stat: Callable[[bytes], MemoryStat] = _parse_stat,
    ) -> None:
        folder, self._parse_stat = ancestry[0], parse_stat
        self._current = KeptFile(folder / usage_file)
        self._stat = KeptFile(folder / "memory.stat")
        self._pressure = KeptFile(folder / "memory.pressure")
        self._swap = [
            (KeptFile(level / "memory.swap.max"), KeptFile(level / "memory.swap.current"))
            for level in ancestry
        ]
        self._forget()

    def _forget(self) -> None:
        self._stalled_us: int | None = None
        self._due_s = self._read_s = self._hot_until_s = -math.inf
        self._used_bytes = self._idle_bytes = self._cache_bytes = self._swappable = 0
        self._refaults = self._swap_ins = 0
        self._refault_rate = 0.0
        self._reading: tuple[float, ...] = ()

    def read(
        self, now_s: float, elapsed_s: float, host_stalled: bool, swap: bool
    ) -> tuple[float, ...] | None:
        """Used, idle cache, all cache, swappable, refaults per second and stall share."""
        current = self._current.read(32)
        if not current:
            return None
        used, stall = int(current), 0.0
        if host_stalled or self._stalled_us is None:
            before, total = self._stalled_us, stall_us(self._pressure.read())
            self._stalled_us = total
            if before is not None and total is not None:
                stall = min(max(total - before, 0) / (elapsed_s * 1e6), 1.0)
        if (
            now_s >= self._due_s
            or stall > _NOTICEABLE_STALL
            or not -_DRIFT_BYTES < used - self._used_bytes < _DRIFT_BYTES
        ):
            self._read_stat(now_s, used, swap, stall)
        elif stall == self._reading[-1] and -_STILL_BYTES < used - self._reading[0] < _STILL_BYTES:
            return self._reading
        idle, cache, swappable = self._idle_bytes, self._cache_bytes, self._swappable
        self._reading = used, idle, cache, swappable, self._refault_rate, stall
        return self._reading

    def close(self) -> None:
        for file in (self._current, self._stat, self._pressure, *sum(self._swap, ())):
            file.close()
        self._forget()

    def _read_stat(self, now_s: float, used_bytes: int, swap: bool, stall: float) -> None:
        stat = self._parse_stat(self._stat.read())
        self._idle_bytes, self._cache_bytes, refaults, swap_ins, _ = stat
        if swap_ins > self._swap_ins and stall > _THRASHING_STALL:
            # Swap is a way out only for a cold heap. This one comes straight back.
            self._hot_until_s = now_s + _HOT_HEAP_S
        self._swap_ins = swap_ins
        self._swappable = self._swappable_bytes(stat) if swap and now_s > self._hot_until_s else 0
        period_s = max(now_s - self._read_s, 1e-3)
        self._refault_rate = max(refaults - self._refaults, 0) * PAGE_BYTES / period_s
        # The kernel updates these figures up to 2 s late, so look again soon after any change.
        moved = abs(used_bytes - self._used_bytes) >= _DRIFT_BYTES
        # Quiet pools fall due together, so that the looks in between find nothing new.
        quiet_s = min(2 * period_s, _LONGEST_UNREAD_S - now_s % _LONGEST_UNREAD_S)
        pause_s = 0.0 if self._refault_rate else 0.9 if moved else quiet_s
        self._due_s = now_s + (pause_s if self._stalled_us is not None else min(pause_s, 0.9))
        self._refaults, self._used_bytes, self._read_s = refaults, used_bytes, now_s

    def _swappable_bytes(self, stat: MemoryStat) -> int:
        swappable = stat.anonymous_bytes
        for most, current in self._swap:
            if (limit := limit_bytes(most.read(32))) is not None:
                swappable = min(swappable, limit - int(current.read(32) or 0))
        return max(swappable, 0)


class MemoryMeter:
    def __init__(self, proc: Path) -> None:
        self._meminfo = KeptFile(proc / "meminfo")
        self._pressure = KeptFile(proc / "pressure/memory")
        self._swappiness = KeptFile(proc / "sys/vm/swappiness")
        self._stalled_us: int | None = None
        self._last: tuple[list[tuple[float, ...]], HostMemory, MemorySample] | None = None

    def host(self) -> HostMemory:
        return HostMemory.parse(self._meminfo.read())

    def measure(
        self,
        gauges: Mapping[int, MemoryGauge],
        limits_bytes: Sequence[int | None],
        now_s: float,
        elapsed_s: float,
    ) -> tuple[MemorySample, HostMemory, list[int]]:
        """`gauges` is by row. Also returns the rows that could not be read.

        The sample is the same object for as long as nothing moves.
        """
        host = self.host()
        # At swappiness 0 a cgroup's limit never pushes pages to swap.
        swap = host.free_swap_bytes > 0 and self._swappiness.read() != b"0\n"
        # A stall in any cgroup is a stall on the host, so one read usually stands for all.
        before, self._stalled_us = self._stalled_us, stall_us(self._pressure.read())
        stalled = before is None or before != self._stalled_us
        rows: list[tuple[float, ...]] = [(0,) * 6] * len(limits_bytes)
        unread = []
        for row, gauge in gauges.items():
            if reading := gauge.read(now_s, elapsed_s, stalled, swap):
                rows[row] = reading
            else:
                unread.append(row)
        last = self._last
        if last and rows == last[0] and host.is_near(last[1]) and self._stalled_us is not None:
            return last[2], host, unread
        used, idle, cache, swappable, refaults, waiting = np.array(rows, dtype=np.float64).T
        resident = np.maximum(used - cache, 0.0)
        unreclaimable = resident
        if swap:
            share = min(host.free_swap_bytes / max(swappable.sum(), 1.0), 1.0)
            unreclaimable = np.maximum(resident - swappable * share, 0.0)
        if self._stalled_us is None:
            # Without PSI: the kernel throttles a cgroup for as long as it is over its limit.
            limits = np.array([limit or np.inf for limit in limits_bytes])
            waiting = np.maximum(waiting, (used > limits) & (cache < used - limits))
        working_set = np.maximum(used - idle, unreclaimable)
        unmanaged = host.unmanaged_bytes(float(resident.sum()))
        sample = MemorySample(used, working_set, unreclaimable, refaults, waiting, unmanaged)
        self._last = rows, host, sample
        return sample, host, unread

    def close(self) -> None:
        for file in (self._meminfo, self._pressure, self._swappiness):
            file.close()
