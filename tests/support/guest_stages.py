"""The guest's kernel as a stage for the three Linux backends."""

import json
import os
import shutil
import subprocess
from abc import abstractmethod
from pathlib import Path

from dra_daemon.backends.registry import backend_name, open_backend
from support.contract_test import POOLS, Stage
from support.guest import CGROUPS, memory_high, sh, until, weight

TENANT = "/system.slice/tenant.service"


class KernelStage(Stage):
    """Each pool holds one sleeping task, whose affinity is the truth about the pool's CPUs."""

    name: str

    def __init__(self, folder):
        super().__init__(folder)
        self._sleepers, self._spinners = {}, []
        for pool in POOLS:
            self.create(pool)

    @abstractmethod
    def folders(self, cgroup):
        """Those that a task joins."""

    def new_backend(self):
        assert backend_name(self.config()) == self.name
        return open_backend(self.name, self.state_dir)

    def start(self, cgroup, *command):
        task = subprocess.Popen(command)
        for folder in self.folders(cgroup):
            (folder / "cgroup.procs").write_text(str(task.pid))
        return task

    def cpus(self, pool):
        return frozenset(os.sched_getaffinity(self._sleepers[pool].pid))

    def weight(self, pool):
        return weight(self.folders(pool)[0])

    def pin(self, pool, cpus):
        os.sched_setaffinity(self._sleepers[pool].pid, cpus)

    def load(self, pool, threads):
        _end(self._spinners)
        self._spinners = [
            self.start(pool, "sh", "-c", "while :; do :; done") for _ in range(threads)
        ]

    def create(self, pool):
        """`pool` may also be a path inside one."""
        self._make(pool)
        self._sleepers[pool] = self.start(pool, "sleep", "infinity")

    def vacate(self, pool):
        """Under version 2, a cgroup with tasks cannot pass controllers on to a container."""
        _end([self._sleepers[pool]])

    def remove(self, pool):
        _end([self._sleepers.pop(pool)])
        self._unmake(pool)

    def close(self):
        self.load("web", 0)
        super().close()
        for pool in sorted(self._sleepers, reverse=True):
            self.remove(pool)

    def _make(self, pool):
        for folder in self.folders(pool):
            folder.mkdir()

    def _unmake(self, pool):
        for folder in self.folders(pool):
            folder.rmdir()


class Cgroup2Stage(KernelStage):
    """Below a service with Delegate=yes."""

    name = "cgroup2"

    def __init__(self, folder):
        tenant = CGROUPS / TENANT[1:]
        if not tenant.exists():
            sh(
                "systemd-run -q -u tenant -p Delegate=yes -p Type=exec sleep infinity\n"
                f"cd {tenant} && mkdir main && cat cgroup.procs >main/cgroup.procs &&"
                "echo +cpuset +cpu +memory >cgroup.subtree_control"
            )
        super().__init__(folder)

    def target(self, pool):
        return {"cgroup": f"{TENANT}/{pool}"}

    def folders(self, cgroup):
        return [CGROUPS / TENANT[1:] / cgroup]

    def memory_limit(self, pool):
        text = (self.folders(pool)[0] / "memory.high").read_text().strip()
        return None if text == "max" else int(text)


class Cgroup1Stage(KernelStage):
    name = "cgroup1"

    def __init__(self, folder):
        super().__init__(folder)
        # Recent stable kernels accept a soft limit and drop it.
        file = CGROUPS / "memory/web/memory.soft_limit_in_bytes"
        file.write_text("1G")
        self.has_memory_limits = self.memory_limit("web") is not None
        file.write_text("-1")

    def target(self, pool):
        return {"cgroup": f"/{pool}"}

    def folders(self, cgroup):
        return [CGROUPS / controller / cgroup for controller in ("cpuset", "cpuacct", "memory")]

    def memory_limit(self, pool):
        limit = int((CGROUPS / "memory" / pool / "memory.soft_limit_in_bytes").read_text())
        return limit if limit < 2**62 else None

    def weight(self, pool):
        idle, shares = (
            int((CGROUPS / "cpu" / pool / name).read_text()) for name in ("cpu.idle", "cpu.shares")
        )
        return 0 if idle else round(shares / 10.24)

    def _make(self, pool):
        super()._make(pool)
        folder = self.folders(pool)[0]
        for name in ("cpuset.mems", "cpuset.cpus"):
            (folder / name).write_text((folder.parent / name).read_text())


class SystemdStage(KernelStage):
    name = "systemd"
    confines_unlisted = True

    def target(self, pool):
        return {"unit": f"{pool}.slice"}

    def folders(self, cgroup):
        return [CGROUPS / f"{cgroup}.slice/{cgroup}.scope"]

    def memory_limit(self, pool):
        return memory_high(f"{pool}.slice")

    def weight(self, pool):
        return weight(f"{pool}.slice")

    def create(self, pool):
        scope = ["systemd-run", "-q", "--scope", f"--slice={pool}", f"--unit={pool}"]
        task = self._sleepers[pool] = subprocess.Popen([*scope, "sleep", "infinity"])
        until(lambda: Path(f"/proc/{task.pid}/comm").read_text() == "sleep\n")

    def close(self):
        self.load("web", 0)
        for backend in self._opened:
            backend.close()
        self._opened = []
        self.open().restore()
        super().close()

    def _unmake(self, pool):
        sh(f"systemctl stop {pool}.slice")


def _end(tasks):
    for task in tasks:
        task.kill()
    for task in tasks:
        task.wait()


def busybox_root(folder):
    """A container's whole file system."""
    (folder / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", folder / "bin")
    for name in ("sh", "sleep", "seq"):
        (folder / "bin" / name).symlink_to("busybox")
    return folder


class RuncContainer:
    def __init__(self, folder, cgroup):
        busybox_root(folder / "rootfs")
        sh(f"cd {folder} && runc spec")
        spec = json.loads((folder / "config.json").read_text())
        spec["process"] |= {"terminal": False, "args": ["sleep", "1000"]}
        spec["linux"]["cgroupsPath"] = cgroup
        (folder / "config.json").write_text(json.dumps(spec))
        self._folder = folder

    def start(self):
        folder = self._folder
        sh(f"cd {folder} && runc run -d --pid-file pid box >log 2>&1 </dev/null || ! cat log")

    def cpus(self):
        return os.sched_getaffinity(int((self._folder / "pid").read_text()))

    def close(self):
        sh("runc delete --force box")
