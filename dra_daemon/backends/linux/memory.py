"""What pools and the host hold in memory, and how much of it could come free."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dra_daemon.backends.interface import MemorySample
from dra_daemon.backends.linux.files import KeptFile, field, limit_bytes, read_once, stall_us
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
_REFAULT_BYTES_PER_S = 512 * MIB
_SWAP_IN_BYTES_PER_S = 64 * MIB
"""One task reads pages back no faster than this from a fast disk, whatever PSI shows."""


class HostMemory(NamedTuple):
    total_bytes: int
    available_bytes: int
    free_swap_bytes: int
    anonymous_bytes: int

    @classmethod
    def parse(cls, meminfo: bytes, huge_pages_charged: bool) -> "HostMemory":
        """Reserved huge pages are part of the total only where they count against limits."""
        uncharged = 0 if huge_pages_charged else field(meminfo, b"Hugetlb:")
        return cls(
            (field(meminfo, b"MemTotal:") - uncharged) * KIB,
            field(meminfo, b"MemAvailable:") * KIB,
            field(meminfo, b"SwapFree:") * KIB,
            (field(meminfo, b"Active(anon):") + field(meminfo, b"Inactive(anon):")) * KIB,
        )

    def is_near(self, other: "HostMemory") -> bool:
        return all(
            abs(now - then) < _HOST_STILL_BYTES for now, then in zip(self, other, strict=True)
        )

    def unmanaged_bytes(self, pools_resident_bytes: float) -> float:
        """`pools_resident_bytes` is what the managed pools hold besides cache."""
        return max(self.total_bytes - self.available_bytes - pools_resident_bytes, 0.0)


def host_memory_bytes(proc: Path) -> int:
    return HostMemory.parse(read_once(proc / "meminfo"), _charges_huge_pages(proc)).total_bytes


def _charges_huge_pages(proc: Path) -> bool:
    try:
        mounts = (proc / "self/mounts").read_bytes()
    except FileNotFoundError:
        return False
    return bool(re.search(rb" cgroup2 \S*,memory_hugetlb_accounting\b", mounts))


def cache_bytes(stat: bytes) -> int:
    """File pages that reclaim can drop. Unlike `file`, these lists leave out tmpfs."""
    return field(stat, b"active_file ") + field(stat, b"inactive_file ")


class MemoryStat(NamedTuple):
    """What dra uses of a cgroup's `memory.stat`. The counts are pages since its birth."""

    inactive_bytes: int
    cache_bytes: int
    refaults: int
    swap_ins: int = 0
    anonymous_bytes: int = 0
    evictions: int = 0


class _Figures(NamedTuple):
    """In bytes, but for the last two."""

    used: float = 0
    idle: float = 0
    cache: float = 0
    swappable: float = 0
    protected: float = 0
    refault_bytes_per_s: float = 0
    stall_ratio: float = 0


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
        field(stat, b"pgsteal "),
    )


class MemoryGauge:
    """`memory.stat` costs ten times any other file, so it is read only when it may have changed."""

    def __init__(
        self,
        ancestry: Sequence[Path],
        usage_file: str = "memory.current",
        parse_stat: Callable[[bytes], MemoryStat] = _parse_stat,
    ) -> None:
        folder, self._ancestry, self._parse_stat = ancestry[0], ancestry, parse_stat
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
        self._counted: MemoryStat | None = None
        self._at_stat = self._figures = _Figures()

    def read(
        self, now_s: float, elapsed_s: float, host_stalled: bool, swap: bool, generations: bool
    ) -> _Figures | None:
        """`generations` says that the kernel uses the multi-generational LRU."""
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
            or abs(used - self._at_stat.used) >= _DRIFT_BYTES
        ):
            self._figures = self._at_stat = self._read_stat(now_s, used, stall, swap, generations)
        elif stall != self._figures.stall_ratio or abs(used - self._figures.used) >= _STILL_BYTES:
            self._figures = self._at_stat._replace(used=used, stall_ratio=stall)
        return self._figures

    def close(self) -> None:
        for file in (self._current, self._stat, self._pressure, *sum(self._swap, ())):
            file.close()
        self._forget()

    def _read_stat(
        self, now_s: float, used: int, stall: float, swap: bool, generations: bool
    ) -> _Figures:
        stat = self._parse_stat(self._stat.read())
        before, self._counted = self._counted or stat, stat
        period_s, self._read_s = max(now_s - self._read_s, 1e-3), now_s
        refaulted = max(stat.refaults - before.refaults, 0) * PAGE_BYTES
        swapped_in = max(stat.swap_ins - before.swap_ins, 0) * PAGE_BYTES
        # PSI may be missing, and leaves out the reading of all but recently active pages.
        reading_s = (refaulted - swapped_in) / _REFAULT_BYTES_PER_S
        reading_s += swapped_in / _SWAP_IN_BYTES_PER_S
        stall = max(stall, -math.expm1(-reading_s / period_s))
        if swapped_in and stall > _THRASHING_STALL:
            # Swap is a way out only for a cold heap. This one comes straight back.
            self._hot_until_s = now_s + _HOT_HEAP_S

        idle = stat.inactive_bytes
        if generations:
            # There even hot cache is "inactive". It is idle as far as new pages have replaced
            # it unmissed. Pages that were only taken away may yet be missed, so they show nothing.
            taken = max(before.cache_bytes - stat.cache_bytes, 0)
            replaced = max((stat.evictions - before.evictions) * PAGE_BYTES - taken, 0)
            idle = min(max(int(self._at_stat.idle) - taken + replaced - 2 * refaulted, 0), idle)

        # The kernel updates these figures up to 2 s late, so look again soon after any change.
        moved = abs(used - self._at_stat.used) >= _DRIFT_BYTES
        # Quiet pools fall due together, so that the looks in between find nothing new.
        quiet_s = min(2 * period_s, _LONGEST_UNREAD_S - now_s % _LONGEST_UNREAD_S)
        pause_s = 0.0 if refaulted else 0.9 if moved else quiet_s
        self._due_s = now_s + (pause_s if self._stalled_us is not None else min(pause_s, 0.9))
        return _Figures(
            used,
            idle,
            stat.cache_bytes,
            self._swappable_bytes(stat) if swap and now_s > self._hot_until_s else 0,
            used * max(map(_protected_ratio, self._ancestry)),
            refaulted / period_s,
            stall,
        )

    def _swappable_bytes(self, stat: MemoryStat) -> int:
        swappable = stat.anonymous_bytes
        for most, current in self._swap:
            if (limit := limit_bytes(most.read(32))) is not None:
                swappable = min(swappable, limit - int(current.read(32) or 0))
        return max(swappable, 0)


def _protected_ratio(folder: Path) -> float:
    """The share of its use that an administrator has shielded, and that its children inherit."""
    settings = read_once(folder / "memory.min"), read_once(folder / "memory.low")
    if b"max\n" in settings:
        return 1.0
    protected = max(int(setting or 0) for setting in settings)
    return protected and protected / max(int(read_once(folder / "memory.current") or 0), protected)


class MemoryMeter:
    def __init__(self, proc: Path, sysfs: Path) -> None:
        self._proc, self._sysfs = proc, sysfs
        self._huge_pages_charged = self._generations = False
        self._meminfo = KeptFile(proc / "meminfo")
        self._pressure = KeptFile(proc / "pressure/memory")
        self._swappiness = KeptFile(proc / "sys/vm/swappiness")
        self._stalled_us: int | None = None
        self._last: tuple[list[_Figures], HostMemory, MemorySample] | None = None

    def host(self) -> HostMemory:
        """Also finds out again how the kernel counts memory, which `measure` takes as fixed."""
        self._huge_pages_charged = _charges_huge_pages(self._proc)
        switches = read_once(self._sysfs / "kernel/mm/lru_gen/enabled")
        self._generations = bool(int(switches or b"0", 16) & 1)
        return HostMemory.parse(self._meminfo.read(), self._huge_pages_charged)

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
        host = HostMemory.parse(self._meminfo.read(), self._huge_pages_charged)
        # At swappiness 0 a cgroup's limit never pushes pages to swap.
        swap = host.free_swap_bytes > 0 and self._swappiness.read() != b"0\n"
        # A stall in any cgroup is a stall on the host, so one read usually stands for all.
        before, self._stalled_us = self._stalled_us, stall_us(self._pressure.read())
        stalled = before is None or before != self._stalled_us
        rows = [_Figures()] * len(limits_bytes)
        unread = []
        for row, gauge in gauges.items():
            if reading := gauge.read(now_s, elapsed_s, stalled, swap, self._generations):
                rows[row] = reading
            else:
                unread.append(row)
        last = self._last
        if last and rows == last[0] and host.is_near(last[1]) and self._stalled_us is not None:
            return last[2], host, unread
        used, idle, cache, swappable, protected, refaults, waiting = np.array(rows, dtype=float).T
        resident = np.maximum(used - cache, 0.0)
        unreclaimable = resident
        if swap:
            share = min(host.free_swap_bytes / max(swappable.sum(), 1.0), 1.0)
            unreclaimable = np.maximum(resident - swappable * share, 0.0)
        unreclaimable = np.maximum(unreclaimable, protected)
        if self._stalled_us is None:
            # Without PSI: the kernel throttles a cgroup for as long as it is over its limit.
            limits = np.array([limit or np.inf for limit in limits_bytes])
            waiting = np.maximum(waiting, (used > limits) & (cache < used - limits))
        working_set = np.maximum(used - idle, unreclaimable)
        held = float(resident.sum())
        unmanaged = host.unmanaged_bytes(held)
        outside = min(max(host.anonymous_bytes - held, 0.0), host.free_swap_bytes, unmanaged)
        sample = MemorySample(
            used, working_set, unreclaimable, refaults, waiting, unmanaged, outside
        )
        self._last = rows, host, sample
        return sample, host, unread

    def close(self) -> None:
        for file in (self._meminfo, self._pressure, self._swappiness):
            file.close()
