"""Carry out the loop's writes, and keep dra's hold on units to what the policy allows."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from msgspec import Struct

from dra_daemon.backends.interface import IDLE, Holdings, SetCpus, SetMemoryLimit, SetWeight, Write
from dra_daemon.backends.linux.cgroup import ancestry, effective_cpus
from dra_daemon.backends.linux.reclaim import safe_limit
from dra_daemon.backends.systemd.claims import Claims, Finding
from dra_daemon.backends.systemd.other import Other
from dra_daemon.backends.systemd.setting import Setting, weight_text
from dra_daemon.backends.systemd.tree import unit_of
from dra_daemon.backends.systemd.units import Place
from dra_daemon.backends.undo import Control
from dra_daemon.backends.worker import Worker, cause_of
from dra_daemon.backends.writable import CONTROLS, control_of, is_split, writable_controls
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.units import format_cpu_list, parse_cpu_list

_RETRY_GAP_S = 2.0


class Plan(Struct, frozen=True):
    places: Mapping[str, Place] = {}
    units: frozenset[str] = frozenset()
    around_units: frozenset[str] = frozenset()
    """The slices that hold pools."""
    writable: frozenset[Setting] = frozenset()
    confines_other: bool = False
    weighs_other: bool = False
    split: bool = False
    """Some pool is exclusive. Otherwise every CPU list is a fence."""

    @classmethod
    def of(cls, config: Config, places: Mapping[str, Place]) -> "Plan":
        return cls(
            places,
            frozenset(place.unit for place in places.values()),
            frozenset(outer for place in places.values() for outer in place.slices),
            frozenset(
                Setting(at.unit, kind)
                for name, at in places.items()
                for kind in writable_controls(config, name)
            ),
            config.writes_to(OTHER),
            OTHER in config.pools and "weight" in writable_controls(config, OTHER),
            is_split(config),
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

    def drifted(self, pools: Iterable[str], holdings: Holdings) -> Iterator[str]:
        for row, pool in enumerate(pools):
            unit, weight = self.plan.places[pool].unit, holdings.weight(row)
            live: dict[Control, str | None] = {
                "cpu": format_cpu_list(holdings.cpus[row]),
                "memory": str(holdings.memory_limit_bytes[row]),
                "weight": None if weight is None else weight_text(weight),
            }
            notes = ((self.claims.notes.get(Setting(unit, kind)), live[kind]) for kind in live)
            if any(note and note.value and note.value != value for note, value in notes):
                yield pool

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
                for resource in CONTROLS:
                    self.claims.audit(Setting(place.unit, resource), place.folder)
        if plan.confines_other and self.other.cpus is None:
            self.other.cpus = self._other_as_left()
        self._tend()

    def apply(self, write: Write) -> None:
        if isinstance(write, SetCpus) and not write.cpus:
            raise DraError("an empty CPU list would mean every CPU")
        if write.pool == OTHER and isinstance(write, SetCpus) and self.plan.confines_other:
            return self.other.confine(write.cpus, fence=not self.plan.split)
        if write.pool == OTHER and isinstance(write, SetWeight) and self.plan.weighs_other:
            if write.weight == IDLE:
                raise DraError("the system's own services cannot be put in the idle class")
            return self.other.weigh(write.weight)
        setting, folder = self._cleared_for_writing(write.pool, control_of(write))
        if isinstance(write, SetCpus):
            value = format_cpu_list(write.cpus)
        elif isinstance(write, SetWeight):
            value = weight_text(write.weight)
        elif not self.claims.notebook.raised_past(setting, value := str(write.limit_bytes)):
            value = str(safe_limit(folder, write))
        if cause := self.claims.write({setting: (folder, value)}, not self.plan.split).get(setting):
            raise DraError(cause)
        if isinstance(write, SetCpus):
            if self.plan.split:
                self.other.open_way(ancestry(self._mount, folder)[-2:0:-1])
            if (live := effective_cpus(self._mount, folder)) != write.cpus:
                raise DraError(f"it was given CPUs {value}, but runs on {format_cpu_list(live)}")
        return None

    def audit(self, pools: Iterable[str]) -> None:
        with self._trying_again_later():
            for pool in pools:
                for resource in CONTROLS:
                    self._audit(pool, resource)
        self._worker.announce()

    def restore(self, keep_cpus: bool) -> None:
        def unsafe_unattended(setting: Setting) -> bool:
            return setting.resource == "memory" or self.claims.notebook.is_idle(setting)

        self.other.cpus = self.other.weight = None
        # A reload after every crash would also reset the count by which systemd gives up.
        self.claims.release(unsafe_unattended if keep_cpus else lambda _: True, not keep_cpus)

    def _tend(self) -> None:
        """Confine what has arrived, and give back what the policy no longer covers."""
        self._tending, self._retry_due_s = False, math.inf
        if not self.plan.confines_other:
            self.other.cpus = None
        if not self.plan.weighs_other:
            self.other.weight = None
        with self._trying_again_later():
            if self.other.cpus:
                self.other.confine(self.other.cpus, fence=not self.plan.split)
            if self.other.weight:
                self.other.weigh(self.other.weight)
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

    def _cleared_for_writing(self, pool: str, resource: Control) -> tuple[Setting, Path]:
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

    def _audit(self, pool: str, resource: Control) -> None:
        """What a daemon-reload has undone needs no repair here: the loop sees the drift."""
        place = self.plan.places.get(pool)
        if place is None or place.unit in self.ceded:
            return
        setting = Setting(place.unit, resource)
        finding = self.claims.audit(setting, place.folder)
        if finding is Finding.TAKEN:
            self.ceded[place.unit] = why = f"somebody else has set {setting.name} of {place.unit}"
            self._stand_down(pool, why)
            # The loop no longer watches over the pool, so no limit or weight of dra's may stay.
            with self._trying_again_later():
                self.claims.release(
                    lambda s: s.unit == place.unit and self._is_surplus(s), reload=False
                )
        elif finding is Finding.RELOADED and resource == "memory":
            self._note_host_change()  # The administrator may have set a new ceiling.

    def _is_surplus(self, setting: Setting) -> bool:
        plan = self.plan
        note = self.claims.notes.get(setting)
        if setting.resource == "cpu" and note and not (plan.split or note.fence):
            return True  # Left from a split. The heaviest pool would stay in it for ever.
        if setting.unit in plan.units or setting.resource == "memory" or note is None:
            ceded = setting.unit in self.ceded and (setting.resource != "cpu" or not plan.split)
            return ceded or setting not in plan.writable
        parent = unit_of(Path(note.original.values["cgroup"]).parent)
        if parent != "" and parent not in plan.around_units:
            return True
        if setting.resource == "weight":
            return not plan.weighs_other or setting.unit in plan.around_units
        return not plan.confines_other or (setting.unit in plan.around_units and not plan.split)

    def _other_as_left(self) -> frozenset[int] | None:
        def cpus_of(units: Iterable[str]) -> frozenset[int]:
            notes = (self.claims.notes.get(Setting(unit, "cpu")) for unit in units)
            return parse_cpu_list(" ".join(note.value or "" for note in notes if note))

        if not self.plan.split:
            return None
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
