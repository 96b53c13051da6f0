"""Waiting tasks: measured per CPU by the scheduler, then shared out among pools."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.backends.linux.files import KeptFile

_CPU_LINE = re.compile(rb"\ncpu(\d+) \d+ \d+ \d+ \d+ \d+ \d+ \d+ (\d+)")
_LEAST_WEIGHT = 1e-9


class RunDelay:
    def __init__(self, proc: Path) -> None:
        self._file = KeptFile(proc / "schedstat")
        self._totals = np.zeros((0, 2), dtype=np.uint64)
        self.waited_s()

    @property
    def available(self) -> bool:
        return len(self._totals) > 0

    def waited_s(self) -> Floats | None:
        """By CPU id, how long tasks queued there since the last call; None without schedstat."""
        before = self._totals
        numbers = b" ".join(chain.from_iterable(_CPU_LINE.findall(self._file.read_all())))
        self._totals = totals = np.fromstring(numbers, np.uint64, sep=" ").reshape(-1, 2)
        if not len(totals):
            return None
        ids = totals[:, 0].astype(np.intp)
        if totals[:, 0].tobytes() != before[:, 0].tobytes():
            return np.zeros(ids[-1] + 1)  # A CPU came or went.
        waited_ns = np.maximum((totals[:, 1] - before[:, 1]).view(np.int64), 0)
        return np.bincount(ids, waited_ns * 1e-9).astype(np.float64, copy=False)

    def close(self) -> None:
        self._file.close()


class Sharing:
    """Who may run where. Pools with the same CPUs form one group, so an unsplit host is cheap."""

    def __init__(self, cpus: Sequence[frozenset[int]]) -> None:
        groups: dict[frozenset[int], int] = {}
        self._group = np.array([groups.setdefault(own, len(groups)) for own in cpus], dtype=np.intp)
        sizes = np.array([len(group) for group in groups], dtype=np.intp)
        self._groups = len(groups)
        self._seat_group = np.repeat(np.arange(len(groups)), sizes)
        self._seat_cpu = np.fromiter(chain.from_iterable(groups), np.intp)
        self._highest_cpu = self._seat_cpu.max(initial=0)
        self.sizes = sizes[self._group].astype(np.float64)
        tenants = self._per_cpu(np.ones(len(cpus)))
        self.overlapping: list[int] = np.flatnonzero(self._per_pool(tenants > 1)).tolist()
        """Pools that share a CPU with another."""

    def share_out(self, per_cpu: Floats, weights: Floats) -> Floats:
        """Split each CPU's figure among its pools. Only weights of `overlapping` pools matter."""
        if len(per_cpu) <= self._highest_cpu:
            per_cpu = np.pad(per_cpu, (0, self._highest_cpu + 1 - len(per_cpu)))
        seats = per_cpu[self._seat_cpu]
        if not self.overlapping:
            return self._per_pool(seats)
        density = (weights + _LEAST_WEIGHT) / np.maximum(self.sizes, 1)
        return density * self._per_pool(seats / self._per_cpu(density))

    def _per_cpu(self, per_pool: Floats) -> Floats:
        """For each seat, the sum over all pools on its CPU."""
        per_group = np.bincount(self._group, per_pool, self._groups)
        per_cpu = np.bincount(self._seat_cpu, per_group[self._seat_group])
        return per_cpu.astype(np.float64, copy=False)[self._seat_cpu]

    def _per_pool(self, seats: np.ndarray) -> Floats:
        per_group = np.bincount(self._seat_group, seats, self._groups)
        return per_group.astype(np.float64, copy=False)[self._group]
