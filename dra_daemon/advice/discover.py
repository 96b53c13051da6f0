"""Find the slices, services, cgroups and processor sets that could be pools."""

import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from dra_daemon.advice.roles import Role, known_role
from dra_daemon.advice.tree import children, has_tasks, unit_name
from dra_daemon.backends.linux.files import Roots, field, read_once
from dra_daemon.backends.linux.topology import read_cpus
from dra_daemon.backends.solaris import load, psets
from dra_daemon.backends.solaris.commands import CommandError, Commands
from dra_daemon.errors import DraError
from dra_daemon.units import KIB, MIB

_WATCH_S = 1.0
_BUSY_CPUS = 0.05
_LARGE_BYTES = 256 * MIB
_PLUMBING = re.compile(
    r"(dra|dbus(-broker)?|sshd?|crond?|systemd-.*)\.service|.*getty\.slice|system-systemd.*"
)
_LOCAL_UNITS = Path("/etc/systemd/system")


class Candidate(Struct, frozen=True):
    key: Literal["unit", "cgroup", "pset"]
    target: str
    busy_cpus: float
    """The higher of its use just now and its mean since boot."""
    memory_bytes: int
    """Without page cache, which says nothing of importance: any backup fills it."""
    is_deliberate: bool = True
    """Someone made it on purpose, so it matters even if it is idle now."""

    @property
    def role(self) -> Role:
        return known_role(self.target) or Role.SERVICE

    @property
    def is_workload(self) -> bool:
        """The rest is probably a part of the operating system."""
        is_busy = self.busy_cpus >= _BUSY_CPUS or self.memory_bytes >= _LARGE_BYTES
        return is_busy or self.is_deliberate or known_role(self.target) is not None


class Discovery(Struct, frozen=True):
    candidates: list[Candidate]
    """Busiest first; none lies inside another."""
    memory_bytes: int = 0
    """The host's; 0 where `dra init` proposes no memory limits."""


def discover(
    roots: Roots, wait: Callable[[float], object] = time.sleep, local_units: Path = _LOCAL_UNITS
) -> Discovery:
    memory_bytes = 0
    if shutil.which("pooladm") or shutil.which("/usr/sbin/pooladm"):
        try:
            candidates = _psets(Commands(), wait)
        except CommandError as error:
            raise DraError(f"{error}. Turn pools on with `pooladm -e`, and try again.") from None
    else:
        try:
            read_cpus(roots.sysfs)
        except FileNotFoundError:
            raise DraError(
                f"{roots.sysfs} shows no CPUs. Mount it, or run `dra init` on the Linux or "
                "Solaris host that dra is to manage."
            ) from None
        candidates = _cgroups(roots, wait, local_units)
        if b"memory" in read_once(roots.mount / "cgroup.controllers").split():
            memory_bytes = field(read_once(roots.proc / "meminfo"), b"MemTotal:") * KIB
    candidates.sort(key=lambda entry: (-entry.busy_cpus, -entry.memory_bytes))
    return Discovery(candidates, memory_bytes)


def _psets(commands: Commands, wait: Callable[[float], object]) -> list[Candidate]:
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
    return candidates


def _cgroups(roots: Roots, wait: Callable[[float], object], local_units: Path) -> list[Candidate]:
    mount = roots.mount
    services = mount / "system.slice"
    has_systemd = services.is_dir()
    if has_systemd:
        folders = [top for top in children(mount) if top.suffix == ".slice" and top != services]
        folders += (
            unit
            for unit in children(services)
            if unit.suffix in (".service", ".slice")
            and has_tasks(unit)
            and not _PLUMBING.fullmatch(unit.name)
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
            sum(field(read_once(folder / "memory.stat"), key) for key in (b"anon ", b"shmem ")),
            folder.parent != services or _is_local(local_units / unit_name(folder)),
        )
        if folder.name.isprintable():
            found.append(candidate)
    return found


def _is_local(unit_file: Path) -> bool:
    """Written by the administrator. Links there are the aliases of packaged units."""
    return unit_file.is_file() and not unit_file.is_symlink()


def _used_s(folder: Path) -> float:
    return field(read_once(folder / "cpu.stat"), b"usage_usec ") / 1e6
