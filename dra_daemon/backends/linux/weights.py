"""Kernel weights: what a cgroup has, and whether this host lets dra set one."""

import gzip
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from dra_daemon.backends.interface import DEFAULT_WEIGHT, IDLE, Ancestor
from dra_daemon.backends.linux.cgroup import WeightFiles, ancestry
from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.backends.undo import IDLE_CLASS

_IDLE_CLASS_SINCE = (5, 15)
_DEFAULT_SHARES = 1024
FENCES_ONLY = "so pools get no kernel weights, and only fences keep them apart."
NO_CPU_CONTROLLER = f"This host has no cpu controller, {FENCES_ONLY} Enable it for dra to use."
REALTIME_GROUPS = (
    "This kernel is built with RT_GROUP_SCHED, where switching the cpu controller on denies "
    f"services realtime priority, {FENCES_ONLY} If none needs it, switch the controller on "
    "for the pools yourself, as `CPUWeight=100` does for a unit."
)
NO_IDLE_CLASS = (
    "This kernel has no idle class for cgroups, so the lightest pool gets a low weight instead. "
    "Use Linux 5.15 or newer."
)


def read_weight(folder: Path) -> int | None:
    """Under either cgroup version. None where the cpu controller is off."""
    version_1 = ("cpu.shares", _DEFAULT_SHARES) if (folder / "cpu.shares").exists() else ()
    with closing(WeightFiles(folder, *version_1)) as files:
        return files.read()


def weight_text(weight: int) -> str:
    return IDLE_CLASS if weight == IDLE else str(weight)


def shares_for(weight: int) -> int:
    return round(weight * _DEFAULT_SHARES / DEFAULT_WEIGHT)


def ancestors_of(mount: Path, folder: Path) -> tuple[Ancestor, ...]:
    weights = {level: read_weight(level) for level in ancestry(mount, folder)[-2:0:-1]}
    return tuple(
        Ancestor(str(level.relative_to(mount)), DEFAULT_WEIGHT if weight is None else weight)
        for level, weight in weights.items()
    )


def has_idle_class(roots: Roots, folder: Path) -> bool:
    """The file tells even of a backport, but is there only while the controller is on."""
    if read_weight(folder) is not None:
        return (folder / "cpu.idle").exists()
    return roots.kernel_version() >= _IDLE_CLASS_SINCE


@cache
def schedules_realtime_by_group(roots: Roots) -> bool:
    """Only the kernel's build options show it. Where they cannot be read, it is taken for off."""
    options = []
    with suppress(OSError):
        options = (roots.root / f"boot/config-{roots.kernel_release()}").read_bytes().splitlines()
    with suppress(OSError):
        options = gzip.decompress((roots.proc / "config.gz").read_bytes()).splitlines()
    arguments = read_once(roots.proc / "cmdline").split()
    if b"CONFIG_RT_GROUP_SCHED=y" not in options or b"rt_group_sched=0" in arguments:
        return False
    off_by_default = b"CONFIG_RT_GROUP_SCHED_DEFAULT_DISABLED=y" in options
    return not off_by_default or b"rt_group_sched=1" in arguments
