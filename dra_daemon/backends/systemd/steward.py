"""Carry out the loop's writes, and keep dra's hold on units to what the policy allows."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct

from dra_daemon.backends.interface import SetCpus, SetMemoryLimit, Write
from dra_daemon.backends.linux.cgroup import ancestry, effective_cpus
from dra_daemon.backends.linux.reclaim import safe_limit
from dra_daemon.backends.systemd.claims import Claims, Finding
from dra_daemon.backends.systemd.other import Other
from dra_daemon.backends.systemd.setting import Setting
from dra_daemon.backends.systemd.tree import unit_of
from dra_daemon.backends.systemd.units import Place
from dra_daemon.backends.worker import Worker, cause_of
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.errors import DraError
from dra_daemon.events import Event, Resource
from dra_daemon.units import format_cpu_list, parse_cpu_list

_RESOURCES: tuple[Resource, ...] = ("cpu", "memory")
_RETRY_GAP_S = 2.0


class Plan(Struct, frozen=True):
    places: Mapping[str, Place] = {}
    units: frozenset[str] = frozenset()
    around_units: frozenset[str] = frozenset()
    """The slices that hold pools."""
    writable: frozenset[Setting] = frozenset()
    confines_other: bool = False

    @classmethod
    def of(cls, config: Config, places: Mapping[str, Place]) -> "Plan":
        def managed(name: str) -> Iterator[Resource]:
            pool = config.pools[name]
            for resource, limits in zip(_RESOURCES, (pool.cpus, pool.memory), strict=True):
                if limits and config.writes_to(name):
                    yield resource

        return cls(
            places,
            frozenset(place.unit for place in places.values()),
            frozenset(outer for place in places.values() for outer in place.slices),
            frozenset(
                Setting(at.unit, kind) for name, at in places.items() for kind in managed(name)
            ),
            config.writes_to(OTHER),
        )


class Steward:
    """The loop's thread sets `plan` and calls the first six methods; the write lane, the rest."""

    def __init__(
        self,
        claims: Claims,
        other: Other,
        mount: Path,
        worker: Worker,
        stand_down: Callable[[str, str], None],
        note_host_change: Callable[[], None],
    ) -> None:
        self.claims, self.other, self.plan = claims, other, Plan()
        self._mount, self._worker = mount, worker
        self._stand_down, self._note_host_change = stand_down, note_host_change
        self.ceded: dict[str, str] = {}
        """Units left to another writer, each with the reason."""
        self._tending = False
        self._retry_due_s = math.inf
        self._report_due_s = -math.inf

    def has_drifted(self, pool: str, cpus: frozenset[int], limit_bytes: int | None) -> bool:
        unit, notes = self.plan.places[pool].unit, self.claims.notes
        cpu, memory = notes.get(Setting(unit, "cpu")), notes.get(Setting(unit, "memory"))
        return bool(
            (cpu and cpu.value and parse_cpu_list(cpu.value) != cpus)
            or (memory and memory.value and memory.value != str(limit_bytes))
        )

    def needs_tending(self) -> bool:
        if self._retry_due_s == math.inf:
            return self.other.strays
        return time.monotonic() >= self._retry_due_s

    def tend_soon(self) -> None:
        if self.claims.notes and not self._tending:
            self._tending = True
            self._worker.run(self._tend)

    def rescue(self, write: SetMemoryLimit) -> None:
        place = self.plan.places.get(write.pool)
        if place and place.folder and not self._is_surplus(limit := Setting(place.unit, "memory")):
            self.claims.notebook.raise_now(limit, place.folder, str(write.limit_bytes))

    def report_soon(self) -> None:
        """Tell systemd of rescues whose own calls have failed. Call it with no write queued."""
        if (raises := self.claims.notebook.ahead()) and time.monotonic() >= self._report_due_s:
            # Until systemd has them, any lower limit that the loop sent would count as overtaken.
            self._worker.run(partial(self._report, raises), writing=True)

    def lift_surplus(self) -> None:
        """The loop no longer watches over these pools, and their restore may wait for the bus."""
        self.claims.notebook.lift(self._is_surplus)

    def take_up(self, new_pools: Iterable[str]) -> None:
        """Begin under a new plan, or where an earlier dra left off."""
        plan = self.plan
        with self._trying_again_later():
            # What was set while no dra was watching is no rival's value, but the new original.
            for place in (plan.places[pool] for pool in new_pools if pool in plan.places):
                for resource in _RESOURCES:
                    self.claims.audit(Setting(place.unit, resource), place.folder)
        if plan.confines_other and self.other.cpus is None:
            self.other.cpus = self._other_as_left()
        self._tend()

    def apply(self, write: Write) -> None:
        if isinstance(write, SetCpus) and not write.cpus:
            raise DraError("an empty CPU list would mean every CPU")
        if write.pool == OTHER and isinstance(write, SetCpus) and self.plan.confines_other:
            self.other.confine(write.cpus)
            return
        resource: Resource = "cpu" if isinstance(write, SetCpus) else "memory"
        setting, folder = self._cleared_for_writing(write.pool, resource)
        if isinstance(write, SetCpus):
            value = format_cpu_list(write.cpus)
        elif not self.claims.notebook.raised_past(setting, value := str(write.limit_bytes)):
            value = str(safe_limit(folder, write))
        if cause := self.claims.write({setting: (folder, value)}).get(setting):
            raise DraError(cause)
        if isinstance(write, SetCpus):
            self.other.open_way(ancestry(self._mount, folder)[-2:0:-1])
            if (live := effective_cpus(self._mount, folder)) != write.cpus:
                raise DraError(f"it was given CPUs {value}, but runs on {format_cpu_list(live)}")

    def audit(self, pools: Iterable[str]) -> None:
        with self._trying_again_later():
            for pool in pools:
                for resource in _RESOURCES:
                    self._audit(pool, resource)
        self._worker.announce()

    def restore(self, keep_cpus: bool) -> None:
        self.other.cpus = None
        # A reload after every crash would also reset the count by which systemd gives up.
        self.claims.release(lambda s: s.resource == "memory" or not keep_cpus, reload=not keep_cpus)

    def _tend(self) -> None:
        """Confine what has arrived, and give back what the policy no longer covers."""
        self._tending, self._retry_due_s = False, math.inf
        if not self.plan.confines_other:
            self.other.cpus = None
        with self._trying_again_later():
            if self.other.cpus:
                self.other.confine(self.other.cpus)
        with self._trying_again_later():
            if any(map(self._is_surplus, self.claims.notes)):
                self.claims.release(self._is_surplus)

    def _report(self, raises: Mapping[Setting, tuple[Path, str]]) -> None:
        with self._trying_again_later():
            for pool, place in self.plan.places.items():
                if Setting(place.unit, "memory") in raises:
                    self._audit(pool, "memory")
            still = self.claims.notebook.ahead()
            if failed := self.claims.write({s: raises[s] for s in raises.keys() & still}):
                raise DraError("; ".join(failed.values()))
        self._report_due_s = time.monotonic() + _RETRY_GAP_S

    def _cleared_for_writing(self, pool: str, resource: Resource) -> tuple[Setting, Path]:
        plan = self.plan
        place = plan.places.get(pool)
        if place is None or Setting(place.unit, resource) not in plan.writable:
            raise DraError("the policy does not let dra write that")
        self._audit(pool, resource)
        if place.unit in self.ceded:
            raise DraError(self.ceded[place.unit])
        if place.folder is None or not place.folder.is_dir():
            raise DraError(f"{place.unit} has stopped")
        return Setting(place.unit, resource), place.folder

    def _audit(self, pool: str, resource: Resource) -> None:
        """What a daemon-reload has undone needs no repair here: the loop sees the drift."""
        place = self.plan.places.get(pool)
        if place is None or place.unit in self.ceded:
            return
        setting, memory = Setting(place.unit, resource), Setting(place.unit, "memory")
        finding = self.claims.audit(setting, place.folder)
        if finding is Finding.TAKEN:
            self.ceded[place.unit] = why = f"somebody else has set {setting.name} of {place.unit}"
            self._stand_down(pool, why)
            # The loop no longer watches over the pool, so no limit of dra's may stay on it.
            with self._trying_again_later():
                self.claims.release(lambda claimed: claimed == memory, reload=False)
        elif finding is Finding.RELOADED and resource == "memory":
            self._note_host_change()  # The administrator may have set a new ceiling.

    def _is_surplus(self, setting: Setting) -> bool:
        plan = self.plan
        if setting.resource == "memory":
            return setting not in plan.writable or setting.unit in self.ceded
        if setting.unit in plan.units:
            return setting not in plan.writable
        parent = unit_of(Path(self.claims.notes[setting].original.values["cgroup"]).parent)
        return not plan.confines_other or (parent != "" and parent not in plan.around_units)

    def _other_as_left(self) -> frozenset[int] | None:
        def cpus_of(units: Iterable[str]) -> frozenset[int]:
            notes = (self.claims.notes.get(Setting(unit, "cpu")) for unit in units)
            return parse_cpu_list(" ".join(note.value or "" for note in notes if note))

        pools = cpus_of(place.unit for place in self.plan.places.values() if place.folder)
        return self.other.shared & cpus_of(map(unit_of, self.other.layout.siblings)) - pools or None

    @contextmanager
    def _trying_again_later(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._retry_due_s = time.monotonic() + _RETRY_GAP_S
            cause = cause_of(error)
            message = f"could not update units, and will try again: {cause}"
            self._worker.tell(Event("upkeep_failed", message, {"cause": cause}, "warning"))
