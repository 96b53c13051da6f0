"""Find the slices, services, cgroups and processor sets that could be pools."""

import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from dra_daemon.advice.tree import children, unit_name
from dra_daemon.backends.interface import Cpu
from dra_daemon.backends.linux.files import Roots, field, read_once
from dra_daemon.backends.linux.topology import read_cpus
from dra_daemon.backends.solaris import load, psets
from dra_daemon.backends.solaris.commands import CommandError, Commands
from dra_daemon.errors import DraError
from dra_daemon.units import MIB

_WATCH_S = 1.0
_BUSY_CPUS = 0.05
_LARGE_BYTES = 256 * MIB
_PLUMBING = re.compile(r"(dra|dbus(-broker)?|sshd?|crond?|systemd-.*)\.service|.*getty\.slice")


class Candidate(Struct, frozen=True):
    key: Literal["unit", "cgroup", "pset"]
    target: str
    busy_cpus: float
    """The higher of its use just now and its mean since boot."""
    memory_bytes: int

    @property
    def is_busy(self) -> bool:
        return self.busy_cpus >= _BUSY_CPUS or self.memory_bytes >= _LARGE_BYTES


class Discovery(Struct, frozen=True):
    candidates: list[Candidate]
    """Busiest first; none lies inside another."""
    cores: int


def discover(roots: Roots, wait: Callable[[float], object] = time.sleep) -> Discovery:
    if shutil.which("pooladm") or shutil.which("/usr/sbin/pooladm"):
        try:
            candidates, cpus = _psets(Commands(), wait)
        except CommandError as error:
            raise DraError(f"{error}. Turn pools on with `pooladm -e`, and try again.") from None
    else:
        try:
            cpus = read_cpus(roots.sysfs)
        except FileNotFoundError:
            raise DraError(
                f"{roots.sysfs} shows no CPUs. Mount it, or run `dra init` on the Linux or "
                "Solaris host that dra is to manage."
            ) from None
        candidates = _cgroups(roots, wait)
    candidates.sort(key=lambda entry: (-entry.busy_cpus, -entry.memory_bytes))
    return Discovery(candidates, len({cpu.core for cpu in cpus}))


def _psets(
    commands: Commands, wait: Callable[[float], object]
) -> tuple[list[Candidate], tuple[Cpu, ...]]:
    sets, meter = psets.read_psets(commands), load.LoadMeter(commands)
    wait(_WATCH_S)
    candidates = [
        Candidate("pset", name, busy, 0)
        for name, (busy, _) in meter.measure(sets).items()
        # The system's own sets belong to a zone's dedicated-cpu or to psrset.
        if name != psets.DEFAULT_PSET and not name.startswith("SUNW")
    ]
    if not candidates:
        raise DraError(
            "this host has no processor sets to move CPUs between. Create one for each workload "
            "with poolcfg, and try again."
        )
    online = [cpu for pset in sets.values() for cpu in pset.online]
    return candidates, load.read_cpus(commands, online)


def _cgroups(roots: Roots, wait: Callable[[float], object]) -> list[Candidate]:
    mount = roots.mount
    services = mount / "system.slice"
    has_systemd = services.is_dir()
    if has_systemd:
        folders = [top for top in children(mount) if top.suffix == ".slice" and top != services]
        folders += (
            unit
            for unit in children(services)
            if unit.suffix in (".service", ".slice") and not _PLUMBING.fullmatch(unit.name)
        )
    elif (mount / "cgroup.controllers").exists():
        folders = children(mount)
    else:
        folders = children(mount / "cpuset")
    before = [_used_s(folder) for folder in folders]
    if folders:
        wait(_WATCH_S)
    uptime_s = float((read_once(roots.proc / "uptime") or b"inf").split()[0])
    found = []
    for folder, used_before_s in zip(folders, before, strict=True):
        used_s = _used_s(folder)
        candidate = Candidate(
            "unit" if has_systemd else "cgroup",
            unit_name(folder) if has_systemd else f"/{folder.name}",
            max((used_s - used_before_s) / _WATCH_S, used_s / uptime_s),
            # Page cache says nothing of importance: any backup fills it.
            sum(field(read_once(folder / "memory.stat"), key) for key in (b"anon ", b"shmem ")),
        )
        # Someone made a top-level slice on purpose, even if it is idle now.
        is_deliberate = folder.parent != services and folder.name != "user.slice"
        if (is_deliberate or candidate.is_busy) and folder.name.isprintable():
            found.append(candidate)
    return found


def _used_s(folder: Path) -> float:
    return field(read_once(folder / "cpu.stat"), b"usage_usec ") / 1e6
