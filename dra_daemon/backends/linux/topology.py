"""Which CPUs a Linux host can share out, and which of them share a core, cache or node."""

from pathlib import Path

from dra_daemon.backends.interface import Cpu
from dra_daemon.backends.linux.cgroup import ancestry
from dra_daemon.backends.linux.files import Roots
from dra_daemon.units import parse_cpu_list


def read_cpus(sysfs: Path = Path("/sys")) -> tuple[Cpu, ...]:
    """Cores and caches are numbered by their lowest CPU, since `core_id` repeats per socket."""
    cpu_dir = sysfs / "devices/system/cpu"
    usable = parse_cpu_list((cpu_dir / "online").read_text()) - _cpu_list(cpu_dir / "isolated")
    nodes = {
        cpu: int(node.name.removeprefix("node"))
        for node in (sysfs / "devices/system/node").glob("node[0-9]*")
        for cpu in _cpu_list(node / "cpulist")
    }
    caches: dict[int, int] = {}
    cpus = []
    for cpu in sorted(usable):
        folder = cpu_dir / f"cpu{cpu}"
        if cpu not in caches:
            caches |= dict.fromkeys(_last_level_cache(folder) | {cpu}, cpu)
        core = min(_cpu_list(folder / "topology/thread_siblings_list"), default=cpu)
        cpus.append(Cpu(cpu, core, caches[cpu], nodes.get(cpu, 0)))
    return tuple(cpus)


def shareable_cpus(roots: Roots) -> frozenset[int]:
    return _cpu_list(roots.sysfs / "devices/system/cpu/online") - set_apart_cpus(roots)


def set_apart_cpus(roots: Roots) -> frozenset[int]:
    """By `isolcpus`, or in a cpuset partition."""
    return _cpu_list(roots.sysfs / "devices/system/cpu/isolated") | _partitioned_cpus(roots)


def grantable_cpus(roots: Roots) -> frozenset[int]:
    """The widest list that leaves partitions whole. It covers CPUs that come online later."""
    return _cpu_list(roots.sysfs / "devices/system/cpu/possible") - _partitioned_cpus(roots)


def is_partition(folder: Path) -> bool:
    return _read(folder / "cpuset.cpus.partition").strip() not in ("", "member")


def why_in_partition(mount: Path, folder: Path) -> str | None:
    if partition := next(filter(is_partition, ancestry(mount, folder)[:-1]), None):
        return f"/{partition.relative_to(mount)} is a cpuset partition, whose CPUs are set apart"
    return None


def _partitioned_cpus(roots: Roots) -> frozenset[int]:
    """The root cgroup has every online CPU but those."""
    if not (left := _cpu_list(roots.mount / "cpuset.cpus.effective")):
        return frozenset()
    return _cpu_list(roots.sysfs / "devices/system/cpu/online") - left


def _last_level_cache(cpu_folder: Path) -> frozenset[int]:
    """Where no cache is described, as in some virtual machines, the socket stands for it."""
    caches = list(cpu_folder.glob("cache/index[0-9]*"))
    if not caches:
        return _cpu_list(cpu_folder / "topology/core_siblings_list")
    return _cpu_list(max(caches, key=lambda cache: _read(cache / "level")) / "shared_cpu_list")


def _cpu_list(path: Path) -> frozenset[int]:
    return parse_cpu_list(_read(path))


def _read(path: Path) -> str:
    """Files are missing on some architectures, and vanish when a CPU goes offline."""
    try:
        return path.read_text()
    except OSError:
        return ""
