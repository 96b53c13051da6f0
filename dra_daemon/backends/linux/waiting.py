"""Waiting tasks: measured per CPU by the scheduler, then shared out among pools."""

import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import DEFAULT_WEIGHT
from dra_daemon.backends.linux.files import KeptFile

_CPU_LINE = re.compile(rb"\ncpu(\d+) \d+ \d+ \d+ \d+ \d+ \d+ \d+ (\d+)")
_LEAST_WEIGHT = 1e-9
_CPUS_PER_BUSY_CPU = 5.0
"""A pool's wake-ups scatter over about this many CPUs for each that it keeps busy."""
_MOST_STALL = 0.95
_DEEPEST_TAIL = 100.0
"""From Linux 6.12, sleep can be booked as run delay. This drops what pressure does not back."""
_IDLE_WEIGHT = 0.3
"""The kernel gives the idle class 3, where the default weight is 1,024."""


class RunDelay:
    """In plain Python: once a second numpy's code is cold, and costs more than it saves."""

    def __init__(self, proc: Path) -> None:
        self._file = KeptFile(proc / "schedstat")
        self._labels: tuple[bytes, ...] = ()
        self._ids: list[int] = []
        self._totals_ns: list[int] = []
        self.waited_ns()

    def waited_ns(self) -> Mapping[int, int] | None:
        """For any CPU id, how long tasks queued there since the last call; None if not known."""
        lines = _CPU_LINE.findall(self._file.read_all())
        if not lines:
            return None
        labels, numbers = zip(*lines, strict=True)
        before, self._totals_ns = self._totals_ns, list(map(int, numbers))
        if labels != self._labels:  # A CPU came or went.
            self._labels, self._ids, before = labels, list(map(int, labels)), self._totals_ns
        waited_ns = map(operator.sub, self._totals_ns, before)
        return defaultdict(int, zip(self._ids, waited_ns, strict=True))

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
        self._cpus = cpus
        self.sizes = sizes[self._group].astype(np.float64)
        tenants = self._per_cpu(np.ones(len(cpus)))
        self.overlapping: list[int] = np.flatnonzero(self._per_pool(tenants > 1)).tolist()
        """Pools that share a CPU with another."""
        self._crowds = _crowds(cpus, self.overlapping)

    def add_up(self, per_cpu: Mapping[int, int], scale: float) -> Floats:
        """Each pool's total over its CPUs, where none is `overlapping`."""
        totals = [sum(map(per_cpu.__getitem__, own)) for own in self._cpus]
        return np.array([total * scale if total > 0 else 0.0 for total in totals])

    def share_out(
        self,
        per_cpu: Mapping[int, int],
        scale: float,
        busy: Floats,
        stalls: Floats,
        kernel_weights: Sequence[int | None],
    ) -> Floats:
        """Split each CPU's figure among its pools. `stalls` is NaN where PSI is missing."""
        weights = [DEFAULT_WEIGHT if one is None else one or _IDLE_WEIGHT for one in kernel_weights]
        if np.isnan(stalls).any():
            seats = np.maximum(list(map(per_cpu.__getitem__, self._seat_cpu.tolist())), 0.0)
            density = (busy / weights + _LEAST_WEIGHT) / np.maximum(self.sizes, 1)
            return density * self._per_pool(seats / self._per_cpu(density)) * scale
        waiting = self.add_up(per_cpu, scale)
        spreads = np.minimum(self.sizes, 1 + _CPUS_PER_BUSY_CPU * busy)
        for rows, cpus in self._crowds:
            total = max(sum(map(per_cpu.__getitem__, cpus)) * scale, 0.0)
            waiting[rows] = _by_pressure(total, stalls[rows], spreads[rows], np.take(weights, rows))
        # Run delay is booked only when a task runs at last, but pressure shows it at once.
        return np.maximum(waiting, stalls)

    def _per_cpu(self, per_pool: Floats) -> Floats:
        """For each seat, the sum over all pools on its CPU."""
        per_group = np.bincount(self._group, per_pool, self._groups)
        per_cpu = np.bincount(self._seat_cpu, per_group[self._seat_group])
        return per_cpu.astype(np.float64, copy=False)[self._seat_cpu]

    def _per_pool(self, seats: np.ndarray) -> Floats:
        per_group = np.bincount(self._seat_group, seats, self._groups)
        return per_group.astype(np.float64, copy=False)[self._group]


def _crowds(
    cpus: Sequence[frozenset[int]], rows: list[int]
) -> list[tuple[list[int], frozenset[int]]]:
    """The pools that overlap one another, directly or not, with all their CPUs."""
    crowds: list[tuple[list[int], frozenset[int]]] = []
    for row in rows:
        met = [crowd for crowd in crowds if not crowd[1].isdisjoint(cpus[row])]
        crowds = [crowd for crowd in crowds if crowd[1].isdisjoint(cpus[row])]
        members = [*chain.from_iterable(members for members, _ in met), row]
        crowds.append((members, cpus[row].union(*(theirs for _, theirs in met))))
    return crowds


def _by_pressure(total: float, stalls: Floats, spreads: Floats, weights: Floats) -> Floats:
    """Pressure is the mean, over a pool's CPUs, of the time with a task waiting there.

    That counts the head of each queue. The tails are taken to be geometric, and whatever is left
    of the total is behind them, mostly in the pools that the kernel serves last.
    """
    heads: Floats = stalls * spreads
    behind = total - float(heads.sum())
    if behind <= 0:
        return heads * (total / max(float(heads.sum()), _LEAST_WEIGHT))
    bounded = np.minimum(stalls, _MOST_STALL)
    tails: Floats = heads * bounded / (1 - bounded)
    if behind <= tails.sum():
        tails *= behind / float(tails.sum())
        return heads + tails
    yielding = tails / weights
    rest: Floats = (behind - tails.sum()) * yielding / max(yielding.sum(), _LEAST_WEIGHT)
    return heads + tails + np.minimum(rest, _DEEPEST_TAIL * tails)
