"""A generated /sys, /proc and cgroup v2 mount, for running Linux code without touching the host.

The files are plain ones: they hold what was last written, and refuse nothing. Nothing is inherited
either, so give `cpus` to a cgroup that has pools below it.
"""

import tempfile
from pathlib import Path

from dra_daemon.backends.interface import Cpu
from dra_daemon.units import GIB, KIB, format_cpu_list


def machine(sockets=1, caches=1, cores=4, threads=1):
    """`caches` per socket and `cores` per cache, with second threads numbered last, as on x86."""
    total = sockets * caches * cores
    return [
        Cpu(thread * total + core, core, core // cores, core // (cores * caches))
        for thread in range(threads)
        for core in range(total)
    ]


def write_files(folder, files):
    """Rewrites in place, so that descriptors kept open see the new text."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def write_sysfs(sysfs, cpus, offline=(), isolated=()):
    online = [cpu for cpu in cpus if cpu.id not in offline]

    def sharing(cpu, part):
        return format_cpu_list(c.id for c in online if getattr(c, part) == getattr(cpu, part))

    files = {
        "cpu/online": format_cpu_list(cpu.id for cpu in online),
        "cpu/possible": format_cpu_list(cpu.id for cpu in cpus),
        "cpu/isolated": format_cpu_list(isolated),
    }
    for cpu in online:
        core, folder = sharing(cpu, "core"), f"cpu/cpu{cpu.id}"
        files[f"node/node{cpu.node}/cpulist"] = sharing(cpu, "node")
        files[f"{folder}/topology/thread_siblings_list"] = core
        files[f"{folder}/topology/core_siblings_list"] = sharing(cpu, "node")
        levels = [(1, core), (1, core), (2, core), (3, sharing(cpu, "cache"))]
        for index, (level, shared) in enumerate(levels):
            files[f"{folder}/cache/index{index}/level"] = level
            files[f"{folder}/cache/index{index}/shared_cpu_list"] = shared
    write_files(sysfs / "devices/system", files)


def _pressure(total_us):
    return "\n".join(
        f"{kind} avg10=0.00 avg60=0.00 avg300=0.00 total={total_us}" for kind in ("some", "full")
    )


class LinuxTree:
    def __init__(self, root: Path, cpus=None, memory_bytes=16 * GIB):
        self.root = root
        self.sysfs, self.proc, self.mount = root / "sys", root / "proc", root / "cgroup"
        self.cpus = cpus or machine(cores=8)
        self._waited_ns = {cpu.id: 0 for cpu in self.cpus}
        self._used_us = {}
        write_sysfs(self.sysfs, self.cpus)
        meminfo = {
            "MemTotal": memory_bytes,
            "MemFree": memory_bytes // 2,
            "MemAvailable": memory_bytes * 7 // 8,
            "SwapTotal": 0,
            "SwapFree": 0,
            "Hugetlb": 0,
        }
        write_files(
            self.proc,
            {
                "meminfo": "\n".join(f"{key}: {size // KIB} kB" for key, size in meminfo.items()),
                "sys/kernel/random/boot_id": "5a1c0d2e-0000-4000-8000-000000000001",
            },
        )
        self._write_schedstat()
        write_files(
            self.mount,
            {
                "cgroup.controllers": "cpuset cpu memory",
                "cgroup.subtree_control": "cpuset cpu memory",
                "cpuset.cpus.effective": format_cpu_list(self._waited_ns),
            },
        )

    def add_cgroup(self, path, cpus=(), memory_high="max", anon_bytes=0, cache_bytes=0):
        stat = {
            "anon": anon_bytes,
            "file": cache_bytes,
            "shmem": 0,
            "active_file": 0,
            "inactive_file": cache_bytes,
            "slab_reclaimable": 0,
            "workingset_refault_anon": 0,
            "workingset_refault_file": 0,
        }
        write_files(
            self.folder(path),
            {
                "cgroup.controllers": "cpuset cpu memory",
                "cgroup.subtree_control": "cpuset cpu memory",
                "cgroup.events": "populated 1\nfrozen 0",
                "cpuset.cpus": format_cpu_list(cpus),
                "cpu.weight": 100,
                "cpu.idle": 0,
                "memory.current": anon_bytes + cache_bytes,
                "memory.high": memory_high,
                "memory.max": "max",
                "memory.reclaim": "",
                "memory.stat": "\n".join(f"{key} {value}" for key, value in stat.items()),
                "memory.pressure": _pressure(0),
            },
        )
        effective = self.folder(path) / "cpuset.cpus.effective"
        effective.unlink(missing_ok=True)
        effective.symlink_to("cpuset.cpus")
        self._used_us[path] = 0
        self.use_cpu(path, 0)

    def remove_cgroup(self, path):
        """Descriptors kept open then read nothing, as they would fail on a kernel."""
        for file in self.folder(path).rglob("*.*"):
            if file.is_file():
                file.write_text("")
        # The files are kept, so that a cgroup made again cannot get their inodes.
        self.folder(path).rename(tempfile.mkdtemp(prefix="removed", dir=self.mount.parent))

    @property
    def environment(self):
        """Points `dra` at this tree."""
        roots = {"CGROUP": self.mount, "PROC": self.proc, "SYS": self.sysfs}
        return {f"DRA_{name}_ROOT": str(path) for name, path in roots.items()}

    def folder(self, path):
        return self.mount / path.lstrip("/")

    def use_cpu(self, path, seconds):
        used_us = self._used_us[path] = self._used_us[path] + round(seconds * 1e6)
        stat = f"usage_usec {used_us}\nuser_usec {used_us}\nsystem_usec 0"
        write_files(self.folder(path), {"cpu.stat": stat, "cpu.pressure": _pressure(used_us)})

    def wait_on_cpu(self, cpu, seconds):
        self._waited_ns[cpu] += round(seconds * 1e9)
        self._write_schedstat()

    def _write_schedstat(self):
        lines = [f"cpu{cpu} 0 0 0 0 0 0 0 {ns} 0" for cpu, ns in self._waited_ns.items()]
        write_files(self.proc, {"schedstat": "\n".join(["version 15", "timestamp 1", *lines])})
