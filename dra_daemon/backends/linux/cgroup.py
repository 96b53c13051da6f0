"""One cgroup v2: its CPU counters and its live settings."""

import os
from functools import lru_cache
from pathlib import Path

from dra_daemon.backends.interface import DEFAULT_WEIGHT, IDLE
from dra_daemon.backends.linux.files import KeptFile, limit_bytes, read_once, stall_us
from dra_daemon.backends.linux.memory import MemoryGauge
from dra_daemon.units import parse_cpu_list


def ancestry(mount: Path, folder: Path) -> list[Path]:
    """The cgroup, then each ancestor, ending with the mount."""
    return [folder, *folder.parents[: len(folder.parts) - len(mount.parts)]]


def effective_cpus(mount: Path, folder: Path) -> frozenset[int]:
    """Where the controller is off, tasks run on the CPUs of the nearest ancestor that has it."""
    return _cpu_set(next(filter(None, map(read_once, _effective_paths(mount, folder))), b""))


@lru_cache(maxsize=256)
def _effective_paths(mount: Path, folder: Path) -> list[Path]:
    return [level / "cpuset.cpus.effective" for level in ancestry(mount, folder)]


@lru_cache(maxsize=2048)
def _cpu_set(data: bytes) -> frozenset[int]:
    return parse_cpu_list(data.decode())


class WeightFiles:
    """Version 1 has `cpu.shares`, on which 1,024 is the default weight."""

    def __init__(self, folder: Path, name: str = "cpu.weight", default: int = DEFAULT_WEIGHT):
        self._weight, self._idle = KeptFile(folder / name), KeptFile(folder / "cpu.idle")
        self._scale = DEFAULT_WEIGHT / default

    def read(self) -> int | None:
        """None where the cpu controller is off."""
        weight, idle = self._weight.read(32), self._idle.read(32)
        if idle.startswith(b"1"):
            return IDLE
        return max(round(int(weight) * self._scale), 1) if weight else None

    def present(self) -> list[KeptFile]:
        return [file for file in (self._weight, self._idle) if file.descriptor >= 0]

    def close(self) -> None:
        self._weight.close()
        self._idle.close()


class Cgroup:
    def __init__(self, mount: Path, folder: Path) -> None:
        self.folder = folder
        self._usage = KeptFile(folder / "cpu.stat")
        self._pressure = KeptFile(folder / "cpu.pressure")
        self._high = KeptFile(folder / "memory.high")
        self._controllers = KeptFile(folder / "cgroup.controllers")
        self._weight = WeightFiles(folder)
        self._effective = [KeptFile(path) for path in _effective_paths(mount, folder)]
        self.memory = MemoryGauge(ancestry(mount, folder)[:-1] or [folder])
        self._used_us = 0
        self._stalled_us: int | None = None
        self.exists = False
        self.births = 0
        """How often it has been found new, as after a restart of its unit."""
        self.cpu_time_us()

    def cpu_time_us(self) -> int:
        """CPU time used since the last call, or -1 if the cgroup is gone or new."""
        try:
            total = int(os.pread(self._usage.descriptor, 48, 0).split(None, 2)[1])
        except (OSError, ValueError, IndexError):
            self._start_afresh()
            return -1
        used, self._used_us = total - self._used_us, total
        return used if used >= 0 else -1

    def cpu_stall_us(self) -> int | None:
        """Time with a task waiting for a CPU since the last call, if known."""
        before, total = self._stalled_us, stall_us(self._pressure.read())
        self._stalled_us = total
        return None if before is None or total is None else max(total - before, 0)

    def cpus(self) -> frozenset[int]:
        for file in self._effective:
            if data := file.read():
                return _cpu_set(data)
        return frozenset()

    def memory_limit_bytes(self) -> int | None:
        return limit_bytes(self._high.read(32))

    def weight(self) -> int | None:
        return self._weight.read()

    def setting_files(self, with_memory: bool) -> list[KeptFile]:
        """Those just read. A controller that comes or goes shows in the first."""
        self._controllers.read()
        inherited = [file for file in self._effective if file.descriptor >= 0][:1]
        return [self._controllers, *inherited, *self._weight.present(), *[self._high] * with_memory]

    def close(self) -> None:
        for file in (self._usage, self._pressure, self._high, self._controllers, *self._effective):
            file.close()
        self._weight.close()
        self.memory.close()

    def _start_afresh(self) -> None:
        self.close()
        words = self._usage.read().split()
        self.exists = len(words) > 1
        self.births += self.exists
        self._used_us = int(words[1]) if self.exists else 0
        self._stalled_us = stall_us(self._pressure.read())
