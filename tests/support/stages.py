"""The hosts that need no kernel: simulated, Solaris stand-ins, and a generated cgroup v2 tree."""

from dra_daemon.backends.cgroup2 import Cgroup2Backend
from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.registry import open_backend
from dra_daemon.backends.solaris import SolarisBackend
from dra_daemon.units import MIB, parse_cpu_list
from support.contract_test import POOLS, Stage, pause
from support.linux_tree import LinuxTree
from support.solaris_host import SolarisHost


class SimulatedStage(Stage):
    """The backend is the host, so it stands for every process. Load comes from a trace."""

    BUSY_FROM_S = {"web": 100, "batch": 200}  # noqa: RUF012 (never changed)

    def __init__(self, folder):
        super().__init__(folder)
        rows = ["0,web,0", "0,batch,0", "100,web,5", "200,web,0", "200,batch,5", "300,batch,0"]
        trace = "".join(f"{row},{32 * MIB}\n" for row in rows)
        (folder / "demand.csv").write_text(f"time,pool,cpu,memory\n{trace}")
        simulation = {"cpus": 8, "memory": "2GiB", "trace": "demand.csv"}
        self.keys = {"backend": "simulated", "exclusive": True, "simulation": simulation}
        self._backend = open_backend("simulated", self.state_dir)

    def target(self, pool):
        return {}

    def new_backend(self):
        return self._backend

    def cpus(self, pool):
        return self._backend._settings.cpus[POOLS.index(pool)]

    def memory_limit(self, pool):
        return self._backend._settings.memory_limit_bytes[POOLS.index(pool)]

    def load(self, pool, threads):
        assert threads == 5
        pause(self._backend, self.BUSY_FROM_S[pool] - self._backend.now_s())
        self._backend.sample()

    def remove(self, pool):
        self._backend.vanish(pool)

    def create(self, pool):
        self._backend.reappear(pool)


class SolarisStage(Stage):
    """web is a zone, and batch a project."""

    timeout_s = 60

    def __init__(self, folder, monkeypatch, threads_per_core=1):
        super().__init__(folder)
        psets = {"pset_default": [0, 1], "web_set": [2, 3, 4], "batch_set": [5, 6, 7]}
        self.host = SolarisHost(folder / "bin", psets, threads_per_core)
        self.host.add("zones", "web", rss=32 * MIB)
        self.host.add("projects", "batch", rss=32 * MIB)
        monkeypatch.setenv("PATH", str(self.host.bin), prepend=":")

    def target(self, pool):
        return {"pset": f"{pool}_set", "zone" if pool == "web" else "project": pool}

    def new_backend(self):
        return SolarisBackend(self.state_dir, timeout_s=self.timeout_s, memory_gap_s=0.7)

    def cpus(self, pool):
        return self.host.cpus(f"{pool}_set")

    def memory_limit(self, pool):
        return self.host.state["zones" if pool == "web" else "projects"][pool]["cap"] or None

    def load(self, pool, threads):
        for name in POOLS:
            self.host.set("psets", f"{name}_set", threads=threads * (name == pool))

    def remove(self, pool):
        self._removed = self.host.state["psets"][f"{pool}_set"]
        self.host.destroy(f"{pool}_set")

    def create(self, pool):
        self.host.set("psets", **{f"{pool}_set": self._removed})
        self.host.set("cpus", 1, pset=f"{pool}_set")


class TreeStage(Stage):
    """Plain files carry no load, so this one is for tests beyond the contract."""

    def __init__(self, folder):
        super().__init__(folder)
        self.tree = LinuxTree(folder / "host")
        for pool in POOLS:
            self.create(pool)

    def target(self, pool):
        return {"cgroup": f"/{pool}"}

    def new_backend(self):
        tree = self.tree
        return Cgroup2Backend(self.state_dir, Roots(tree.mount, tree.proc, tree.sysfs))

    def cpus(self, pool):
        return parse_cpu_list((self.cgroup(pool) / "cpuset.cpus").read_text())

    def cgroup(self, pool):
        return self.tree.folder(pool)

    def weight(self, pool):
        idle, weight = (
            int((self.cgroup(pool) / f"cpu.{end}").read_text()) for end in ("idle", "weight")
        )
        return 0 if idle else weight

    def memory_limit(self, pool):
        text = (self.cgroup(pool) / "memory.high").read_text().strip()
        return None if text == "max" else int(text)

    def load(self, pool, threads):
        raise NotImplementedError

    def remove(self, pool):
        self.tree.remove_cgroup(pool)

    def create(self, pool):
        self.tree.add_cgroup(pool, anon_bytes=32 * MIB)
