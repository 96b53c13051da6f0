"""The systemd backend: which units dra may write to, and keeping up as they come and go."""

import select
import time
from collections.abc import Mapping
from concurrent.futures import wait
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.interface import (
    Change,
    Holdings,
    Host,
    Sample,
    SetMemoryLimit,
    Wake,
    Write,
)
from dra_daemon.backends.linux.base import CgroupV2Backend
from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.backends.linux.host import describe_host
from dra_daemon.backends.linux.sampler import Target
from dra_daemon.backends.systemd.bus import BusError
from dra_daemon.backends.systemd.claims import Claims
from dra_daemon.backends.systemd.facts import Facts
from dra_daemon.backends.systemd.other import Other
from dra_daemon.backends.systemd.steward import Plan, Steward
from dra_daemon.backends.systemd.tree import Doorbell, Layout, running_units, survey
from dra_daemon.backends.systemd.units import Place, check, clashes, locate, systemd_version
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.errors import PolicyKeyError
from dra_daemon.events import Event

_ATTACH_PATIENCE_S = 8.0
"""Well inside the watchdog's period. What is unfinished by then goes on in the background."""
_RESTORE_PATIENCE_S = 15.0
_SURVEY_GAP_S = 10.0


class SystemdBackend(CgroupV2Backend):
    name = "systemd"

    def __init__(self, state_dir: Path, roots: Roots | None = None) -> None:
        super().__init__(state_dir, roots)
        self._known: dict[str, Place] = {}
        self._missing: frozenset[str] = frozenset()
        self._doorbell = Doorbell()
        if self._doorbell.descriptor >= 0:
            self._own_signals = {self._doorbell.descriptor: (select.POLLIN, self._on_doorbell)}
        self._survey_due_s = 0.0
        self._systemd_version: int | None = None
        self._audited: Holdings | None = None

    def inspect(self, config: Config) -> Host:
        mount, places = self._roots.mount, self._locate(config, must_know=True)
        check(config, places, mount, self._is_urgent)
        plan = Plan.of(config, places)
        facts = self._facts(config, places)
        lacks = facts.lacks(survey(mount, plan.units, plan.around_units))
        return describe_host(self._roots, facts.pools(self._stood_down), lacks)

    def attach(self, config: Config) -> Host:
        steward, places = self._steward, self._locate(config, must_know=False)
        self._known = {config.pools[name].unit or "": place for name, place in places.items()}
        for name, problem in clashes(places).items():
            del places[name]
            self._worker.tell(Event("pool_skipped", problem, {"pool": name}, "error"))
        before, steward.plan, self._audited = steward.plan, Plan.of(config, places), None
        if before.split and not steward.plan.split:
            steward.other.cpus = None
        self._missing = frozenset(place.unit for place in places.values() if not place.folder)
        for name in {*self._stood_down, *places}:
            # The policy may have given a pool another unit, or a unit another pool.
            if why := steward.ceded.get(places[name].unit if name in places else ""):
                self._stood_down[name] = why
            else:
                self._stood_down.pop(name, None)
        steward.lift_surplus()
        layout, facts = self._survey(), self._facts(config, places)
        host = describe_host(self._roots, (), facts.lacks(layout))
        steward.other.shared = frozenset(cpu.id for cpu in host.cpus)
        if self._worker.writing or steward.claims.notes:
            self._take_up(places.keys() - self._folders.keys())
        host = replace(host, pools=facts.pools(self._stood_down))
        targets = [
            Target(name, place.folder, config.pools[name].memory is not None)
            for name, place in places.items()
            if place.folder
        ]
        self._watch(host, targets, self._tops(layout))
        return host

    def sample(self) -> Sample:
        self._steward.claims.notebook.keep_raised()
        return super().sample()

    def submit(self, change: Change) -> None:
        for write in change.writes:
            if change.rescue and isinstance(write, SetMemoryLimit):
                self._steward.rescue(write)
        super().submit(change)

    def restore(self, keep_cpus: bool = False) -> None:
        self._worker.cancel()
        self._steward.claims.notebook.lift(lambda _: True)
        give_up_s = time.monotonic() + _RESTORE_PATIENCE_S
        while True:
            try:
                return self._worker.finish(partial(self._steward.restore, keep_cpus))
            except BusError:
                if time.monotonic() > give_up_s:
                    raise
                time.sleep(0.25)

    def close(self) -> None:
        super().close()
        self._doorbell.close()
        if "_steward" in vars(self):
            self._steward.other.close()
            self._steward.claims.close()

    @cached_property
    def _steward(self) -> Steward:
        claims = Claims(self._undo, self._state_dir, self._roots)
        other = Other(claims, self._roots, self._worker.tell)
        return Steward(
            claims, other, self._roots.mount, self._worker, self._stand_down, self._note_host_change
        )

    def _take_up(self, new_pools: set[str]) -> None:
        taken_up = self._worker.run(partial(self._steward.take_up, new_pools), writing=True)
        give_up_s = time.monotonic() + _ATTACH_PATIENCE_S
        while wait([taken_up], 0.1).not_done:
            if time.monotonic() > give_up_s or self._is_urgent():
                return
        taken_up.result()

    def _is_urgent(self) -> bool:
        """While the loop waits for the bus, it rescues no pool."""
        return bool(self._folders) and self._steward.claims.notebook.holds_a_pool_back()

    def _apply(self, write: Write) -> None:
        self._steward.apply(write)

    def _other_cpus(self) -> frozenset[int]:
        return self._steward.other.read()

    def _review(self) -> None:
        steward, holdings = self._steward, self._sampler.holdings
        self._look_for_missing()
        if time.monotonic() >= self._survey_due_s:
            self._follow_arrivals()
        if self._worker.writing:
            return
        steward.report_soon()
        if steward.needs_tending():
            steward.tend_soon()
            self._audited = None
        if holdings is not self._audited:
            self._audited = holdings
            if drifted := list(steward.drifted(self._folders, holdings)):
                # The loop must not write over a value before it is known whose it is.
                self._worker.run(partial(steward.audit, drifted), writing=True)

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
        return locate(config, mount, self._known, must_know, self._is_urgent)

    def _facts(self, config: Config, places: Mapping[str, Place]) -> Facts:
        if self._systemd_version is None and any(map(config.shares, places)):
            self._systemd_version = systemd_version(self._is_urgent)
        return Facts(self._roots, config, places, self._systemd_version)

    def _survey(self) -> Layout:
        mount, plan, other = self._roots.mount, self._steward.plan, self._steward.other
        self._doorbell.silence()
        watching = self._doorbell.watch((mount, *other.layout.ancestors))
        layout = survey(mount, plan.units, plan.around_units)
        # Until every level is watched, each review surveys again.
        watching &= layout.ancestors == other.layout.ancestors
        self._survey_due_s = time.monotonic() + _SURVEY_GAP_S * watching
        other.follow(layout)
        return layout

    def _tops(self, layout: Layout) -> list[Path]:
        folders = (*layout.ancestors, *layout.siblings, *layout.foreign)
        return [folder for folder in folders if folder.parent == self._roots.mount]

    def _follow_arrivals(self, doorbell_rang: bool = False) -> None:
        before, layout = self._steward.other.layout, self._survey()
        if layout != before and self._tops(layout) != self._tops(before):
            self._sampler.watch_other(self._tops(layout))
        # A unit may have come back under its old name.
        if doorbell_rang or layout != before:
            self._steward.tend_soon()

    def _on_doorbell(self, _happened: int) -> Wake | None:
        self._follow_arrivals(doorbell_rang=True)
        self._look_for_missing()
        return None

    def _look_for_missing(self) -> None:
        if self._missing and not self._missing.isdisjoint(running_units(self._roots.mount)):
            self._note_host_change()
