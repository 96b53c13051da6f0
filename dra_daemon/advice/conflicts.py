"""What would fight dra, or keep a pool from using what it is given."""

import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from dra_daemon.advice.finding import Finding
from dra_daemon.advice.tree import subtree
from dra_daemon.backends.linux.cgroup import ancestry, effective_cpus
from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.units import format_cpu_list, parse_cpu_list

KUBELET_STATE = Path("/var/lib/kubelet/cpu_manager_state")

_CPU_RIVALS = {
    "tuned": "tuned is running. Profiles with `isolated_cores`, such as cpu-partitioning, move "
    "tasks between CPUs as dra does. See `tuned-adm active`, and choose a profile without it.",
    "numad": "numad is running, and binds processes to NUMA nodes behind dra's back. "
    "Stop it (`systemctl disable --now numad`), and give pools `numa_nodes` instead.",
}
_MEMORY_RIVALS = {
    name: f"{name} is running, and may kill a pool that stalls at its memory limit. "
    "Leave dra's pools out of its rules."
    for name in ("oomd", "systemd-oomd")
}


def rival_programs(
    proc: Path, manages_memory: bool, kubelet_state: Path = KUBELET_STATE
) -> Iterator[Finding]:
    running = {_text(path).strip() for path in proc.glob("[0-9]*/comm")}
    for name, message in (_CPU_RIVALS | _MEMORY_RIVALS if manages_memory else _CPU_RIVALS).items():
        if name in running:
            yield _conflict(message)
    # The file is readable only by root: without it, assume the worse.
    if "kubelet" in running and not re.search(r'"policyName":\s*"none"', _text(kubelet_state)):
        yield _conflict(
            "kubelet is running, and its static CPU manager, if on, rewrites the pods' cpusets. "
            "Set `cpuManagerPolicy: none`, or do not run dra on this node."
        )


def cpu_quotas(name: str, folder: Path, mount: Path, most_cpus: int) -> Iterator[Finding]:
    """A quota on an exclusive pool, above it or inside it, that would strand a CPU of its own."""
    levels = [*ancestry(mount, folder)[1:-1], *subtree(folder)]
    quotas = [
        (cpus, level) for level in levels if (cpus := _quota_cpus(level)) and cpus <= most_cpus - 1
    ]
    if quotas:
        cpus, level = quotas[0]
        more = f" (and {len(quotas) - 1} more)" if len(quotas) > 1 else ""
        yield _conflict(
            f"Pool {name}: /{level.relative_to(mount)} has a CPU quota of {cpus:.0%}{more}, so "
            f"it cannot use CPUs beyond that. Set `cpus.max` to {math.ceil(cpus)}, or remove its "
            "CPUQuota (cpu.max)."
        )


def pinned_threads(
    name: str, folder: Path, roots: Roots, host_cpus: Collection[int]
) -> Iterator[Finding]:
    pinned = [
        thread for cgroup in subtree(folder) for thread in _pinned_in(cgroup, roots, host_cpus)
    ]
    if pinned:
        thread, cpus = pinned[0]
        command = _text(roots.proc / thread / "comm").strip()
        yield _conflict(
            f"Pool {name} has pinned threads ({len(pinned)}), such as {command} ({thread}) on "
            f"CPUs {format_cpu_list(cpus)}. They will not spread to added CPUs. "
            "Remove CPUAffinity= or taskset, or set `cpus: off`."
        )


def _pinned_in(
    cgroup: Path, roots: Roots, host_cpus: Collection[int]
) -> list[tuple[str, frozenset[int]]]:
    def granted() -> frozenset[int]:
        version_1 = parse_cpu_list(_text(cgroup / "cpuset.effective_cpus"))
        return (version_1 or effective_cpus(roots.mount, cgroup)).intersection(host_cpus)

    before, pinned = granted(), []
    for thread in (_text(cgroup / "cgroup.threads") or _text(cgroup / "tasks")).split():
        mask = re.search(r"^Cpus_allowed_list:(.*)", _text(roots.proc / thread / "status"), re.M)
        if mask and not before <= (allowed := parse_cpu_list(mask[1])):
            pinned.append((thread, allowed))
    # A running dra may have moved CPUs meanwhile.
    return pinned if granted() == before else []


def _quota_cpus(cgroup: Path) -> float | None:
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    words = b" ".join(read_once(cgroup / file) for file in files).split()
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _conflict(message: str) -> Finding:
    return Finding("warning", "conflict", message)
