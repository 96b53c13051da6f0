"""A stand-in for systemd and its bus, over a generated tree.

It keeps properties, writes drop-ins under systemd's names, rereads them on a reload, and passes
values to the tree as a kernel would take them.
"""

import re

from jeepney import HeaderFields

from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.systemd import SystemdBackend
from dra_daemon.backends.systemd.bus import Reply, unit_path
from dra_daemon.backends.systemd.setting import Setting
from dra_daemon.storage import write_atomically
from dra_daemon.units import MIB, parse_cpu_list
from support.contract_test import POOLS
from support.stages import TreeStage

CONTROLS = {"AllowedCPUs": "cpu", "MemoryHigh": "memory", "CPUWeight": "weight"}
UNSET = {"AllowedCPUs": "", "MemoryHigh": "infinity", "CPUWeight": ""}


class Systemd:
    """It is its own bus."""

    def __init__(self, tree):
        self.tree, self.version = tree, "252.36-1"
        self.drop_ins = tree.root / "run/systemd/system.control"
        self.drop_ins.mkdir(parents=True)
        self.cgroups, self.files, self.values, self.affinity = {}, {}, {}, {}
        self.calls = []
        self.refused = set()
        """Names of methods."""
        self.unheeded = set()
        """Units whose values the kernel does not take."""
        self.on_reload = lambda: None

    def start(self, cgroup, affinity=(), **unit_file):
        unit = cgroup.rpartition("/")[2]
        self.tree.add_cgroup(cgroup, self._every_cpu(), anon_bytes=32 * MIB)
        self.cgroups[unit], self.files[unit], self.affinity[unit] = cgroup, unit_file, affinity
        self._load(unit)

    def stop(self, unit, unload=False):
        cgroup = self.cgroups.pop(unit)
        self.tree.remove_cgroup(cgroup)
        self.tree.folder(cgroup).mkdir()  # The tree renames, and inotify must see a removal.
        self.tree.folder(cgroup).rmdir()
        if unload:
            del self.values[unit]

    def set_property(self, unit, name, value):
        path = self.drop_ins / f"{unit}.d/50-{name}.conf"
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, f"[Slice]\n{name}={value}\n".encode(), durable=False)
        self.values[unit][name] = value
        self._realize(unit)

    def drop_in_names(self):
        return sorted(str(path.relative_to(self.drop_ins)) for path in self.drop_ins.rglob("*"))

    def call(self, calls, timeout_s=None):
        replies = []
        for call in calls:
            method, path = (call.header.fields[f] for f in (HeaderFields.member, HeaderFields.path))
            self.calls.append(method)
            try:
                if method in self.refused:
                    raise KeyError(method)
                replies.append(Reply(getattr(self, method)(path, *call.body)))
            except KeyError as error:
                replies.append(Reply(None, f"refused {error}"))
        return replies

    def close(self):
        pass

    def Get(self, path, _interface, name):
        if name == "Version":
            return self.version
        unit = {unit_path(unit): unit for unit in self.values}[path]
        if name == "Slice":
            return self.cgroups[unit].split("/")[-2]
        if name == "CPUAffinity":
            return bytes([sum(1 << cpu for cpu in self.affinity[unit])])
        return Setting(unit, CONTROLS[name]).set_call(self.values[unit][name]).body[2][0][1][1]

    def GetUnit(self, _, unit):
        if unit not in self.values:
            raise KeyError(f"Unit {unit} not loaded.")
        return unit_path(unit)

    def GetUnitByControlGroup(self, _, cgroup):
        units = {f"/{own}": unit for unit, own in self.cgroups.items()}
        return unit_path(units[cgroup])

    def ListUnitsByPatterns(self, *_):
        return [(unit,) for unit in self.cgroups if unit.endswith(".service")]

    def SetUnitProperties(self, _, unit, _runtime, properties):
        for name, (_, value) in properties:
            self.set_property(unit, name, Setting(unit, CONTROLS[name]).from_bus(value))

    def Reload(self, _=None):
        self.on_reload()
        for unit in self.values:
            self._load(unit)

    def _load(self, unit):
        values = self.values[unit] = UNSET | self.files[unit]
        for path in sorted(self.drop_ins.glob(f"{unit}.d/*.conf")):
            values |= re.findall(r"^(\w+)=(.*)$", path.read_text(), re.MULTILINE)
        self._realize(unit)

    def _realize(self, unit):
        if unit not in self.cgroups or unit in self.unheeded:
            return
        cpus, high, weight = (self.values[unit][name] for name in UNSET)
        files = {
            "memory.high": high.replace("infinity", "max"),
            "cpu.idle": int(weight == "idle"),
            "cpu.weight": 100 if weight in ("", "idle") else weight,
        }
        # The kernel will not empty the list of a cgroup that has tasks.
        if cpus and parse_cpu_list(cpus) <= self._every_cpu():
            files["cpuset.cpus"] = cpus
        for name, text in files.items():
            # A kernel's files are never empty for a moment, as a truncated one is.
            with (self.tree.folder(self.cgroups[unit]) / name).open("r+") as file:
                file.write(f"{text:<20}\n")

    def _every_cpu(self):
        return parse_cpu_list((self.tree.mount / "cpuset.cpus.effective").read_text())


class StandInStage(TreeStage):
    confines_unlisted = True

    def __init__(self, folder):
        self.systemd = None
        super().__init__(folder)
        for cgroup in ("init.scope", "system.slice", "system.slice/dbus.service"):
            self.systemd.start(cgroup)

    def target(self, pool):
        return {"unit": f"{pool}.slice"}

    def new_backend(self):
        tree = self.tree
        roots = Roots(tree.mount, tree.proc, tree.sysfs, tree.root)
        return SystemdBackend(self.state_dir, roots, lambda _timeout_s: self.systemd)

    def cgroup(self, pool):
        return self.tree.folder(f"{pool}.slice" if pool in POOLS else pool)

    def remove(self, pool):
        self.systemd.stop(f"{pool}.slice")

    def create(self, pool):
        self.systemd = self.systemd or Systemd(self.tree)
        self.systemd.start(f"{pool}.slice")
