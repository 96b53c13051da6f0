"""What the host says about each pool, and which controls it lacks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from dra_daemon.backends.interface import PoolFacts
from dra_daemon.backends.linux import weights
from dra_daemon.backends.linux.cgroup import ancestry
from dra_daemon.backends.linux.files import Roots, limit_bytes, read_once
from dra_daemon.backends.linux.host import memory_ceiling_bytes, missing_measurements
from dra_daemon.backends.systemd.claims import original_value
from dra_daemon.backends.systemd.setting import Setting
from dra_daemon.backends.systemd.tree import Layout, running_units, unit_of
from dra_daemon.backends.systemd.units import Place
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.units import parse_cpu_list

_IDLE_CLASS_SINCE = 252
_NEEDED_TO_LET_GO = (
    "init.scope",
    "system.slice",
    "dbus.service",
    "dbus-broker.service",
    "systemd-journald.service",
)
_OLD_SYSTEMD = (
    f"CPUWeight=idle needs systemd {_IDLE_CLASS_SINCE} or newer, so the lightest pool gets a low "
    "weight instead."
)


class Facts:
    def __init__(
        self, roots: Roots, config: Config, places: Mapping[str, Place], systemd_version: int | None
    ) -> None:
        self._roots, self._config, self._places = roots, config, places
        self._systemd_version = systemd_version
        self._folders = {name: place.folder for name, place in places.items() if place.folder}

    def pools(self, stood_down: Mapping[str, str]) -> tuple[PoolFacts, ...]:
        mount = self._roots.mount
        running = running_units(mount)
        vital = [running[unit] for unit in _NEEDED_TO_LET_GO if unit in running]
        vital.append(mount / weights.own_cgroup(self._roots))
        pools = [
            PoolFacts(
                name,
                memory_ceiling_bytes=_ceiling(folder) if self._config.pools[name].memory else None,
                stood_down=stood_down.get(name),
                allowed_cpus=self._allowed_cpus(folder),
                ancestors=weights.ancestors_of(mount, folder),
                can_weigh=not self._why_no_weight(folder),
                can_idle=not self._why_no_idle_class(folder)
                and not any(cgroup.is_relative_to(folder) for cgroup in vital),
            )
            for name, folder in self._folders.items()
        ]
        weighs_other = OTHER in self._config.pools and not self._why_no_weight(mount / "init.scope")
        return (*pools, PoolFacts(OTHER, can_weigh=weighs_other))

    def lacks(self, layout: Layout) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._lacks(layout)))

    def _lacks(self, layout: Layout) -> Iterator[str]:
        mount, config = self._roots.mount, self._config
        yield from missing_measurements(self._roots, mount / "init.scope")
        for name, place in self._places.items():
            if not (place.folder or config.pools[name].optional):
                yield f"{place.unit} is not running. dra manages {name} once it starts."
            if place.folder and config.shares(name):
                yield from filter(None, [self._why_no_idle_class(place.folder)])
        for folder in layout.foreign if config.writes_to(OTHER) else ():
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
        if self._systemd_version is None:
            return "systemd did not tell its version, so dra does without the idle class for now."
        return _OLD_SYSTEMD if self._systemd_version < _IDLE_CLASS_SINCE else None

    def _allowed_cpus(self, folder: Path) -> frozenset[int]:
        """As in the kernel, a list with none of its parent's CPUs stands for all of those."""
        allowed: frozenset[int] = frozenset()
        for level in ancestry(self._roots.mount, folder)[-2::-1]:
            own = parse_cpu_list(original_value(Setting(unit_of(level), "cpu"), level) or "")
            allowed = (allowed & own or allowed) if allowed else own
        return allowed


def _ceiling(folder: Path) -> int | None:
    high = original_value(Setting(unit_of(folder), "memory"), folder) or ""
    return memory_ceiling_bytes(folder, limit_bytes(high.encode()))
