"""Carry out the loop's writes, and keep dra's hold on units to what the policy allows."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dra_daemon.backends.interface import IDLE, Holdings, SetCpus, SetMemoryLimit, SetWeight, Write
from dra_daemon.backends.linux.cgroup import ancestry, effective_cpus
from dra_daemon.backends.linux.reclaim import safe_limit
from dra_daemon.backends.linux.weights import weight_text
from dra_daemon.backends.ownership import Finding
from dra_daemon.backends.systemd.other import Other
from dra_daemon.backends.systemd.plan import Plan
from dra_daemon.backends.systemd.properties import OwnedProperties
from dra_daemon.backends.systemd.setting import Setting
from dra_daemon.backends.systemd.tree import unit_of
from dra_daemon.backends.undo import CONTROLS, Control, Key
from dra_daemon.backends.worker import Worker
from dra_daemon.backends.writable import control_of
from dra_daemon.config.schema import OTHER
from dra_daemon.errors import DraError
from dra_daemon.units import format_cpu_list, parse_cpu_list

_RETRY_GAP_S = 2.0
_SWEEP_AFTER_S = 2.0
"""Time for systemd to unload a unit that has ended."""


class UnitWriter:
    """The loop's thread sets `plan` and calls the first five methods; the write lane, the rest."""

    def __init__(
        self,
        owned: OwnedProperties,
        other: Other,
        mount: Path,
        worker: Worker,
        note_host_change: Callable[[], None],
    ) -> None:
        self._owned, self._other, self.plan = owned, other, Plan()
        self._mount, self._worker, self._note_host_change = mount, worker, note_host_change
        self._tending = False
        self._audited: Holdings | None = None
        self._retry_due_s = self._sweep_due_s = math.inf
        self._report_due_s = -math.inf

    def adopt(self, plan: Plan) -> None:
        if self.plan.writable.split and not plan.writable.split:
            self._other.cpus = None
        self.plan, self._audited = plan, None
        # The loop no longer watches over these pools, and their restore may wait for the bus.
        self._owned.raises.lift(self._is_surplus)

    def review(self, pools: Iterable[str], holdings: Holdings) -> None:
        """Queue what upkeep is due. Call it with no write queued."""
        now_s = time.monotonic()
        if (raises := self._owned.raises.ahead()) and now_s >= self._report_due_s:
            # Until systemd has them, any lower limit that the loop sent would count as overtaken.
            self._worker.run(partial(self._report, raises), writing=True)
        if self._other.strays if self._retry_due_s == math.inf else now_s >= self._retry_due_s:
            self.tend_soon()
            self._audited = None
        if now_s >= self._sweep_due_s:
            self._sweep_due_s = math.inf
            self._worker.run(self._sweep)
        if holdings is not self._audited:
            self._audited = holdings
            if drifted := [p for row, p in enumerate(pools) if self._has_drifted(p, holdings, row)]:
                # The loop must not write over a value before it is known whose it is.
                self._worker.run(partial(self._audit_pools, drifted), writing=True)

    def tend_soon(self) -> None:
        other = self._other
        if (self._owned.claims or other.cpus or other.weight) and not self._tending:
            self._tending = True
            self._worker.run(self._tend)

    def sweep_soon(self) -> None:
        self._sweep_due_s = min(self._sweep_due_s, time.monotonic() + _SWEEP_AFTER_S)

    def rescue(self, write: SetMemoryLimit) -> None:
        place = self.plan.places.get(write.pool)
        if place and place.folder and not self._is_surplus(limit := Setting(place.unit, "memory")):
            self._owned.raises.raise_now(limit, place.folder, str(write.limit_bytes))

    def take_up(self, new_pools: Iterable[str]) -> None:
        """Begin under a new plan, or where an earlier dra left off."""
        plan = self.plan
        with self._trying_again_later():
            # What was set while no dra was watching is no rival's value, but the new original.
            for place in (plan.places[pool] for pool in new_pools if pool in plan.places):
                for control in CONTROLS:
                    self._owned.audit((place.unit, control), contest=False)
        if plan.confines_other and plan.writable.split and self._other.cpus is None:
            self._other.cpus = self._other_as_left()
        self._tend()

    def apply(self, write: Write) -> None:
        plan = self.plan
        if isinstance(write, SetCpus) and not write.cpus:
            raise DraError("an empty CPU list would mean every CPU")
        if write.pool != OTHER:
            self._apply_to_pool(write)
        elif isinstance(write, SetCpus) and plan.confines_other:
            self._other.confine(write.cpus, fence=not plan.writable.split)
        elif isinstance(write, SetWeight) and plan.weighs_other and write.weight != IDLE:
            self._other.weigh(write.weight)
        else:
            raise DraError("the policy does not let dra write that")

    def restore(self, keep_cpus: bool) -> None:
        self._other.cpus = self._other.weight = None
        self._owned.restore(keep_cpus)

    def _apply_to_pool(self, write: Write) -> None:
        setting, folder = self._cleared_for_writing(write.pool, control_of(write))
        split = self.plan.writable.split
        if isinstance(write, SetCpus):
            value = format_cpu_list(write.cpus)
        elif isinstance(write, SetWeight):
            value = weight_text(write.weight)
        elif not self._owned.raises.raised_past(setting, value := str(write.limit_bytes)):
            value = str(safe_limit(folder, write))
        if cause := self._owned.write({setting: (folder, value)}, fence=not split).get(setting):
            raise DraError(cause)
        if isinstance(write, SetCpus):
            self._other.open_way(ancestry(self._mount, folder)[-2:0:-1] if split else ())
            if (live := effective_cpus(self._mount, folder)) != write.cpus:
                raise DraError(f"it was given CPUs {value}, but runs on {format_cpu_list(live)}")

    def _cleared_for_writing(self, pool: str, control: Control) -> tuple[Setting, Path]:
        place = self.plan.places.get(pool)
        if place is None or (place.unit, control) not in self.plan.writable.keys:
            raise DraError("the policy does not let dra write that")
        self._audit(Setting(place.unit, control))
        if why := self._owned.why_left_alone(place.unit):
            raise DraError(why)
        if place.folder is None or not place.folder.is_dir():
            raise DraError(f"{place.unit} has stopped")
        return Setting(place.unit, control), place.folder

    def _tend(self) -> None:
        """Set what has arrived, and give back what the policy no longer covers."""
        self._tending, self._retry_due_s = False, math.inf
        plan, other = self.plan, self._other
        other.cpus = other.cpus if plan.confines_other else None
        other.weight = other.weight if plan.weighs_other else None
        other.forget_absent()
        with self._trying_again_later():
            if other.cpus:
                other.confine(other.cpus, fence=not plan.writable.split)
            if other.weight:
                other.weigh(other.weight)
        self._release(self._is_surplus, tidy=True)

    def _release(self, wanted: Callable[[Key], bool], tidy: bool = False) -> None:
        if any(map(wanted, self._owned.claims)):
            with self._trying_again_later():
                self._owned.release(wanted)
            # A job of its own, since it takes seconds and `attach` waits for this one.
            self._worker.run(partial(self._reload, tidy))

    def _reload(self, tidy: bool) -> None:
        with self._trying_again_later():
            self._owned.reload(only_for_values=not tidy)

    def _sweep(self) -> None:
        with self._trying_again_later():
            self._owned.forget_ended(keep=self.plan.pools)

    def _report(self, raises: Mapping[Setting, tuple[Path, str]]) -> None:
        """Tell systemd of rescues whose own calls have failed."""
        with self._trying_again_later():
            for setting in raises:
                self._audit(setting)
            still = self._owned.raises.ahead()
            if failed := self._owned.write({s: raises[s] for s in raises.keys() & still}):
                raise DraError("; ".join(failed.values()))
        self._report_due_s = time.monotonic() + _RETRY_GAP_S

    def _has_drifted(self, pool: str, holdings: Holdings, row: int) -> bool:
        unit, weight = self.plan.places[pool].unit, holdings.weight(row)
        live: dict[Control, str | None] = {
            "cpu": format_cpu_list(holdings.cpus[row]),
            "memory": str(holdings.memory_limit_bytes[row]),
            "weight": None if weight is None else weight_text(weight),
        }
        claims = ((self._owned.claims.get((unit, control)), live[control]) for control in live)
        return any(claim and claim.value and claim.value != value for claim, value in claims)

    def _audit_pools(self, pools: Iterable[str]) -> None:
        places = self.plan.places
        with self._trying_again_later():
            for unit in (places[pool].unit for pool in pools if pool in places):
                for control in CONTROLS:
                    self._audit(Setting(unit, control))
        self._worker.announce()

    def _audit(self, setting: Setting) -> None:
        """What a daemon-reload has undone needs no repair here: the loop sees the drift."""
        finding = self._owned.audit(setting)
        if finding is Finding.TAKEN:
            self._release(self._is_surplus)
        elif finding is Finding.RELOADED:
            if setting.resource == "cpu" and not self.plan.writable.split:
                # A fence stays within the administrator's new list, which shows only without it.
                self._release(lambda key: key == setting)
                self._worker.run(self._note_host_change, writing=True)
            elif setting.resource == "memory":
                self._note_host_change()  # The administrator may have set a new ceiling.

    def _is_surplus(self, key: Key) -> bool:
        claim = self._owned.claims.get(key)
        return claim is not None and self.plan.is_surplus(claim, key[0] in self._owned.rivals)

    def _other_as_left(self) -> frozenset[int] | None:
        def cpus_of(units: Iterable[str]) -> frozenset[int]:
            claims = (self._owned.claims.get((unit, "cpu")) for unit in units)
            return parse_cpu_list(" ".join(c.value or "" for c in claims if c and not c.fence))

        pools = cpus_of(place.unit for place in self.plan.places.values() if place.folder)
        siblings = cpus_of(map(unit_of, self._other.layout.siblings))
        return self._other.shared & siblings - pools or None

    @contextmanager
    def _trying_again_later(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._retry_due_s = time.monotonic() + _RETRY_GAP_S
            self._worker.tell_upkeep_failed(error)
