"""The version 1 counters, in the shapes that the version 2 sampler reads."""

from collections.abc import Mapping
from pathlib import Path

from dra_daemon.backends.linux.cgroup import WeightFiles
from dra_daemon.backends.linux.files import KeptFile, Roots, field, limit_bytes
from dra_daemon.backends.linux.memory import MemoryGauge, MemoryStat
from dra_daemon.backends.linux.pressure import Source
from dra_daemon.backends.linux.sampler import Sampler
from dra_daemon.units import parse_cpu_list

SOFT_LIMIT_FILE = "memory.soft_limit_in_bytes"
USAGE_FILE = "memory.usage_in_bytes"
EFFECTIVE_CPUS_FILE = "cpuset.effective_cpus"
_NO_LIMIT_BYTES = 1 << 62


def finite_limit(data: bytes) -> int | None:
    """Version 1 shows no limit as a huge number."""
    limit = limit_bytes(data)
    return limit if limit is not None and limit < _NO_LIMIT_BYTES else None


def cache_bytes(stat: bytes) -> int:
    return field(stat, b"total_active_file ") + field(stat, b"total_inactive_file ")


class Sampler1(Sampler):
    """Targets are folders in the cpuset hierarchy, which is `roots.mount`."""

    def __init__(self, roots: Roots, mounts: Mapping[str, Path]) -> None:
        def open_cgroup(folder: Path) -> _Cgroup1:
            cpu, cpuacct, memory = (
                mounts.get(controller, roots.mount) / folder.relative_to(roots.mount)
                for controller in ("cpu", "cpuacct", "memory")
            )
            return _Cgroup1(folder, cpu, cpuacct, memory)

        super().__init__(roots, open_cgroup)
        self._host_pressure = roots.proc / "pressure/cpu"

    def pressure_sources(self) -> tuple[dict[Source, str], dict[Source, str]]:
        """Only the host as a whole has PSI."""
        return {(self._host_pressure, 0): ""}, {}


class _Cgroup1:
    def __init__(self, folder: Path, cpu: Path, cpuacct: Path, memory: Path) -> None:
        self.folder = folder
        self.memory = MemoryGauge([memory], USAGE_FILE, _parse_stat)
        self.exists = False
        self.births = 0
        self._usage_ns = KeptFile(cpuacct / "cpuacct.usage")
        self._cpuset = KeptFile(folder / EFFECTIVE_CPUS_FILE)
        self._soft_limit = KeptFile(memory / SOFT_LIMIT_FILE)
        self._weight = WeightFiles(cpu, "cpu.shares", 1024)
        self._used_us = 0
        self.cpu_time_us()

    def cpu_time_us(self) -> int:
        usage, before = self._usage_ns.read(32), self._used_us
        existed, self.exists = self.exists, bool(usage and self._cpuset.read())
        self._used_us = int(usage or 0) // 1000
        # A counter that went back was reset, or belongs to a new cgroup.
        return self._used_us - before if existed and self.exists and self._used_us >= before else -1

    def cpu_stall_us(self) -> int | None:
        return None

    def cpus(self) -> frozenset[int]:
        return parse_cpu_list(self._cpuset.read().decode())

    def memory_limit_bytes(self) -> int | None:
        return finite_limit(self._soft_limit.read(32))

    def weight(self) -> int | None:
        return self._weight.read()

    def setting_files(self, with_memory: bool) -> list[KeptFile]:
        return [self._cpuset, *self._weight.present(), *[self._soft_limit] * with_memory]

    def close(self) -> None:
        for part in (self._usage_ns, self._cpuset, self._soft_limit, self._weight, self.memory):
            part.close()


def _parse_stat(stat: bytes) -> MemoryStat:
    """Nothing counts as swappable: without stall times, a hot heap looks like a cold one."""
    refaults = field(stat, b"total_workingset_refault_file ")
    refaults += field(stat, b"total_workingset_refault_anon ")
    return MemoryStat(
        field(stat, b"total_inactive_file "),
        cache_bytes(stat),
        refaults or field(stat, b"total_pgmajfault "),
    )
