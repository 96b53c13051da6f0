"""Solaris and illumos: CPUs move between processor sets, and memory as rcapd's caps."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace

from dra_daemon.backends.interface import (
    Change,
    Failure,
    Holdings,
    Host,
    MemorySample,
    Sample,
    SetCpus,
    SetMemoryLimit,
    ShrinkMemory,
    Wake,
    Write,
)
from dra_daemon.backends.notices import second_writer
from dra_daemon.backends.solaris import survey
from dra_daemon.backends.solaris.cap_writer import CapWriter, target_of
from dra_daemon.backends.solaris.caps import RCAP_SERVICE, Capped, Usage, read_usage
from dra_daemon.backends.solaris.commands import TIMEOUT_S, CommandError, Commands
from dra_daemon.backends.solaris.cpu_writer import CpuWriter
from dra_daemon.backends.solaris.load import LoadMeter, read_cpus
from dra_daemon.backends.solaris.psets import DEFAULT_PSET, Pset, read_psets
from dra_daemon.backends.undo import UndoRecord
from dra_daemon.backends.worker import Lane, Worker
from dra_daemon.config.schema import Config
from dra_daemon.errors import DraError, PolicyKeyError
from dra_daemon.events import Event

_REVIEW_GAP_S = 0.9
_MEMORY_GAP_S = 5.0
_RCAPD_SCAN_S = 15.0


class SolarisBackend:
    def __init__(
        self, state_dir: Path, timeout_s: float = TIMEOUT_S, memory_gap_s: float = _MEMORY_GAP_S
    ) -> None:
        self._state_dir, self._commands = state_dir, Commands(timeout_s)
        self._worker, self._memory_lane = Worker(self._apply), Lane("memory", threaded=True)
        self._memory_gap_s = memory_gap_s
        self._config = Config({})
        self._psets: Mapping[str, Pset] = {}
        self._pools: dict[str, str] = {}
        self._capped: dict[str, Capped] = {}
        self._attached_to: object = None
        self._observing: str | None = None
        self._holdings = Holdings((), ())
        self._complaints: dict[str, str] = {}
        self._host_changed = False
        self._time_s = self._review_due_s = self._memory_due_s = -math.inf

    def inspect(self, config: Config) -> Host:
        psets = self._read_psets()
        usage = read_usage(self._commands, survey.caps_of(config).values())
        survey.check(config, psets, usage)
        return self._describe(config, psets, usage, survey.reason_to_observe(self._commands))

    def attach(self, config: Config) -> Host:
        try:
            return self._attach(config)
        except DraError as error:
            if self._attached_to is None:
                raise
            # The loop asks again at its next look.
            self._complain("attach", error)
            self._host_changed = True
            return self._host

    def retake(self) -> None:
        for writer in (self._cpus, self._caps):
            writer.forget_rivals(writer.rivals)

    def now_s(self) -> float:
        return time.monotonic()

    def sample(self) -> Sample:
        progress, now_s = self._worker.progress(), time.monotonic()
        if now_s >= self._review_due_s:
            self._review_due_s = now_s + _REVIEW_GAP_S
            self._attempt("pools", self._review)
        elif progress.wrote and not progress.writing:
            self._attempt("pools", self._read_back)
        if self._capped and now_s >= self._memory_due_s:
            self._memory_due_s = math.inf
            self._memory_lane.put(self._review_memory)
        loads: dict[str, tuple[float, float]] = {}
        self._attempt("load", lambda: loads.update(self._meter.measure(self._psets)))
        usage = self._caps.usage
        measured = np.array(
            [
                pset in loads and (name not in self._capped or self._capped[name] in usage)
                for name, pset in self._pools.items()
            ],
            dtype=np.bool_,
        )
        rows = np.array([loads.get(pset, (0.0, 0.0)) for pset in self._pools.values()])
        busy, waiting = rows.reshape(-1, 2).T * measured
        elapsed_s, self._time_s = max(now_s - self._time_s, 1e-6), now_s
        return Sample(
            now_s,
            time.time(),
            elapsed_s,
            measured,
            busy,
            waiting,
            self._read_holdings(usage),
            self._memory(usage) if self._capped else None,
            progress.writing or self._worker.writing,
            progress.shrinking,
            progress.failures,
            progress.events,
            self._host_changed,
        )

    def submit(self, change: Change) -> None:
        self._worker.submit(change)

    def wait(self, deadline_s: float, on_cpu_pressure: bool, on_memory_pressure: bool) -> Wake:
        """Solaris signals no pressure."""
        return self._worker.wait(deadline_s)

    def interrupt(self) -> None:
        self._worker.interrupt()

    def restore(self, keep_cpus: bool = False) -> None:
        self._worker.cancel()
        try:
            self._worker.finish(self._caps.restore)
        finally:
            if not keep_cpus:
                self._worker.finish(self._cpus.restore)

    def close(self) -> None:
        self._worker.close()
        self._memory_lane.close(timeout_s=TIMEOUT_S)

    @cached_property
    def _undo(self) -> UndoRecord:
        boot = self._commands.kstat("unix:0:system_misc:boot_time").values()
        return UndoRecord(self._state_dir, "solaris", str(*boot), self._worker.tell)

    @cached_property
    def _cpus(self) -> CpuWriter:
        return CpuWriter(self._commands, self._undo, self._on_rival)

    @cached_property
    def _caps(self) -> CapWriter:
        return CapWriter(self._commands, self._undo, self._on_rival)

    @cached_property
    def _meter(self) -> LoadMeter:
        return LoadMeter(self._commands)

    @property
    def _stood_down(self) -> dict[str, str]:
        rivals = {**self._caps.rivals, **self._cpus.rivals} if self._pools else {}
        return {pool: rivals[target].why for pool, target in self._targets() if target in rivals}

    def _targets(self) -> list[tuple[str, str]]:
        return [*self._pools.items(), *((p, target_of(c)) for p, c in self._capped.items())]

    def _read_psets(self) -> dict[str, Pset]:
        try:
            return read_psets(self._commands)
        except CommandError as error:
            raise PolicyKeyError(
                ("backend",),
                f"{error}. `pset` targets need Solaris or illumos, with pools turned on by "
                "`pooladm -e`.",
            ) from error

    def _attach(self, config: Config) -> Host:
        psets, observing = self._read_psets(), survey.reason_to_observe(self._commands)
        pools = survey.psets_of(config, psets)
        capped = {name: cap for name, cap in survey.caps_of(config).items() if name in pools}
        live = {name for name in pools if config.writes_to(name) and not observing}
        live -= self._stood_down.keys()
        # A pool that has lost its cap to someone else keeps its CPUs until dra stops.
        psets_kept = {
            pools[name]
            for name in live | (self._stood_down.keys() & pools.keys())
            if config.pool(name).cpus and config.writes_to(name) and not observing
        }
        cpus, caps = self._cpus, self._caps

        def take_over() -> None:
            caps.take_over(list(capped.values()), [capped[name] for name in live & capped.keys()])
            cpus.take_over(psets_kept)

        self._worker.finish(take_over)
        psets = self._read_psets()
        host = self._describe(config, psets, caps.usage, observing)
        self._meter.measure(psets)
        self._config, self._psets, self._capped, self._host = config, psets, capped, host
        self._pools = survey.psets_of(config, psets)
        self._observing = observing
        self._attached_to = self._outline(psets)
        self._host_changed, self._time_s = False, time.monotonic()
        self._complaints.pop("attach", None)
        return host

    def _describe(
        self,
        config: Config,
        psets: Mapping[str, Pset],
        usage: Mapping[Capped, Usage],
        observing: str | None,
    ) -> Host:
        capped = survey.caps_of(config)
        pools = tuple(
            replace(
                facts,
                stood_down=self._stood_down.get(facts.name, facts.stood_down),
                memory_ceiling_bytes=self._caps.original_bytes(cap, usage[cap])
                if (cap := capped.get(facts.name)) and cap in usage
                else None,
            )
            for facts in survey.cpu_facts(config, psets)
        )
        lacks = []
        if not self._meter.has_run_queues:
            lacks.append(
                "kstat shows no run queues for processor sets, so dra goes by poolstat's "
                "one-minute load and reacts that slowly."
            )
        if capped and not self._commands.is_online(RCAP_SERVICE):
            lacks.append("rcapd is not running, so memory caps have no effect. Run `rcapadm -E`.")
        return Host(
            read_cpus(self._commands, survey.shareable_cpus(config, psets)),
            psutil.virtual_memory().total,
            pools,
            observing,
            tuple(lacks),
            _RCAPD_SCAN_S,
        )

    def _outline(self, psets: Mapping[str, Pset]) -> object:
        """What `Host` depends on, besides the policy."""
        config = self._config
        facts, cpus = survey.cpu_facts(config, psets), survey.shareable_cpus(config, psets)
        return facts, cpus, self._observing, set(self._caps.usage), set(self._stood_down)

    def _review(self) -> None:
        self._observing = survey.reason_to_observe(self._commands)
        self._read_back()

    def _read_back(self) -> None:
        psets = self._psets = read_psets(self._commands)
        if self._outline(psets) != self._attached_to:
            self._host_changed = True
        if self._worker.writing:
            return
        if self._cpus.has_drifted(psets) or (self._cpus.rivals and psets != self._cpus.psets):
            self._worker.run(lambda: self._attempt("pools", self._review_psets), True)

    def _review_psets(self) -> None:
        self._cpus.look_for_rivals()
        self._cpus.review_rivals()

    def _review_memory(self) -> None:
        self._attempt("memory", self._caps.refresh)
        self._caps.review_rivals()
        if self._caps.has_drifted() and not self._worker.writing:
            self._worker.run(lambda: self._attempt("memory", self._caps.look_for_rivals), True)
        self._memory_due_s = time.monotonic() + self._memory_gap_s

    def _read_holdings(self, usage: Mapping[Capped, Usage]) -> Holdings:
        online = {name: pset.online for name, pset in self._psets.items()}
        online[DEFAULT_PSET] -= self._cpus.unclaimed
        caps = {name: usage[c].cap_bytes for name, c in self._capped.items() if c in usage}
        holdings = Holdings(
            tuple(online.get(pset, frozenset()) for pset in self._pools.values()),
            tuple(map(caps.get, self._pools)),
        )
        if holdings != self._holdings:
            self._holdings = holdings
        return self._holdings

    def _memory(self, usage: Mapping[Capped, Usage]) -> MemorySample:
        """Solaris does not tell idle pages from used ones, so all count as needed."""
        rows = np.zeros((3, len(self._pools)))
        for row, name in enumerate(self._pools):
            if (capped := self._capped.get(name)) and (live := usage.get(capped)):
                paging = self._caps.paging_bytes_per_s.get(capped, 0.0)
                over = live.resident_bytes > (live.cap_bytes or math.inf)
                rows[:, row] = live.resident_bytes, paging, over or paging > 0
        resident, paged, stalled = rows
        return MemorySample(resident, resident, resident, paged, stalled)

    def _apply(self, writes: Sequence[Write]) -> Failure | None:
        """All CPUs move together and then all caps, since each step runs several commands."""
        moves = [write for write in writes if isinstance(write, SetCpus)]
        limits = [write for write in writes if isinstance(write, SetMemoryLimit | ShrinkMemory)]
        for write in writes:
            known = self._pools if write in moves else self._capped if write in limits else ()
            if write.pool in self._stood_down or write.pool not in known:
                return Failure(write, self._stood_down.get(write.pool, "it is not dra's to change"))
        for move in moves:
            pset = self._psets.get(self._pools[move.pool])
            if pset and not max(pset.min, 1) <= len(move.cpus | pset.offline) <= pset.max:
                return Failure(move, f"its pset must have from {pset.min} to {pset.max} CPUs")
        try:
            if moves:
                write = moves[-1]
                self._cpus.move({self._pools[move.pool]: move.cpus for move in moves})
            if limits:
                write = limits[-1]
                self._caps.set({self._capped[limit.pool]: limit.limit_bytes for limit in limits})
        except (OSError, DraError) as error:
            return Failure(write, str(error))
        return None

    def _on_rival(self, target: str, why: str | None) -> None:
        for pool in (pool for pool, own in self._targets() if own == target):
            self._worker.tell(second_writer(pool, why))
            self._host_changed = True
            self._worker.announce()

    def _attempt(self, topic: str, reading: Callable[[], object]) -> None:
        try:
            reading()
        except CommandError as error:
            self._complain(topic, error)
        else:
            self._complaints.pop(topic, None)

    def _complain(self, topic: str, error: DraError) -> None:
        """Once for as long as the same failure lasts."""
        if self._complaints.get(topic) != str(error):
            self._complaints[topic] = str(error)
            self._worker.tell(Event("read_failed", str(error), {"reading": topic}, "error"))
