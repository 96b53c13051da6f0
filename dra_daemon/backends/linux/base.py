"""The half of a cgroup v2 backend that measures and waits. Subclasses find pools and write."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from dra_daemon.backends.interface import Change, Host, Sample, ShrinkMemory, Wake, Write
from dra_daemon.backends.linux.files import KeptFile, Roots, read_once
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


class CgroupV2Backend(ABC):
    name: str

    def __init__(self, state_dir: Path, roots: Roots | None = None) -> None:
        self._state_dir, self._roots = state_dir, roots or Roots()
        self._worker = Worker(one_by_one(self._apply), self._reclaim)
        self._sampler = Sampler(self._roots)
        self._cpu_triggers, self._memory_triggers = Triggers(), Triggers()
        self._online = KeptFile(self._roots.sysfs / "devices/system/cpu/online")
        self._online_seen = b""
        self._memory_bytes = 0
        self._folders: dict[str, Path] = {}
        self._stood_down: dict[str, str] = {}
        self._host_changed = False
        self._review_due_s = -math.inf
        self._listening = (False, False)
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

    def now_s(self) -> float:
        return time.monotonic()

    def sample(self) -> Sample:
        sampler, progress, now_s = self._sampler, self._worker.progress(), time.monotonic()
        if progress.wrote or now_s >= self._review_due_s:
            self._review_due_s = now_s + _REVIEW_GAP_S
            sampler.read_holdings(self._other_cpus())
            self._review()
            if self._online.read() != self._online_seen:
                self._host_changed = True
        reading = sampler.measure(now_s)
        if sampler.renewed:
            self._arm_triggers()
            sampler.read_holdings(self._other_cpus())
            self._review()
        # Balloon drivers change the total all the time, by a little.
        resized = abs(sampler.host_memory_bytes - self._memory_bytes) >= 64 * MIB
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
        self._worker.submit(change)

    def wait(self, deadline_s: float, on_cpu_pressure: bool, on_memory_pressure: bool) -> Wake:
        wanted = (on_cpu_pressure, on_memory_pressure)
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
        return UndoRecord(self._state_dir, self.name, self._roots.boot_id(), self._worker.tell)

    def _watch(
        self, host: Host, targets: Sequence[Target], tops: Sequence[Path] | None = None
    ) -> None:
        self._online_seen, self._memory_bytes = self._online.read(), host.memory_bytes
        self._folders = {target.name: target.folder for target in targets}
        cpus = frozenset(cpu.id for cpu in host.cpus)
        self._sampler.watch(targets, cpus, time.monotonic(), tops)
        self._sampler.read_holdings(self._other_cpus())
        self._arm_triggers()
        self._host_changed, self._review_due_s = False, -math.inf
        # The host may have changed again since it was described.
        isolated = read_once(self._roots.sysfs / "devices/system/cpu/isolated")
        usable = parse_cpu_list(self._online_seen.decode()) - parse_cpu_list(isolated.decode())
        # Without `other`, only the CPUs of the pools' parents are shared, and `_review` has those.
        replugged = not cpus <= usable if tops is None else cpus != usable
        if replugged or any(
            pool.name in self._stood_down and not pool.stood_down for pool in host.pools
        ):
            self._host_changed = True

    def _folder(self, pool: str) -> Path:
        """The cgroup to write to, unless dra must not."""
        if pool in self._stood_down:
            raise DraError(self._stood_down[pool])
        if pool not in self._folders:
            raise DraError("its cgroup is gone")
        return self._folders[pool]

    def _stand_down(self, pool: str, why: str) -> None:
        """Leave a pool to another writer. Safe from any thread."""
        self._stood_down[pool] = why
        self._worker.tell(stood_down(pool, why))
        self._note_host_change()

    def _note_host_change(self) -> None:
        self._host_changed = True
        self._worker.announce()

    def _arm_triggers(self) -> None:
        cpu_sources, memory_sources = self._sampler.pressure_sources()
        self._cpu_triggers.watch(cpu_sources)
        self._memory_triggers.watch(memory_sources)
        self._signals, self._sampler.renewed = None, False

    def _reclaim(self, shrink: ShrinkMemory, cancelled: Callable[[], bool]) -> None:
        reclaim(self._folder(shrink.pool), shrink.limit_bytes, cancelled)
