"""Measure every pool on a cgroup v2 host, reading as little as will do."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.backends.interface import Holdings, MemorySample
from dra_daemon.backends.linux.cgroup import Cgroup
from dra_daemon.backends.linux.files import KeptFile, Roots, Snapshot, allow_descriptors
from dra_daemon.backends.linux.memory import MemoryGauge, MemoryMeter
from dra_daemon.backends.linux.pressure import Source
from dra_daemon.backends.linux.waiting import RunDelay, Sharing
from dra_daemon.config.schema import OTHER

_MOST_TRIGGERS = 64
_SATURATED = 0.95
_CROWDING_CPUS = 0.9


class Target(Struct, frozen=True):
    name: str
    folder: Path
    memory: bool


class WatchedCgroup(Protocol):
    """What the sampler reads. `Cgroup` is the version 2 kind, and documents each part."""

    folder: Path
    memory: MemoryGauge
    exists: bool
    births: int

    def cpu_time_us(self) -> int: ...
    def cpu_stall_us(self) -> int | None: ...
    def cpus(self) -> frozenset[int]: ...
    def memory_limit_bytes(self) -> int | None: ...
    def weight(self) -> int | None: ...
    def setting_files(self, with_memory: bool) -> list[KeptFile]: ...
    def close(self) -> None: ...


class Reading(NamedTuple):
    elapsed_s: float
    measured: Flags
    busy: Floats
    waiting: Floats
    memory: MemorySample | None


class Sampler:
    """One row per target, then one for `other` if `watch` was given the top-level cgroups."""

    def __init__(
        self, roots: Roots, open_cgroup: Callable[[Path], WatchedCgroup] | None = None
    ) -> None:
        self._roots = roots
        self._open_cgroup = open_cgroup or partial(Cgroup, roots.mount)
        self._run_delay, self._memory = RunDelay(roots.proc), MemoryMeter(roots.proc, roots.sysfs)
        self._open: dict[Path, WatchedCgroup] = {}
        self._targets: Sequence[Target] = ()
        self._pools: list[WatchedCgroup] = []
        self._gauges: dict[int, MemoryGauge] = {}
        self._tops: list[tuple[WatchedCgroup, list[int]]] | None = None
        self._cpus: frozenset[int] = frozenset()
        self._live_cpus: list[frozenset[int]] = []
        self._sharing = Sharing(())
        self._settings: tuple[Snapshot, frozenset[int]] | None = None
        self._all_measured = np.ones(0, dtype=np.bool_)
        self._time_s = 0.0
        self.holdings = Holdings((), ())
        self.host_memory_bytes = 0
        self.vanished = False
        """A target is gone, so the pools need finding again."""
        self.renewed = False
        """Cgroups are new, so triggers need arming again. The caller clears this."""

    def watch(
        self,
        targets: Sequence[Target],
        cpus: frozenset[int],
        now_s: float,
        tops: Sequence[Path] | None = None,
    ) -> None:
        self._targets, self._cpus, self._live_cpus = targets, cpus, []
        self.watch_other(tops)
        for cgroup in self._open.values():
            cgroup.cpu_time_us()
        self._pools = [self._open[target.folder] for target in targets]
        self._gauges = {
            row: self._pools[row].memory for row, target in enumerate(targets) if target.memory
        }
        self._run_delay.waited_ns()
        self._time_s, self.vanished = now_s, False
        self.host_memory_bytes = self._memory.host().total_bytes

    def watch_other(self, tops: Sequence[Path] | None) -> None:
        """`other` is whatever runs in these top-level cgroups, less the targets inside them."""
        folders = {*(target.folder for target in self._targets), *(tops or ())}
        depth = len(self._roots.mount.parts)
        allow_descriptors(512 + sum(10 + 3 * (len(folder.parts) - depth) for folder in folders))
        for folder in self._open.keys() - folders:
            self._open.pop(folder).close()
        for folder in folders - self._open.keys():
            self._open[folder] = self._open_cgroup(folder)
        inside: dict[str, list[int]] = {}
        for row, target in enumerate(self._targets):
            inside.setdefault("".join(target.folder.parts[depth : depth + 1]), []).append(row)
        self._tops, self._settings, self.renewed = None, None, True
        self._all_measured = np.ones(len(self._targets) + (tops is not None), dtype=np.bool_)
        if tops is not None:
            self._tops = [(self._open[top], inside.get(top.name, [])) for top in tops]

    def read_holdings(self, other_cpus: frozenset[int] = frozenset()) -> bool:
        """Read the settings back, and say whether `holdings` has changed."""
        if self._settings and self._settings[1] == other_cpus and self._settings[0].still_holds():
            return False
        live = [cgroup.cpus() for cgroup in self._pools]
        limits: list[int | None] = [None] * len(live)
        for row in self._gauges:
            limits[row] = self._pools[row].memory_limit_bytes()
        weights = [cgroup.weight() for cgroup in self._pools]
        files = (pool.setting_files(row in self._gauges) for row, pool in enumerate(self._pools))
        self._settings = Snapshot([*chain.from_iterable(files)]), other_cpus
        if self._tops is not None:
            live.append(other_cpus)
            limits.append(None)
            weights.append(None)
        cpus = self.holdings.cpus
        if live != self._live_cpus or not live:
            shared = {own: own & self._cpus if own else self._cpus for own in set(live)}
            self._live_cpus, latest = live, tuple(shared[own] for own in live)
            if latest != cpus:
                cpus, self._sharing = latest, Sharing(latest)
        holdings = Holdings(cpus, tuple(limits), tuple(weights))
        if holdings == self.holdings:
            return False
        self.holdings = holdings
        return True

    def measure(self, now_s: float) -> Reading:
        elapsed_s, self._time_s = max(now_s - self._time_s, 1e-6), now_s
        used_us = [cgroup.cpu_time_us() for cgroup in self._pools]
        unread = []
        if -1 in used_us:
            unread = [row for row, used in enumerate(used_us) if used < 0]
            self.vanished = not all(cgroup.exists for cgroup in self._pools)
            self.renewed = True
            used_us = [max(used, 0) for used in used_us]
        others_us = []
        if self._tops is not None:
            others_us = [
                max(top.cpu_time_us() - sum(map(used_us.__getitem__, rows)), 0)
                for top, rows in self._tops
            ]
            used_us.append(sum(others_us))
        per_us = 1e-6 / elapsed_s
        busy = np.array([used * per_us for used in used_us])
        waiting = self._waiting(busy, others_us, elapsed_s)

        memory = None
        if self._gauges:
            limits = self.holdings.memory_limit_bytes
            gauges = self._gauges
            if unread:
                gauges = {row: gauge for row, gauge in gauges.items() if row not in unread}
            memory, host, no_memory = self._memory.measure(gauges, limits, now_s, elapsed_s)
            self.host_memory_bytes = host.total_bytes
            unread += no_memory
        measured = self._all_measured
        if unread:
            measured = measured.copy()
            measured[unread] = False
            busy[unread] = waiting[unread] = 0.0
        return Reading(elapsed_s, measured, busy, waiting, memory)

    def pressure_sources(self) -> tuple[dict[Source, str], dict[Source, str]]:
        """The CPU and the memory pressure files to arm, with the pool that each stands for."""
        named = list(zip(self._pools, (target.name for target in self._targets), strict=True))
        others = [(top, OTHER) for top, _ in self._tops or () if top.folder.suffix == ".slice"]

        def sources(file_name: str, cgroups: list[tuple[WatchedCgroup, str]]) -> dict[Source, str]:
            if len(cgroups) > _MOST_TRIGGERS:
                return {(self._roots.mount / file_name, 0): ""}
            return {(cgroup.folder / file_name, cgroup.births): name for cgroup, name in cgroups}

        with_memory = [named[row] for row in self._gauges]
        return sources("cpu.pressure", named + others), sources("memory.pressure", with_memory)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
        self._run_delay.close()
        self._memory.close()

    def _waiting(self, busy: Floats, others_us: list[int], elapsed_s: float) -> Floats:
        sharing = self._sharing
        waited_ns = self._run_delay.waited_ns()
        if waited_ns is not None:
            if not sharing.overlapping:
                return sharing.add_up(waited_ns, 1e-9 / elapsed_s)
            stalls = self._stalls(sharing.overlapping, busy, others_us, elapsed_s)
            return sharing.share_out(
                waited_ns, 1e-9 / elapsed_s, busy, stalls, self.holdings.weights
            )
        # PSI tells on how many of its busy CPUs a pool has a queue, but not how long they are.
        stalls = self._stalls(range(len(busy)), busy, others_us, elapsed_s)
        saturated = busy >= _SATURATED * np.maximum(sharing.sizes, 1)
        return np.where(np.isnan(stalls), saturated, stalls * np.maximum(busy, 1.0))

    def _stalls(
        self, rows: Sequence[int], busy: Floats, others_us: list[int], elapsed_s: float
    ) -> Floats:
        """The share of time with a task waiting for a CPU; NaN where it is not known."""

        def share(cgroup: WatchedCgroup) -> float:
            stalled_us = cgroup.cpu_stall_us()
            return np.nan if stalled_us is None else min(stalled_us * 1e-6 / elapsed_s, 1.0)

        stalls, rates = [0.0] * len(busy), busy.tolist()
        # A pool that has not run is either asleep or starved, which takes a busy host.
        may_starve = sum(rates) >= _CROWDING_CPUS
        for row in rows:
            if row < len(self._pools) and (rates[row] or may_starve):
                stalls[row] = share(self._pools[row])
            elif rates[row]:
                tops = zip(self._tops or (), others_us, strict=True)
                stalls[row] = sum(share(top) * us for (top, _), us in tops if us) / sum(others_us)
        return np.array(stalls)
