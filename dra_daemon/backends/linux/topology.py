"""Which CPUs a Linux host can share out, and which of them share a core, cache or node."""

from pathlib import Path

from dra_daemon.backends.interface import Cpu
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
