"""Direct writes to cgroup v2, for hosts without systemd and for delegated subtrees."""

import os
import shlex
from pathlib import Path

from dra_daemon.backends.direct.backend import DirectBackend
from dra_daemon.backends.direct.files import below, write_checked
from dra_daemon.backends.interface import Host, PoolFacts, SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.linux import weights
from dra_daemon.backends.linux.cgroup import ancestry, effective_cpus
from dra_daemon.backends.linux.files import limit_bytes, read_once
from dra_daemon.backends.linux.host import (
    describe_host,
    memory_ceiling_bytes,
    missing_measurements,
    own_cgroup,
    why_no_memory_limit,
)
from dra_daemon.backends.linux.reclaim import safe_limit
from dra_daemon.backends.linux.topology import is_partition
from dra_daemon.backends.undo import Control
from dra_daemon.config.schema import Pool
from dra_daemon.errors import PolicyKeyError
from dra_daemon.units import format_cpu_list

_FILES = {"cpu": "cpuset.cpus", "memory": "memory.high", "weight": "cpu.weight"}


class Cgroup2Backend(DirectBackend):
    name = "cgroup2"

    def _describe(self, pools: tuple[PoolFacts, ...], cgroup: str | None) -> Host:
        mount = self._roots.mount
        if not (mount / "cgroup.controllers").exists():
            raise PolicyKeyError(
                ("backend",),
                f"cgroup v2 is not mounted at {mount}; mount it, or use `backend: cgroup1`",
            )
        probe = below(mount, cgroup) if cgroup else None
        return describe_host(self._roots, pools, missing_measurements(self._roots, probe))

    def _needed_folders(self, pool: Pool) -> list[Path]:
        return [below(self._roots.mount, pool.cgroup or "")]

    def _obstacle(self, pool: Pool, writes: bool) -> str | None:
        mount = self._roots.mount
        folder = below(mount, pool.cgroup or "")
        if unit := _owning_unit(mount, folder):
            return (
                f"systemd owns this cgroup and would undo direct writes. Use `unit: {unit}` "
                "instead, or a cgroup below a service with Delegate=yes."
            )
        if pool.memory and (
            why := why_no_memory_limit(folder, {mount / self._own_cgroup(): "dra itself"})
        ):
            return why
        needed = {"cpuset": pool.cpus and writes, "memory": pool.memory}
        for controller in filter(needed.get, needed):
            if command := _command_to_enable(controller, mount, folder):
                return f"the {controller} controller is off for this cgroup. {command}"
        return None

    def _why_leave_alone(self, pool: Pool) -> str | None:
        if pool.cpus and is_partition(below(self._roots.mount, pool.cgroup or "")):
            return "it is a cpuset partition, whose CPUs are set apart"
        return None

    def _why_no_weight(self, cgroup: str) -> str | None:
        mount = self._roots.mount
        if not (command := _command_to_enable("cpu", mount, below(mount, cgroup))):
            return None
        if b"cpu" not in read_once(mount / "cgroup.controllers").split():
            return weights.NO_CPU_CONTROLLER
        if weights.schedules_realtime_by_group(self._roots):
            return weights.REALTIME_GROUPS
        return f"The cpu controller is off, {weights.FENCES_ONLY} {command}"

    def _own_cgroup(self) -> Path:
        return own_cgroup(self._roots)

    def file(self, cgroup: str, control: Control) -> Path:
        return below(self._roots.mount, cgroup) / _FILES[control]

    def _usable_cpus(self, folder: Path) -> frozenset[int]:
        return effective_cpus(self._roots.mount, folder)

    def _memory_ceiling(self, cgroup: str, original: str) -> int | None:
        folder, *ancestors = ancestry(self._roots.mount, below(self._roots.mount, cgroup))
        ceilings = [memory_ceiling_bytes(folder, limit_bytes(original.encode()))] + [
            memory_ceiling_bytes(level, limit_bytes(read_once(level / "memory.high")))
            for level in ancestors
        ]
        return min(filter(None, ceilings), default=None)

    def _write_cpus(self, cgroup: str, cpus: frozenset[int], restoring: bool = False) -> None:
        write_checked(self.file(cgroup, "cpu"), format_cpu_list(cpus))

    def _write_memory(self, cgroup: str, limit: SetMemoryLimit | ShrinkMemory | str) -> None:
        file = self.file(cgroup, "memory")
        write_checked(
            file, limit if isinstance(limit, str) else str(safe_limit(file.parent, limit))
        )


def _command_to_enable(controller: str, mount: Path, folder: Path) -> str | None:
    switches = [level / "cgroup.subtree_control" for level in ancestry(mount, folder)[:0:-1]]
    off = [str(file) for file in switches if controller.encode() not in read_once(file).split()]
    return f"Turn it on with `echo +{controller} | tee {shlex.join(off)}`." if off else None


def _owning_unit(mount: Path, folder: Path) -> str | None:
    """systemd's tree is slices within slices, then one unit, which may hand its subtree over."""
    if not (mount / "init.scope").is_dir():
        return None
    owner = None
    for level in ancestry(mount, folder)[-2::-1]:
        if level.suffix in (".slice", ".service", ".scope"):
            owner = level
        if level.suffix != ".slice":
            break
    if owner and owner != folder:
        # Before version 251, systemd leaves no marks that tell.
        marks = os.listxattr(owner)
        if "user.delegate" in marks or "user.invocation_id" not in marks:
            return None
    return owner.name if owner else None
