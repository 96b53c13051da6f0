"""Direct writes to cgroup v1: cpuset for CPUs, cpuacct for their use, and the soft memory limit."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.cgroup1.cpusets import CPUS_FILE, CpusetTree
from dra_daemon.backends.cgroup1.sampler import (
    EFFECTIVE_CPUS_FILE,
    SOFT_LIMIT_FILE,
    USAGE_FILE,
    Sampler1,
    cache_bytes,
    finite_limit,
)
from dra_daemon.backends.direct.backend import DirectBackend
from dra_daemon.backends.direct.files import UnheededError, below, v1_mounts, write_checked
from dra_daemon.backends.interface import Host, PoolFacts, SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.linux import weights
from dra_daemon.backends.linux.files import Roots, field, read_once
from dra_daemon.backends.linux.host import describe_host, missing_measurements, own_cgroup
from dra_daemon.backends.linux.memory import PAGE_BYTES
from dra_daemon.backends.undo import Control
from dra_daemon.config.schema import Config, Pool
from dra_daemon.errors import DraError, PolicyKeyError
from dra_daemon.units import format_size, parse_cpu_list

_NO_STALL_TIME = (
    "cgroup v1 has no stall times for a cgroup, so dra judges memory by use and refaults alone, "
    "and its limits act only when the host runs short. Boot with cgroup v2 for both."
)
_NO_SOFT_LIMITS = (
    "This kernel ignores cgroup v1's soft memory limits, so dra moves only CPUs. Boot with "
    "cgroup v2 to move memory too."
)
_FILES = {
    "cpu": ("cpuset", CPUS_FILE),
    "memory": ("memory", SOFT_LIMIT_FILE),
    "weight": ("cpu", "cpu.shares"),
}
_PIN = "pin "
"""Starts the keys under which a pool's original holds its descendants' pins."""


class Cgroup1Backend(DirectBackend):
    name = "cgroup1"

    def __init__(self, state_dir: Path, roots: Roots | None = None) -> None:
        """The hierarchies are found through `roots.proc`."""
        super().__init__(state_dir, roots)
        self._mounts = v1_mounts(self._roots.proc)
        self._roots = replace(self._roots, mount=self._mounts.get("cpuset", self._roots.mount))
        self._sampler.close()
        self._sampler = Sampler1(self._roots, self._mounts)
        self._trees: dict[str, CpusetTree] = {}
        self._soft_limits_ignored = False
        self._strays: dict[str, set[bytes]] = {}

    def inspect(self, config: Config) -> Host:
        return self._as_found(super().inspect(config))

    def attach(self, config: Config) -> Host:
        return self._as_found(super().attach(config))

    def _as_found(self, host: Host) -> Host:
        if not self._soft_limits_ignored:
            return host
        lacks = (*(lack for lack in host.lacks if lack != _NO_STALL_TIME), _NO_SOFT_LIMITS)
        return replace(host, memory_bytes=0, lacks=lacks)

    def _describe(self, pools: tuple[PoolFacts, ...], cgroup: str | None) -> Host:
        if absent := sorted({"cpuset", "cpuacct"} - self._mounts.keys()):
            raise PolicyKeyError(
                ("backend",),
                f"no cgroup v1 {' or '.join(absent)} hierarchy is mounted; mount one, or use "
                "`backend: cgroup2`",
            )
        lacks = (*missing_measurements(self._roots, None), _NO_STALL_TIME)
        return describe_host(self._roots, pools, lacks)

    def _needed_folders(self, pool: Pool) -> list[Path]:
        controllers = ("cpuset", "cpuacct", *(["memory"] if pool.memory else []))
        return [self._below(controller, pool.cgroup or "") for controller in controllers]

    def _obstacle(self, pool: Pool, writes: bool) -> str | None:
        return None  # systemd writes neither cpusets nor soft limits under version 1.

    def _why_leave_alone(self, pool: Pool) -> str | None:
        """A process that joins the hierarchies one by one is a stray only for a moment."""
        cgroup = pool.cgroup or ""
        cpuset = self._below("cpuset", cgroup)
        strays = (_processes(cpuset) - _processes(self._below("cpuacct", cgroup))) & _processes(
            cpuset
        )
        lasting, self._strays[cgroup] = strays & self._strays.get(cgroup, strays), strays
        if not lasting:
            return None
        return (
            "some of its processes are not in its cpuacct cgroup, so their use does not show. "
            "systemd moves them out, unless their service has Delegate=yes"
        )

    def _why_no_weight(self, cgroup: str) -> str | None:
        if "cpu" not in self._mounts:
            return weights.NO_CPU_CONTROLLER
        if not self.file(cgroup, "weight").exists():
            return (
                f"The cpu hierarchy has no cgroup {cgroup}, {weights.FENCES_ONLY} Create it, and "
                "have the pool's tasks join it."
            )
        return None

    def _own_cgroup(self) -> Path:
        return own_cgroup(self._roots, "cpu")

    def _below(self, controller: str, cgroup: str) -> Path:
        if controller not in self._mounts:
            raise DraError(f"no cgroup v1 {controller} hierarchy is mounted; mount one")
        return below(self._mounts[controller], cgroup)

    def file(self, cgroup: str, control: Control) -> Path:
        controller, name = _FILES[control]
        return self._below(controller, cgroup) / name

    def _usable_cpus(self, folder: Path) -> frozenset[int]:
        return parse_cpu_list(read_once(folder / EFFECTIVE_CPUS_FILE).decode())

    def _memory_ceiling(self, cgroup: str, original: str) -> int | None:
        stat = read_once(self._below("memory", cgroup) / "memory.stat")
        limits = (original.encode(), b"%d" % field(stat, b"hierarchical_memory_limit "))
        return min(filter(None, map(finite_limit, limits)), default=None)

    def _write_cpus(self, cgroup: str, cpus: frozenset[int], restoring: bool = False) -> None:
        original = self._owned.claims[cgroup, "cpu"].original
        own = {key: text for key, text in original.values.items() if not key.startswith(_PIN)}
        pins = {
            key.removeprefix(_PIN): original.values[key] for key in original.values.keys() - own
        }

        def record(pins: dict[str, str]) -> None:
            values = own | {_PIN + inode: pin for inode, pin in pins.items()}
            if not restoring:  # A full disk must not stop a restore.
                self._owned.claim([replace(original, values=values)])

        tree = self._trees.setdefault(cgroup, CpusetTree(self._below("cpuset", cgroup)))
        tree.move(cpus, self._usable_cpus(self._roots.mount), pins, record)

    def _write_memory(self, cgroup: str, limit: SetMemoryLimit | ShrinkMemory | str) -> None:
        file = self.file(cgroup, "memory")
        try:
            write_checked(file, limit if isinstance(limit, str) else str(_safe_limit(file, limit)))
        except UnheededError:
            if finite_limit(read_once(file)) is not None:
                raise
            # Recent stable kernels accept the write and drop it. Nothing shows that beforehand.
            self._soft_limits_ignored = True
            self._note_host_change()
            raise DraError("this kernel ignores soft limits") from None

    def _reclaim(self, shrink: ShrinkMemory, cancelled: Callable[[], bool]) -> None:
        """Only the hard limit reclaims on request, and it kills. The kernel reclaims when short."""


def _processes(top: Path) -> set[bytes]:
    found: set[bytes] = set()
    for folder, _, _ in os.walk(top):
        with suppress(OSError):
            found.update(Path(folder, "cgroup.procs").read_bytes().split())
    return found


def _safe_limit(file: Path, write: SetMemoryLimit | ShrinkMemory) -> int:
    wanted = max(write.limit_bytes // PAGE_BYTES, 1) * PAGE_BYTES
    used = int(file.with_name(USAGE_FILE).read_bytes())
    resident = used - cache_bytes(read_once(file.with_name("memory.stat")))
    if wanted < min(resident, int(file.read_bytes())):
        raise DraError(
            f"it holds {format_size(resident)} besides cache, too much for a limit of "
            f"{format_size(wanted)}; the limit stays"
        )
    return wanted
