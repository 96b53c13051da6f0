"""Topology, use and waiting, from kstat and poolstat."""

from collections.abc import Iterable, Mapping

from dra_daemon.backends.interface import Cpu
from dra_daemon.backends.solaris.commands import Commands
from dra_daemon.backends.solaris.psets import Pset

_BUSY_TICKS = ("cpu_ticks_user", "cpu_ticks_kernel")
_IDLE_TICKS = ("cpu_ticks_idle", "cpu_ticks_wait")


def read_cpus(commands: Commands, ids: Iterable[int]) -> tuple[Cpu, ...]:
    """A chip stands for both the last-level cache and the NUMA node."""
    info = commands.kstat("cpu_info:::core_id", "cpu_info:::chip_id")
    cores: dict[tuple[int, int], int] = {}
    cpus = []
    for cpu in sorted(ids):
        chip = info.get(("cpu_info", cpu, "chip_id"), 0)
        core = cores.setdefault((chip, info.get(("cpu_info", cpu, "core_id"), cpu)), cpu)
        cpus.append(Cpu(cpu, core, chip, chip))
    return tuple(cpus)


class LoadMeter:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._counters = self._read()
        self._waiting: dict[int, tuple[float, int]] = {}
        self.has_run_queues = ("unix", 0, "updates") in self._counters

    def measure(self, psets: Mapping[str, Pset]) -> dict[str, tuple[float, float]]:
        """Busy CPUs and waiting threads of each set, since the previous call."""
        before, now = self._counters, self._read()
        self._counters = now
        grown = {key: now[key] - before[key] for key in now.keys() & before.keys()}
        loads = {} if self.has_run_queues else self._load_averages()

        def busy_share(cpu: int) -> float:
            busy = sum(grown.get(("cpu", cpu, ticks), 0) for ticks in _BUSY_TICKS)
            idle = sum(grown.get(("cpu", cpu, ticks), 0) for ticks in _IDLE_TICKS)
            return busy / (busy + idle) if busy > 0 and idle >= 0 else 0.0

        measured = {}
        for name, pset in psets.items():
            busy = sum(map(busy_share, pset.online))
            instance = max(pset.id, 0)
            if pset.id in loads:
                self._waiting[pset.id] = loads[pset.id] - busy, len(pset.online)
            elif (updates := grown.get(("unix", instance, "updates"), 0)) > 0:
                queued = grown["unix", instance, "runnable"] / updates
                self._waiting[pset.id] = queued, len(pset.online)
            # Queues are counted once a second. Until the next count, CPUs that the set has gained
            # must not be asked for again.
            waiting, size = self._waiting.get(pset.id, (0.0, 0))
            measured[name] = busy, max(waiting, 0.0) if len(pset.online) <= size else 0.0
        return measured

    def _read(self) -> dict[tuple[str, int, str], int]:
        return self._commands.kstat(
            "cpu::sys:cpu_ticks_*", "unix::pset:runnable", "unix::pset:updates"
        )

    def _load_averages(self) -> dict[int, float]:
        """By id, since poolstat cuts long names short."""
        lines = self._commands.run("poolstat", "-r", "pset", "-o", "rid,load").splitlines()
        rows = (line.split() for line in lines[1:] if line.strip())
        return {int(rid): float(load) for rid, load in rows}
