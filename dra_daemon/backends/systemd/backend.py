"""The systemd backend: which units dra may write to, and keeping up as they come and go."""

import select
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.interface import (
    Change,
    Host,
    PoolFacts,
    Sample,
    SetMemoryLimit,
    Wake,
    Write,
)
from dra_daemon.backends.linux.base import CgroupV2Backend
from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.backends.linux.host import describe_host
from dra_daemon.backends.linux.pinning import Pinning
from dra_daemon.backends.linux.sampler import Target
from dra_daemon.backends.linux.topology import shareable_cpus
from dra_daemon.backends.notices import second_writer
from dra_daemon.backends.systemd.bus import Bus, BusError
from dra_daemon.backends.systemd.facts import Answers, Facts
from dra_daemon.backends.systemd.needs import ask_needs, deadline_needs
from dra_daemon.backends.systemd.other import Other, unconfined
from dra_daemon.backends.systemd.plan import Plan
from dra_daemon.backends.systemd.properties import OwnedProperties
from dra_daemon.backends.systemd.starts import Starts
from dra_daemon.backends.systemd.tree import CgroupWatcher, Layout, running_units, survey
from dra_daemon.backends.systemd.units import (
    Enquirer,
    Place,
    ask_version,
    check,
    clashes,
    locate,
    not_units,
)
from dra_daemon.backends.systemd.writer import UnitWriter
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.errors import PolicyKeyError
from dra_daemon.events import Event

_ATTACH_PATIENCE_S = 8.0
"""Well inside the watchdog's period. What is unfinished by then goes on in the background."""
_WRITE_TIMEOUT_S = 10.0
_RESTORE_PATIENCE_S = 15.0
_SURVEY_GAP_S = 10.0


class SystemdBackend(CgroupV2Backend):
    name = "systemd"

    def __init__(
        self, state_dir: Path, roots: Roots | None = None, connect: Callable[[float], Bus] = Bus
    ) -> None:
        """`connect` is given the timeout of each reply."""
        super().__init__(state_dir, roots)
        self._connect, self._enquirer = connect, Enquirer(connect, self._is_urgent)
        self._config = Config({})
        self._known: dict[str, Place] = {}
        self._answers: Answers | None = None
        self._missing: frozenset[str] = frozenset()
        self._watcher, self._starts = CgroupWatcher(), Starts()
        handlers = {
            self._watcher: self._on_cgroup_event,
            self._starts.watcher: self._starts.on_event,
        }
        self._own_signals = {
            watcher.descriptor: (select.POLLIN, handler)
            for watcher, handler in handlers.items()
            if watcher.descriptor >= 0
        }
        self._survey_due_s = 0.0

    def inspect(self, config: Config) -> Host:
        mount, places = self._roots.mount, self._locate(config, must_know=True)
        check(config, places, mount, self._enquirer)
        plan = Plan.of(config, places, ())
        layout = survey(mount, plan.pools.keys(), plan.around_units)
        folders = [place.folder for place in places.values() if place.folder]
        handmade: list[Path] = []
        with suppress(BusError):
            asked = [*folders, *(layout.siblings if plan.confines_other else ())]
            handmade = self._enquirer.ask(partial(not_units, mount, asked))
            self._ask_again()
        facts = Facts(self._roots, config, places, self._answers or Answers())
        for name in (name for name, place in places.items() if place.folder in handmade):
            problem = "systemd did not make that cgroup. Name it with `cgroup:` instead."
            raise PolicyKeyError(("pools", name, "unit"), problem)
        for name, problem in facts.unsafe_limits().items():
            raise PolicyKeyError(("pools", name, "memory"), problem)
        if conflict := facts.pins.problem():
            raise PolicyKeyError(("pools", conflict[0]), conflict[1])
        return self._describe(facts.pools({}), facts.lacks((*layout.foreign, *handmade)))

    def attach(self, config: Config) -> Host:
        writer, places = self._writer, self._locate(config, must_know=False)
        self._known = {config.pools[name].unit or "": place for name, place in places.items()}
        for name, problem in clashes(places).items():
            del places[name]
            self._worker.tell(Event("pool_skipped", problem, {"pool": name}, "error"))
        if self._answers is None:
            with suppress(BusError):
                self._ask_again()
        self._config = config
        barred = self._facts(places).barred()
        self._tell_of_barred(barred)
        writer.adopt(Plan.of(config, places, barred))
        self._missing = frozenset(place.unit for place in places.values() if not place.folder)
        layout, host = self._survey(), self._describe((), ())
        self._other.shared = frozenset(cpu.id for cpu in host.cpus)
        if self._worker.writing or self._owned.claims:
            self._take_up(places.keys() - self._folders.keys())
        host = self._as_it_is_now(host)
        targets = [
            Target(name, place.folder, config.pools[name].memory is not None)
            for name, place in places.items()
            if place.folder
        ]
        self._starts.follow({t.folder: t.name for t in targets if config.is_exclusive(t.name)})
        self._watch(host, targets, self._tops(layout))
        return host

    def retake(self) -> None:
        self._owned.forget_rivals(self._owned.rivals)

    def sample(self) -> Sample:
        self._owned.raises.keep_raised()
        sample, started = super().sample(), self._starts.take()
        return replace(sample, started=started) if started else sample

    def submit(self, change: Change) -> None:
        for write in change.writes:
            if change.rescue and isinstance(write, SetMemoryLimit):
                self._writer.rescue(write)
        super().submit(change)

    def restore(self, keep_cpus: bool = False) -> None:
        self._worker.cancel()
        self._owned.raises.lift(lambda _: True)
        give_up_s = time.monotonic() + _RESTORE_PATIENCE_S
        while True:
            try:
                return self._worker.finish(partial(self._writer.restore, keep_cpus))
            except BusError:
                if time.monotonic() > give_up_s:
                    raise
                time.sleep(0.25)

    def close(self) -> None:
        super().close()
        self._watcher.close()
        self._starts.watcher.close()
        if "_writer" in vars(self):
            self._other.close()
            self._owned.close()

    @cached_property
    def _owned(self) -> OwnedProperties:
        bus, pinning = self._connect(_WRITE_TIMEOUT_S), Pinning(self._roots, self._state_dir)
        return OwnedProperties(self._undo, self._on_rival, self._roots, bus, pinning)

    @cached_property
    def _other(self) -> Other:
        return Other(self._owned, self._roots, self._worker.tell)

    @cached_property
    def _writer(self) -> UnitWriter:
        mount = self._roots.mount
        return UnitWriter(self._owned, self._other, mount, self._worker, self._note_host_change)

    def _on_rival(self, unit: str, why: str | None) -> None:
        if pool := self._writer.plan.pools.get(unit):
            self._worker.tell(second_writer(pool, why))
        elif why:
            self._worker.tell(unconfined(unit, why))
        self._note_host_change()

    def _take_up(self, new_pools: set[str]) -> None:
        taken_up = self._worker.run(partial(self._writer.take_up, new_pools), writing=True)
        give_up_s = time.monotonic() + _ATTACH_PATIENCE_S
        while wait([taken_up], 0.1).not_done:
            if time.monotonic() > give_up_s or self._is_urgent():
                return
        taken_up.result()

    def _is_urgent(self) -> bool:
        """While the loop waits for the bus, it rescues no pool."""
        return bool(self._folders) and self._owned.raises.holds_a_pool_back()

    def _apply(self, write: Write) -> None:
        self._writer.apply(write)

    def _other_cpus(self) -> frozenset[int]:
        return self._other.read()

    def _review(self) -> None:
        self._look_for_missing()
        self._owned.review_rivals()
        if time.monotonic() >= self._survey_due_s:
            self._follow_arrivals()
            # Nothing else shows that a unit has lost its weight, or that a leftover has tasks.
            if self._other.weight or self._other.leftovers:
                self._writer.tend_soon()
        if not self._worker.writing:
            self._writer.review(self._folders, self._sampler.holdings)

    def _locate(self, config: Config, must_know: bool) -> dict[str, Place]:
        mount = self._roots.mount
        if not (mount / "cgroup.controllers").exists() or not (mount / "init.scope").is_dir():
            raise PolicyKeyError(
                ("pools",),
                "`unit` needs a host that runs systemd on cgroup v2, and this is not one. Boot "
                "with systemd.unified_cgroup_hierarchy=1, or name each pool's `cgroup` instead.",
            )
        if b"cpuset" not in read_once(mount / "cgroup.controllers"):
            for name, pool in config.pools.items():
                if pool.cpus and name != OTHER:
                    problem = "this host has no cpuset controller. Enable it, or set `cpus: off`."
                    raise PolicyKeyError(("pools", name), problem)
        return locate(config, mount, self._known, must_know, self._enquirer)

    def _ask_again(self) -> None:
        version, needs = self._enquirer.ask(lambda bus: (ask_version(bus), ask_needs(bus)))
        self._answers = Answers(version, (*needs, *deadline_needs(self._roots.mount)))

    def _facts(self, places: Mapping[str, Place]) -> Facts:
        return Facts(self._roots, self._config, places, self._answers or Answers())

    def _describe(self, pools: tuple[PoolFacts, ...], lacks: tuple[str, ...]) -> Host:
        host, shareable = describe_host(self._roots, pools, lacks), shareable_cpus(self._roots)
        return replace(host, cpus=tuple(cpu for cpu in host.cpus if cpu.id in shareable))

    def _as_it_is_now(self, host: Host) -> Host:
        plan, alone = self._writer.plan, self._other.left_alone()
        facts = self._facts(plan.places)
        stood_down = {plan.pools[unit]: alone.pop(unit) for unit in alone.keys() & plan.pools}
        unconfined_units = (f"{unconfined(*entry).message}." for entry in sorted(alone.items()))
        lacks = (*facts.lacks(self._other.layout.foreign), *unconfined_units)
        return replace(host, pools=facts.pools(stood_down), lacks=lacks)

    def _shareable_cpus(self) -> frozenset[int]:
        return shareable_cpus(self._roots)

    def _survey(self) -> Layout:
        mount, plan, other = self._roots.mount, self._writer.plan, self._other
        self._watcher.arrivals()
        watching = self._watcher.watch((mount, *other.layout.ancestors))
        layout = survey(mount, plan.pools.keys(), plan.around_units)
        # Until every level is watched, each review surveys again.
        watching &= layout.ancestors == other.layout.ancestors
        self._survey_due_s = time.monotonic() + _SURVEY_GAP_S * watching
        other.follow(layout)
        return layout

    def _tops(self, layout: Layout) -> list[Path]:
        folders = (*layout.ancestors, *layout.siblings, *layout.foreign)
        return [folder for folder in folders if folder.parent == self._roots.mount]

    def _follow_arrivals(self, signalled: bool = False) -> None:
        before, layout = self._other.layout, self._survey()
        if layout != before and self._tops(layout) != self._tops(before):
            self._sampler.watch_other(self._tops(layout))
        # A unit may have come back under its old name.
        if signalled or layout != before:
            self._writer.tend_soon()
            self._writer.sweep_soon()

    def _on_cgroup_event(self, _happened: int) -> Wake | None:
        self._follow_arrivals(signalled=True)
        self._look_for_missing()
        return None

    def _look_for_missing(self) -> None:
        if self._missing and not self._missing.isdisjoint(running_units(self._roots.mount)):
            self._note_host_change()
