"""The simulated host's live settings, and the writes on their way to them."""

from collections import deque
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import (
    DEFAULT_WEIGHT,
    Change,
    Failure,
    Holdings,
    SetCpus,
    SetMemoryLimit,
    SetWeight,
    ShrinkMemory,
    Write,
)
from dra_sim.workload import WorkloadModel


class Fault(Struct, frozen=True):
    """What goes wrong with one write."""

    delay_s: float = 0.0
    """It lands this late, and later writes wait behind it."""
    refusal: str | None = None
    """It fails with this cause."""
    instead: Write | None = None
    """This lands in its place, refused or not: a write half applied."""


Faults: TypeAlias = Callable[[Write], Fault | None]
Kind: TypeAlias = Literal["cpus", "weight", "memory"]


class _Pending(Struct, frozen=True):
    due_step: int
    change: Change
    write: Write
    fault: Fault


class Settings:
    def __init__(
        self,
        model: WorkloadModel,
        first: Holdings,
        delay_s: float,
        faults: Faults | None,
        on_write: Callable[[Write], None],
    ) -> None:
        self.cpus = list(first.cpus)
        self.weights = [DEFAULT_WEIGHT] * len(model.pools)
        self.memory_limit_bytes = list(first.memory_limit_bytes)
        self.rows = {name: row for row, name in enumerate(model.pools)}
        self.gone: set[str] = set()
        self.writes: deque[_Pending] = deque()
        self.shrinks: dict[str, _Pending] = {}
        self.failures: list[Failure] = []
        self.has_news = False
        """A write failed or a shrink ended since the last sample."""
        self._model, self._first, self._delay_s = model, first, delay_s
        self._faults, self._on_write = faults, on_write
        self._written: set[tuple[str, Kind]] = set()

    def submit(self, change: Change, step: int) -> None:
        due_step = max(step + self._steps(self._delay_s), self.last_due_step)
        for write in change.writes:
            fault = self._fault(write)
            due_step += self._steps(fault.delay_s)
            self.writes.append(_Pending(due_step, change, write, fault))
        self.land(step)
        for shrink in change.shrinks:
            fault = self._fault(shrink)
            due_step = step + self._steps(self._delay_s + fault.delay_s)
            self.shrinks[shrink.pool] = _Pending(due_step, change, shrink, fault)
        self._end_shrinks(step)

    @property
    def last_due_step(self) -> int:
        return self.writes[-1].due_step if self.writes else 0

    def land(self, step: int) -> None:
        while self.writes and self.writes[0].due_step <= step:
            pending = self.writes.popleft()
            if isinstance(pending.write, SetMemoryLimit):
                self.shrinks.pop(pending.write.pool, None)
            if not self._try(pending.write, pending.fault):
                while self.writes and self.writes[0].change is pending.change:
                    self.writes.popleft()
        self._end_shrinks(step)

    def reclaim_to_bytes(self, step: int) -> Floats:
        targets = np.full(len(self.rows), np.inf)
        for pool, pending in self.shrinks.items():
            if pending.due_step <= step and isinstance(pending.write, ShrinkMemory):
                targets[self.rows[pool]] = pending.write.limit_bytes
        return targets

    def apply(self, write: Write) -> None:
        if isinstance(write, SetCpus):
            self.cpus[self.rows[write.pool]] = write.cpus
        elif isinstance(write, SetWeight):
            self.weights[self.rows[write.pool]] = write.weight
        else:
            self.memory_limit_bytes[self.rows[write.pool]] = write.limit_bytes
        self._on_write(write)

    def restore(self, wanted: Callable[[str, Kind], bool]) -> None:
        """`wanted` is asked about each setting that dra wrote, by pool and kind."""
        self.writes = deque(p for p in self.writes if not wanted(*_setting(p.write)))
        self.shrinks = {pool: p for pool, p in self.shrinks.items() if not wanted(pool, "memory")}
        for pool, kind in [setting for setting in self._written if wanted(*setting)]:
            self._written.remove((pool, kind))
            row = self.rows[pool]
            if kind == "cpus":
                self.cpus[row] = self._first.cpus[row]
            elif kind == "weight":
                self.weights[row] = DEFAULT_WEIGHT
            else:
                self.memory_limit_bytes[row] = self._first.memory_limit_bytes[row]

    def _end_shrinks(self, step: int) -> None:
        due = [pending for pending in self.shrinks.values() if pending.due_step <= step]
        levels = self._model.memory_levels() if due else None
        for pending in due:
            write, fault = pending.write, pending.fault
            assert isinstance(write, ShrinkMemory)
            row = self.rows[write.pool]
            stands = not (fault.refusal or write.pool in self.gone)
            if stands and levels and levels.used_bytes[row] > write.limit_bytes:
                if levels.used_bytes[row] > levels.unreclaimable_bytes[row]:
                    continue
                fault = Fault(refusal="too little memory could be reclaimed")
            del self.shrinks[write.pool]
            self.has_news = True
            self._try(write, fault)

    def _try(self, write: Write, fault: Fault) -> bool:
        refusal, landing = fault.refusal, fault.instead or (None if fault.refusal else write)
        if write.pool in self.gone:
            refusal, landing = "the pool no longer exists", None
        elif isinstance(write, SetCpus) and not write.cpus:
            refusal, landing = "a pool cannot be left with no CPUs", None
        if landing:
            self._written.add(_setting(landing))
            self.apply(landing)
        if refusal:
            self.failures.append(Failure(write, refusal))
            self.has_news = True
        return not refusal

    def _fault(self, write: Write) -> Fault:
        return (self._faults and self._faults(write)) or _NO_FAULT

    def _steps(self, seconds: float) -> int:
        return round(seconds / self._model.step_s)


_NO_FAULT = Fault()


def _setting(write: Write) -> tuple[str, Kind]:
    if isinstance(write, SetWeight):
        return write.pool, "weight"
    return write.pool, "cpus" if isinstance(write, SetCpus) else "memory"
