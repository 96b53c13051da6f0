"""What the host says about each pool, and which controls it lacks."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dra_daemon.backends.interface import PoolFacts
from dra_daemon.backends.linux import weights
from dra_daemon.backends.linux.cgroup import ancestry
from dra_daemon.backends.linux.files import Roots, limit_bytes, read_once
from dra_daemon.backends.linux.host import (
    memory_ceiling_bytes,
    missing_measurements,
    own_cgroup,
    why_no_memory_limit,
)
from dra_daemon.backends.linux.topology import shareable_cpus, why_in_partition
from dra_daemon.backends.systemd.drop_ins import DropIns
from dra_daemon.backends.systemd.needs import Need, Pins
from dra_daemon.backends.systemd.setting import Setting
from dra_daemon.backends.systemd.tree import running_units, unit_of
from dra_daemon.backends.systemd.units import Place
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.units import parse_cpu_list

_IDLE_CLASS_SINCE = 252
_LIFELINES = {
    "init.scope": "systemd",
    "dbus.service": "D-Bus",
    "dbus-broker.service": "D-Bus",
    "systemd-journald.service": "journald",
    "system.slice": "dra's stop hook",
}
_OLD_SYSTEMD = (
    f"CPUWeight=idle needs systemd {_IDLE_CLASS_SINCE} or newer, so the lightest pool gets a low "
    "weight instead."
)


class Answers(NamedTuple):
    """What only systemd can tell. Asked at the start and on a reload."""

    version: int | None = None
    needs: tuple[Need, ...] = ()


class Facts:
    """Read from files alone, at one moment."""

    def __init__(
        self, roots: Roots, config: Config, places: Mapping[str, Place], answers: Answers
    ) -> None:
        self._roots, self._config, self._places = roots, config, places
        self._version, self._drop_ins = answers.version, DropIns(roots.root)
        self._folders = {name: place.folder for name, place in places.items() if place.folder}
        self._shared = shareable_cpus(roots)
        self.pins = Pins(config, places, answers.needs, self._shared)

    def pools(self, stood_down: Mapping[str, str]) -> tuple[PoolFacts, ...]:
        mount, reasons = self._roots.mount, {**stood_down, **self.barred()}
        pinned = (
            {} if self.pins.problem() else {n: self.pins.of(n) for n in (*self._folders, OTHER)}
        )
        pools = [
            PoolFacts(
                name,
                pinned_cpus=pinned.get(name, frozenset()),
                memory_ceiling_bytes=self._ceiling(name, folder),
                stood_down=reasons.get(name),
                allowed_cpus=self._allowed_cpus(folder),
                ancestors=weights.ancestors_of(mount, folder),
                can_weigh=not self._why_no_weight(folder),
                can_idle=not self._why_no_idle_class(folder)
                and not any(cgroup.is_relative_to(folder) for cgroup in self._lifelines),
            )
            for name, folder in self._folders.items()
        ]
        weighs = OTHER in self._config.pools and not self._why_no_weight(mount / "init.scope")
        return (
            *pools,
            PoolFacts(OTHER, pinned_cpus=pinned.get(OTHER, frozenset()), can_weigh=weighs),
        )

    def barred(self) -> dict[str, str]:
        """Pools that must not be written to, each with the reason."""
        mount, pools = self._roots.mount, self._config.pools
        return {
            name: why
            for name, folder in self._folders.items()
            if pools[name].cpus and (why := why_in_partition(mount, folder))
        } | self.unsafe_limits()

    def unsafe_limits(self) -> dict[str, str]:
        return {
            name: why
            for name, folder in self._folders.items()
            if self._config.pools[name].memory
            and (why := why_no_memory_limit(folder, self._lifelines))
        }

    def lacks(self, foreign: Iterable[Path]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._lacks(foreign)))

    @cached_property
    def _lifelines(self) -> dict[Path, str]:
        """The cgroups of all that dra needs in order to let go."""
        running = running_units(self._roots.mount)
        services = {running[unit]: name for unit, name in _LIFELINES.items() if unit in running}
        return {self._roots.mount / own_cgroup(self._roots): "dra itself"} | services

    def _lacks(self, foreign: Iterable[Path]) -> Iterator[str]:
        mount, config = self._roots.mount, self._config
        yield from missing_measurements(self._roots, mount / "init.scope")
        for name, place in self._places.items():
            if not (place.folder or config.pools[name].optional):
                yield f"{place.unit} is not running. dra manages {name} once it starts."
            if place.folder and config.shares(name):
                yield from filter(None, [self._why_no_idle_class(place.folder)])
        if problem := self.pins.problem():
            yield "Pinned units may fail to start beside the pool {}: {}".format(*problem)
        for folder in foreign if config.writes_to(OTHER) else ():
            yield (
                f"The cgroup /{folder.relative_to(mount)} is no systemd unit, so its tasks can run "
                "on the pools' CPUs. Switch whatever made it to the systemd cgroup driver."
            )

    def _why_no_weight(self, folder: Path) -> str | None:
        if b"cpu" not in read_once(self._roots.mount / "cgroup.controllers").split():
            return weights.NO_CPU_CONTROLLER
        if weights.read_weight(folder) is None and weights.schedules_realtime_by_group(self._roots):
            return weights.REALTIME_GROUPS
        return None

    def _why_no_idle_class(self, folder: Path) -> str | None:
        if why := self._why_no_weight(folder):
            return why
        if not weights.has_idle_class(self._roots, folder):
            return weights.NO_IDLE_CLASS
        if self._version is None:
            return "systemd did not tell its version, so dra does without the idle class for now."
        return _OLD_SYSTEMD if self._version < _IDLE_CLASS_SINCE else None

    def _allowed_cpus(self, folder: Path) -> frozenset[int]:
        """As in the kernel, a list with none of its parent's CPUs stands for all of those."""
        allowed: frozenset[int] = frozenset()
        for level in ancestry(self._roots.mount, folder)[-2::-1]:
            text = self._drop_ins.original_value(Setting(unit_of(level), "cpu"), level)
            own = parse_cpu_list(text or "")
            allowed = (allowed & own or allowed) if allowed else own
        return frozenset() if allowed >= self._shared else allowed

    def _ceiling(self, name: str, folder: Path) -> int | None:
        if not self._config.pools[name].memory:
            return None
        high = self._drop_ins.original_value(Setting(unit_of(folder), "memory"), folder) or ""
        return memory_ceiling_bytes(folder, limit_bytes(high.encode()))
