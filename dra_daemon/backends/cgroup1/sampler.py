"""The version 1 counters, in the shapes that the version 2 sampler reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from dra_daemon.backends.linux.cgroup import Cgroup
from dra_daemon.backends.linux.files import KeptFile, Roots, field, limit_bytes
from dra_daemon.backends.linux.memory import PAGE_BYTES, MemoryGauge
from dra_daemon.backends.linux.pressure import Source
from dra_daemon.backends.linux.sampler import Sampler, Target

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
    """Targets are folders in the cpuset hierarchy."""

    def __init__(self, roots: Roots, mounts: Mapping[str, Path]) -> None:
        super().__init__(roots)
        self._mounts = mounts

    def pressure_sources(self) -> tuple[dict[Source, str], dict[Source, str]]:
        """Only the host as a whole has PSI."""
        return {(self._roots.proc / "pressure/cpu", 0): ""}, {}

    def watch(
        self,
        targets: Sequence[Target],
        cpus: frozenset[int],
        now_s: float,
        tops: Sequence[Path] | None = None,
    ) -> None:
        for folder in {target.folder for target in targets} - self._open.keys():
            self._open[folder] = self._open_cgroup(folder)
        super().watch(targets, cpus, now_s, tops)

    def _open_cgroup(self, folder: Path) -> Cgroup:
        mount = self._roots.mount
        usage, memory = (
            self._mounts.get(controller, mount) / folder.relative_to(mount)
            for controller in ("cpuacct", "memory")
        )
        return _Cgroup1(folder, usage, memory)


class _Cgroup1(Cgroup):
    def __init__(self, folder: Path, cpuacct: Path, memory: Path) -> None:
        self._usage_ns = KeptFile(cpuacct / "cpuacct.usage")
        self._cpuset = KeptFile(folder / EFFECTIVE_CPUS_FILE)
        super().__init__(folder, folder)
        self._effective = [self._cpuset]
        self._high = KeptFile(memory / SOFT_LIMIT_FILE)
        self.memory = _Gauge1(memory)

    def cpu_time_us(self) -> int:
        usage, before = self._usage_ns.read(32), self._used_us
        existed, self.exists = self.exists, bool(usage and self._cpuset.read())
        self._used_us = int(usage or 0) // 1000
        # A counter that went back was reset, or belongs to a new cgroup.
        return self._used_us - before if existed and self.exists and self._used_us >= before else -1

    def cpu_stall_us(self) -> int | None:
        return None

    def memory_limit_bytes(self) -> int | None:
        return finite_limit(self._high.read(32))

    def close(self) -> None:
        super().close()
        self._usage_ns.close()


class _Gauge1(MemoryGauge):
    def __init__(self, folder: Path) -> None:
        super().__init__([folder])
        self._current = KeptFile(folder / USAGE_FILE)

    def _read_stat(self, now_s: float, used_bytes: int, swap: bool, stall: float) -> None:
        """Nothing counts as swappable: without stall times, a hot heap looks like a cold one."""
        stat = self._stat.read()
        self._idle_bytes, self._cache_bytes = (
            field(stat, b"total_inactive_file "),
            cache_bytes(stat),
        )
        refaults = (
            field(stat, b"total_workingset_refault_file ")
            + field(stat, b"total_workingset_refault_anon ")
        ) or field(stat, b"total_pgmajfault ")
        period_s = max(now_s - self._read_s, 1e-3)
        self._refault_rate = max(refaults - self._refaults, 0) * PAGE_BYTES / period_s
        self._refaults, self._used_bytes = refaults, used_bytes
        self._read_s, self._due_s = now_s, now_s + 0.9
