"""Drive the guest's systemd, and the dra installed there, as an administrator would."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
POLICY = Path("/etc/dra/dra.yaml")
UNIT_FILES = Path("/etc/systemd/system")
RUNTIME_DROP_INS = Path("/run/systemd/system.control")
MIB = 2**20
_FOUND = {}


def sh(command, check=True):
    """Standard output. With `check=False`, the whole result instead."""
    result = subprocess.run(
        ["bash", "-c", command], capture_output=True, text=True, timeout=300, check=False
    )
    if not check:
        return result
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout.strip()


def until(condition, timeout_s=30):
    """Wait for `condition()` to be true, and return the seconds that took."""
    started_s = time.monotonic()
    while not condition():
        assert time.monotonic() - started_s < timeout_s, f"still false after {timeout_s} s"
        time.sleep(0.1 + min((time.monotonic() - started_s) / 20, 0.4))
    return time.monotonic() - started_s


def cpu_set(text):
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)}


def cgroup_of(unit):
    """The unit's cgroup, or None while it is not running."""
    # Tests poll, and a walk of the tree would take the emulated CPU from dra.
    if unit not in _FOUND or not _FOUND[unit].is_dir():
        _FOUND.pop(unit, None)
        _FOUND.update({folder.name.lstrip("_"): folder for folder in _unit_cgroups()})
    return _FOUND.get(unit)


def cpus(unit):
    """Where the tasks of a unit, or of a cgroup folder, may run."""
    folder = unit if isinstance(unit, Path) else cgroup_of(unit)
    assert folder, f"{unit} is not running"
    for level in (folder, *folder.parents):
        with suppress(OSError):
            return cpu_set((level / "cpuset.cpus.effective").read_text())
    raise AssertionError(f"{folder} is not a cgroup")


def memory_high(unit):
    """In bytes; None for no limit."""
    text = (cgroup_of(unit) / "memory.high").read_text().strip()
    return None if text == "max" else int(text)


def weight(unit):
    """The kernel weight of a unit, or of a cgroup folder; 0 in the idle class."""
    folder = unit if isinstance(unit, Path) else cgroup_of(unit)
    with suppress(FileNotFoundError):
        idle = int((folder / "cpu.idle").read_text())
        return 0 if idle else int((folder / "cpu.weight").read_text())
    return 100


def counter(unit, file_name, key):
    """One line of a file such as memory.events."""
    lines = (cgroup_of(unit) / file_name).read_text().splitlines()
    return int(dict(line.split() for line in lines)[key])


def oom_kills():
    return int(re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())[1])


def disjoint(*units):
    sets = [cpus(unit) for unit in units]
    return sum(map(len, sets)) == len(set().union(*sets))


def show(unit, name):
    return sh(f"systemctl show --value -p {name} {shlex.quote(unit)}")


@contextmanager
def stopped(service):
    """Its process gets no CPU time meanwhile."""
    pid = int(show(service, "MainPID"))
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def offline(*cpu_ids):
    switches = [Path(f"/sys/devices/system/cpu/cpu{cpu}/online") for cpu in cpu_ids]
    try:
        for switch in switches:
            switch.write_text("0")
        yield
    finally:
        for switch in switches:
            switch.write_text("1")


def settings():
    """Every limit in force and every runtime drop-in. Units without a limit are left out."""
    everywhere = cpu_set(Path("/sys/devices/system/cpu/online").read_text())
    found = {}
    for root in (RUNTIME_DROP_INS, Path("/run/systemd/transient")):
        for folder in root.glob("*.d"):
            try:
                found |= {str(path): path.read_text() for path in folder.iterdir()}
            except FileNotFoundError:
                found[str(folder)] = "a restore is going on"
    for folder in _unit_cgroups():
        with suppress(OSError):
            allowed = [cpus(folder)]
            for pid in (folder / "cgroup.procs").read_text().split():
                with suppress(ProcessLookupError):
                    allowed.append(os.sched_getaffinity(int(pid)))
            if narrow := {tuple(sorted(own)) for own in allowed if own != everywhere}:
                found[f"{folder.name} CPUs"] = narrow
            if weight(folder) != 100:
                found[f"{folder.name} weight"] = weight(folder)
            if (high := (folder / "memory.high").read_text().strip()) != "max":
                found[f"{folder.name} memory"] = high
    return found


def _unit_cgroups():
    slices = [CGROUPS]
    for parent in slices:
        with suppress(FileNotFoundError):
            for name in next(os.walk(parent), ("", [], []))[1]:
                yield parent / name
                if name.endswith(".slice"):
                    slices.append(parent / name)


class Guest:
    """Whatever is made through it is gone after the test, and dra is stopped."""

    def __init__(self):
        self._units, self._files, self._made = [], [], 0
        self._since = f"@{time.time():.6f}"

    def write(self, path, text):
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        self._files.append(path)
        return path

    def slices(self, *names, start=True, **properties):
        lines = "".join(f"{key}={value}\n" for key, value in properties.items())
        for name in names:
            self.write(UNIT_FILES / name, f"[Slice]\n{lines}")
        self._units += names
        if start:
            sh(f"systemctl start {shlex.join(names)}")

    def service(self, name, command, start=True, **properties):
        """A service with a unit file, so that it can be stopped and started again."""
        lines = "".join(f"{key}={value}\n" for key, value in properties.items())
        script = self.write(f"/var/lib/guest/{name}.sh", command)
        self.write(UNIT_FILES / name, f"[Service]\nExecStart=/bin/sh {script}\n{lines}")
        self._units.append(name)
        if start:
            sh(f"systemctl start {name}")

    def run(self, command, in_slice="system.slice", **properties):
        """Start a shell command as a transient service, and return the unit's name."""
        self._made += 1
        name = f"job{self._made}.service"
        script = self.write(f"/var/lib/guest/{name}.sh", command)
        options = " ".join(f"-p {key}={shlex.quote(str(text))}" for key, text in properties.items())
        sh(f"systemd-run -q -u {name} --slice={shlex.quote(in_slice)} {options} /bin/sh {script}")
        self._units.append(name)
        return name

    def burn(self, in_slice, threads):
        """Keep this many threads runnable, and return the unit to `stop`."""
        return self.run(spin(threads), in_slice, KillSignal="SIGKILL", SuccessExitStatus="SIGKILL")

    def stop(self, *units):
        sh(f"systemctl stop {shlex.join(units)}")

    def policy(self, policy):
        """Write the policy file, from a dictionary or as text."""
        self.write(POLICY, policy if isinstance(policy, str) else json.dumps(policy, indent=1))

    def start_dra(self, policy=None):
        if policy is not None:
            self.policy(policy)
        sh("systemctl start dra")

    def events(self, name=None):
        """dra's journal entries during this test, with `DRA_FROM` as `from` and so on."""
        match = f"DRA_EVENT={name}" if name else ""
        lines = sh(f"journalctl -u dra -o json --since {self._since} {match}").splitlines()
        entries = (json.loads(line) for line in lines if '"DRA_EVENT"' in line)
        return [{k.removeprefix("DRA_").lower(): v for k, v in entry.items()} for entry in entries]

    def journal(self):
        units = "-u dra -u dra-release"
        return sh(f"journalctl {units} -o short-precise --no-hostname --since {self._since}")

    def clean_up(self):
        sh(f"systemctl stop dra dra-release {shlex.join(self._units)}", check=False)
        print(self.journal())
        for drop_in in RUNTIME_DROP_INS.glob("*/50-AllowedCPUs.conf"):
            # Merely deleting it would leave the unit's tasks where they are.
            every = "$(cat /sys/devices/system/cpu/possible)"
            unit = shlex.quote(drop_in.parent.stem)
            sh(f"systemctl set-property --runtime {unit} AllowedCPUs={every}", check=False)
        for path in self._files:
            path.unlink(missing_ok=True)
        persistent = UNIT_FILES.with_suffix(".control")
        for folder in (RUNTIME_DROP_INS, persistent, "/var/lib/dra", "/run/dra"):
            shutil.rmtree(folder, ignore_errors=True)
        sh("systemctl daemon-reload; systemctl reset-failed")
        # A stopped slice's cgroup can linger, with a limit that the next test would take as given.
        for folder in filter(None, map(cgroup_of, self._units)):
            with suppress(OSError):
                (folder / "memory.high").write_text("max")
            with suppress(OSError):
                folder.rmdir()


def spin(threads):
    """A shell command that keeps this many threads runnable."""
    return f"for i in $(seq {threads}); do while :; do :; done & done; wait"


SLICES = ("web.slice", "db.slice", "batch.slice")


def three_pools(**settings):
    """An exclusive policy for `SLICES`, in which web and db have their memory managed too."""
    pools = {
        "web": {"unit": "web.slice", "weight": 4, "memory": {}},
        "db": {"unit": "db.slice", "weight": 4, "memory": {}},
        "batch": {"unit": "batch.slice", "weight": 4},
    }
    return {"exclusive": True, "log_moves": "all", "pools": pools, **settings}


def is_split(units=SLICES):
    """The units, systemd and the other services each have CPUs of their own."""
    return disjoint(*units, "init.scope") and disjoint(*units, "dbus.service")


def is_managed():
    """dra has taken over all that `three_pools` gives it."""
    return is_split() and bool(memory_high("web.slice") and memory_high("db.slice"))
