"""Find the slices, services and cgroups that could be pools."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct

from dra_daemon.advice.tree import children, unit_name
from dra_daemon.backends.linux.files import Roots, field, read_once
from dra_daemon.units import MIB

_WATCH_S = 1.0
_BUSY_CPUS = 0.05
_LARGE_BYTES = 256 * MIB
_PLUMBING = re.compile(r"(dra|dbus(-broker)?|sshd?|crond?|systemd-.*)\.service|.*getty\.slice")


class Candidate(Struct, frozen=True):
    key: Literal["unit", "cgroup"]
    target: str
    busy_cpus: float
    """The higher of its use just now and its mean since boot."""
    memory_bytes: int

    @property
    def is_busy(self) -> bool:
        return self.busy_cpus >= _BUSY_CPUS or self.memory_bytes >= _LARGE_BYTES


def discover(roots: Roots, wait: Callable[[float], object] = time.sleep) -> list[Candidate]:
    """Busiest first; none lies inside another."""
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
    return sorted(found, key=lambda entry: (-entry.busy_cpus, -entry.memory_bytes))


def _used_s(folder: Path) -> float:
    return field(read_once(folder / "cpu.stat"), b"usage_usec ") / 1e6
