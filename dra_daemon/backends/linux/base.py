"""The half of a cgroup v2 backend that measures and waits. Subclasses find pools and write."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from dra_daemon.backends.interface import Change, Host, Sample, SetCpus, ShrinkMemory, Wake, Write
from dra_daemon.backends.linux.files import KeptFile, Roots
from dra_daemon.backends.linux.pressure import Triggers
from dra_daemon.backends.linux.reclaim import reclaim
from dra_daemon.backends.linux.sampler import Sampler, Target
from dra_daemon.backends.notices import stood_down
from dra_daemon.backends.undo import UndoRecord
from dra_daemon.backends.worker import Signals, Worker, one_by_one
from dra_daemon.config.schema import Config
from dra_daemon.errors import DraError
from dra_daemon.units import MIB, parse_cpu_list

_REVIEW_GAP_S = 0.9
"""Looks come ten times a second under load, but others change the host seldom."""
_RECHECK_GAP_S = 10.0
_POOLS_PER_RECHECK_GAP = 50


class CgroupV2Backend(ABC):
    name: str

    def __init__(self, state_dir: Path, roots: Roots | None = None) -> None:
        self._state_dir, self._roots = state_dir, roots or Roots()
        self._worker = Worker(one_by_one(self._apply), self._reclaim)
        self._sampler = Sampler(self._roots)
        self._cpu_triggers, self._memory_triggers = Triggers(), Triggers()
        self._online = KeptFile(self._roots.sysfs / "devices/system/cpu/online")
        self._online_seen = b""
        self._folders: dict[str, Path] = {}
        self._host = Host((), 0, ())
        self._sent_cpus: dict[str, frozenset[int]] = {}
        self._host_changed = False
        """Only the loop's thread sets this. Others call `_note_host_change`."""
        self._change_noted = threading.Event()
        self._review_due_s = self._recheck_due_s = -math.inf
        self._listening = (False, False)
        self._wants_cpu_triggers = False
        """Each costs a kernel thread, and pools that share never ask for one."""
        self._signals: Signals | None = None
        self._own_signals: Signals = {}
        """Further descriptors to wait on. Set it before `_watch`."""

    @abstractmethod
    def inspect(self, config: Config) -> Host: ...

    @abstractmethod
    def attach(self, config: Config) -> Host:
        """Restore what may no longer be written, find the pools and call `_watch`."""

    @abstractmethod
    def restore(self, keep_cpus: bool = False) -> None: ...

    @abstractmethod
    def _apply(self, write: Write) -> None:
        """On the write lane: record the original, write, read back. Raises if any of it fails."""

    @abstractmethod
    def _review(self) -> None:
        """Once a second and after writes: look for late pools and for other writers."""

    def _other_cpus(self) -> frozenset[int]:
        """Where `other` may run, for a backend that has such a pool."""
        return frozenset()

    def _as_it_is_now(self, host: Host) -> Host:
        """`host`, with its pools' facts read again."""
        return host

    def _shareable_cpus(self) -> frozenset[int] | None:
        """For a backend that shares out the whole host."""
        return None

    def retake(self) -> None:  # noqa: B027 (only a backend that stands down has anything to do)
        """Forget second writers."""

    def now_s(self) -> float:
        return time.monotonic()

    def sample(self) -> Sample:
        sampler, progress, now_s = self._sampler, self._worker.progress(), time.monotonic()
        if progress.wrote or now_s >= self._review_due_s:
            self._review_due_s = now_s + _REVIEW_GAP_S
            self._read_holdings()
            self._review()
            self._recheck(now_s)
        reading = sampler.measure(now_s)
        if sampler.renewed:
            sampler.renewed = False
            self._arm_triggers()
            self._read_holdings()
            self._review()
        if self._change_noted.is_set():
            self._change_noted.clear()
            self._host_changed = True
        # Balloon drivers change the total all the time, by a little.
        resized = abs(sampler.host_memory_bytes - self._host.memory_bytes) >= 64 * MIB
        return Sample(
            now_s,
            time.time(),
            reading.elapsed_s,
            reading.measured,
            reading.busy,
            reading.waiting,
            sampler.holdings,
            reading.memory,
            progress.writing or self._worker.writing,
            progress.shrinking,
            progress.failures,
            progress.events,
            self._host_changed or sampler.vanished or resized,
        )

    def submit(self, change: Change) -> None:
        self._sent_cpus |= {w.pool: w.cpus for w in change.writes if isinstance(w, SetCpus)}
        self._worker.submit(change)

    def wait(self, deadline_s: float, on_cpu_pressure: bool, on_memory_pressure: bool) -> Wake:
        wanted = (on_cpu_pressure, on_memory_pressure)
        if on_cpu_pressure and not self._wants_cpu_triggers:
            self._wants_cpu_triggers = True
            self._arm_triggers()
        if wanted != self._listening or self._signals is None:
            kinds = (self._cpu_triggers, self._memory_triggers)
            signals = dict(self._own_signals)
            for triggers, now, before in zip(kinds, wanted, self._listening, strict=True):
                if now:
                    signals |= triggers.signals
                    if not before:
                        triggers.discard_events()
            self._signals, self._listening = signals, wanted
        return self._worker.wait(deadline_s, self._signals)

    def interrupt(self) -> None:
        self._worker.interrupt()

    def close(self) -> None:
        self._worker.close()
        self._cpu_triggers.watch({})
        self._memory_triggers.watch({})
        self._sampler.close()
        self._online.close()

    @cached_property
    def _undo(self) -> UndoRecord:
        roots, tell = self._roots, self._worker.tell
        return UndoRecord(self._state_dir, self.name, roots.boot_id(), tell, roots.root)

    def _watch(
        self, host: Host, targets: Sequence[Target], tops: Sequence[Path] | None = None
    ) -> None:
        self._host, self._online_seen = host, self._online.read()
        self._folders = {target.name: target.folder for target in targets}
        cpus = frozenset(cpu.id for cpu in host.cpus)
        self._sampler.watch(targets, cpus, time.monotonic(), tops)
        self._sampler.read_holdings(self._other_cpus())
        self._sampler.renewed = False
        self._arm_triggers()
        # The host may have changed again since it was described.
        self._host_changed = not cpus <= parse_cpu_list(self._online_seen.decode())
        self._review_due_s = self._recheck_due_s = -math.inf

    def _read_holdings(self) -> None:
        before = self._sampler.holdings.cpus
        self._sampler.read_holdings(self._other_cpus())
        if (live := self._sampler.holdings.cpus) is not before:
            rows = zip(self._folders, before, live, strict=False)
            if any(now not in (then, self._sent_cpus.get(pool)) for pool, then, now in rows):
                # It may be the administrator's new list, which the loop must not write over.
                self._recheck_due_s = -math.inf

    def _recheck(self, now_s: float) -> None:
        host = self._host
        if self._online.read() != self._online_seen:
            self._host_changed = True
        if now_s >= self._recheck_due_s and not self._worker.writing:
            gaps = max(len(host.pools) / _POOLS_PER_RECHECK_GAP, 1)
            self._recheck_due_s = now_s + _RECHECK_GAP_S * gaps
            same_cpus = self._shareable_cpus() in (None, {cpu.id for cpu in host.cpus})
            self._host_changed |= not same_cpus or self._as_it_is_now(host) != host

    def _tell_of_barred(self, reasons: Mapping[str, str]) -> None:
        """Pools that must not be written to. Call it before `_watch`, so that each is told once."""
        known = {pool.name: pool.stood_down for pool in self._host.pools}
        for pool, why in reasons.items():
            if known.get(pool) != why:
                self._worker.tell(stood_down(pool, why))

    def _folder(self, pool: str) -> Path:
        if pool not in self._folders:
            raise DraError("its cgroup is gone")
        return self._folders[pool]

    def _note_host_change(self) -> None:
        """Safe from any thread. One that comes during `attach` is reported after it."""
        self._change_noted.set()
        self._worker.announce()

    def _arm_triggers(self) -> None:
        cpu_sources, memory_sources = self._sampler.pressure_sources()
        self._cpu_triggers.watch(cpu_sources if self._wants_cpu_triggers else {})
        self._memory_triggers.watch(memory_sources)
        self._signals = None

    def _reclaim(self, shrink: ShrinkMemory, cancelled: Callable[[], bool]) -> None:
        reclaim(self._folder(shrink.pool), shrink.limit_bytes, cancelled)
