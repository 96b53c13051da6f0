"""What a Linux host has to share out, and what it cannot measure."""

from pathlib import Path

from dra_daemon.backends.interface import Host, PoolFacts
from dra_daemon.backends.linux.files import Roots, limit_bytes, read_once
from dra_daemon.backends.linux.memory import HostMemory
from dra_daemon.backends.linux.topology import read_cpus


def describe_host(roots: Roots, pools: tuple[PoolFacts, ...], lacks: tuple[str, ...] = ()) -> Host:
    memory = HostMemory.parse(read_once(roots.proc / "meminfo"))
    return Host(read_cpus(roots.sysfs), memory.total_bytes, pools, lacks=lacks)


def missing_measurements(roots: Roots, folder: Path | None) -> tuple[str, ...]:
    """Probed by reading `folder`, a cgroup: pressure files can exist and still refuse."""
    lacks = []
    if not read_once(roots.proc / "schedstat"):
        lacks.append(
            "/proc/schedstat is missing, so dra sees that a pool waits but not how long its "
            "queue is. Use a kernel built with CONFIG_SCHEDSTATS."
        )
    if folder and not read_once(folder / "cpu.pressure"):
        lacks.append(
            "Pressure stall information (PSI) is off, so dra notices load only at its next look "
            "and judges memory stalls by use alone. Boot with psi=1."
        )
    return tuple(lacks)


def memory_ceiling_bytes(folder: Path, original_high_bytes: int | None) -> int | None:
    """The lower of the administrator's two limits."""
    limits = (original_high_bytes, limit_bytes(read_once(folder / "memory.max")))
    return min((limit for limit in limits if limit is not None), default=None)
