"""What a Linux host has to share out, and what it cannot measure."""

from collections.abc import Mapping
from pathlib import Path

from dra_daemon.backends.interface import Host, PoolFacts
from dra_daemon.backends.linux.files import Roots, limit_bytes, read_once
from dra_daemon.backends.linux.memory import host_memory_bytes
from dra_daemon.backends.linux.topology import read_cpus


def describe_host(roots: Roots, pools: tuple[PoolFacts, ...], lacks: tuple[str, ...] = ()) -> Host:
    return Host(read_cpus(roots.sysfs), host_memory_bytes(roots.proc), pools, lacks=lacks)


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


def own_cgroup(roots: Roots, controller: str = "") -> Path:
    """Where this process runs, below the mount. Version 2 is listed with no controller."""
    for line in read_once(roots.proc / "self/cgroup").decode(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            return Path(path.lstrip("/"))
    return Path()


def why_no_memory_limit(folder: Path, lifelines: Mapping[Path, str]) -> str | None:
    """`lifelines` are the cgroups of all that dra needs in order to let go, each with its name."""
    for cgroup, name in lifelines.items():
        if cgroup.is_relative_to(folder):
            return (
                f"{name} runs in this pool, so a leak here would freeze what dra needs in order "
                "to lift the limit. Remove `memory:`, or make pools of the workloads inside it."
            )
    return None
