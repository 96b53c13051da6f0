"""The half of speed.py that runs in the guest. It changes real units: never run it elsewhere."""

import argparse
import json
import multiprocessing
import os
import random
import re
import select
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from dra_daemon.backends.linux.files import KeptFile
from dra_daemon.backends.systemd.bus import Bus, manager_call
from dra_daemon.units import parse_cpu_list
from support.guest import CGROUPS, MIB, UNIT_FILES, Guest, memory_high, sh, show, until

HERE = Path(__file__).parent
SLICES = [f"p{pool}.slice" for pool in range(16)]
POLICY = {
    "exclusive": True,
    "pools": {unit.split(".")[0]: {"unit": unit, "memory": {}} for unit in SLICES},
}
CPUSETS = {unit: KeptFile(CGROUPS / unit / "cpuset.cpus.effective") for unit in SLICES}
SENPAI = {
    "name": "senpai",
    "silence-logs": "engine,plugins",
    "detectors": [["always", {"name": "continue", "args": {}}]],
    "actions": [{"name": "senpai", "args": {"cgroup": "p*.slice"}}],
}
JOB_S, JOB_GAP_S = 0.005, 0.2
STEPS, BARE_STEPS, MOVING_S = 7, 7, 12
LAYERS = Path("/run/layers.txt")
HELPERS = {"pid1": ["systemd"], "bus": ["dbus-daemon", "systemd-journal"], "triggers": ["psimon"]}
"""What works on a daemon's behalf. `psimon` is the kernel's thread for a pressure trigger."""


def enter(unit, pid=0):
    (CGROUPS / unit / unit.replace(".slice", ".service") / "cgroup.procs").write_text(str(pid))


def serve(unit):
    """Hold a heap, and run short jobs that arrive at random and allocate a little."""
    enter(unit)
    os.setpriority(os.PRIO_PROCESS, 0, 0)
    rng, heap = random.Random(unit), [b"x" * (8 * MIB), b""]
    while True:
        time.sleep(rng.expovariate(1 / JOB_GAP_S))
        done_s = time.thread_time() + JOB_S
        heap[1] = b"x" * rng.randrange(MIB // 4)
        while time.thread_time() < done_s:
            pass


def send(number, processes):
    for process in processes:
        os.kill(process.pid, number)


@contextmanager
def running(processes):
    send(signal.SIGCONT, processes)
    try:
        yield
    finally:
        send(signal.SIGSTOP, processes)


def cpu_ms(pids):
    tasks = (task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e6


def cpus(unit):
    """Polled from the CPU that dra runs on, so it must be cheap."""
    return parse_cpu_list(CPUSETS[unit].read().decode())


def pids_named(names):
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (folder / "comm").read_text().strip() in names:
                yield int(folder.name)


class Bench:
    def __init__(self, window_s, layers):
        self.guest, self.window_s, self.results = Guest(), window_s, {}
        self.layers = layers
        for unit in SLICES:
            holder = unit.replace(".slice", ".service")
            self.guest.service(holder, "exec sleep infinity", start=False, Slice=unit)
        sh("systemctl start " + " ".join(SLICES).replace(".slice", ".service"))
        self.servers = [
            multiprocessing.Process(target=serve, args=[unit], daemon=True) for unit in SLICES
        ]
        for server in self.servers:
            server.start()
        self.spinners = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(5)]
        send(signal.SIGSTOP, self.spinners)
        until(lambda: all(self.used_bytes(unit) > 8 * MIB for unit in SLICES))
        send(signal.SIGSTOP, self.servers)
        self._calls = Path("/run/calls")
        match = "type=method_call,destination=org.freedesktop.systemd1"
        with self._calls.open("w") as file:
            self._monitor = subprocess.Popen(["dbus-monitor", "--system", match], stdout=file)
        os.setpriority(os.PRIO_PROCESS, 0, -10)

    def close(self):
        send(signal.SIGKILL, [*self.servers, *self.spinners, self._monitor])

    def used_bytes(self, unit):
        return int((CGROUPS / unit / "memory.current").read_text())

    def calls(self):
        """For each call to systemd so far, whether it gave a unit's property a new value."""
        values, changed = {}, []
        for call in self._calls.read_text().split("\nmethod call ")[1:]:
            header, _, body = call.strip().partition("\n")
            setting = tuple(re.findall(r'string "(.*)"', body))
            changed.append("SetUnitProperties" in header and values.get(setting) != body)
            values[setting] = body
        return changed

    @contextmanager
    def costing(self, name, pid):
        groups = [pid], *(list(pids_named(names)) for names in HELPERS.values())
        calls_before = len(self.calls())
        timed = self.layers and name.startswith("dra")
        if timed:
            os.kill(pid, signal.SIGUSR1)
            time.sleep(0.2)
        before_ms, began_s = [cpu_ms(pids) for pids in groups], time.monotonic()
        yield
        took_s = time.monotonic() - began_s
        rates = [(cpu_ms(pids) - ms) / took_s for pids, ms in zip(groups, before_ms, strict=True)]
        result = {f"{key}_ms": rate for key, rate in zip(("own", *HELPERS), rates, strict=True)}
        calls = self.calls()[calls_before:]
        result["calls"], result["changes"] = len(calls), sum(calls)
        result["resident_mib"] = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) / 256
        self.results[name] = result
        print(name, {key: round(value, 2) for key, value in result.items()}, flush=True)
        if timed:
            os.kill(pid, signal.SIGUSR1)
            time.sleep(1.1)
            print(LAYERS.read_text(), flush=True)

    def idle_and_light(self, name, pid, window_s):
        with self.costing(f"{name} idle", pid):
            time.sleep(window_s)
        with running(self.servers):
            time.sleep(2)
            with self.costing(f"{name} light", pid):
                time.sleep(window_s)

    def oomd(self):
        """Its cost is the same every second, so a short window will do."""
        rules = self.guest.write("/run/senpai.json", json.dumps({"rulesets": [SENPAI]}))
        unit = self.guest.run(f"exec oomd --interval 1 --config {rules}", Nice=-15)
        until(lambda: all(map(memory_high, SLICES)))
        time.sleep(2)
        self.idle_and_light("oomd", int(show(unit, "MainPID")), min(self.window_s, 12))
        self.guest.stop(unit)
        for name in SLICES:
            (CGROUPS / name / "memory.high").write_text("max")

    @contextmanager
    def dra(self):
        self.guest.start_dra(POLICY)
        pid = int(show("dra", "MainPID"))
        until(lambda: all(map(memory_high, SLICES)) and 0 < len(cpus(SLICES[-1])) < 5)
        time.sleep(6)
        yield pid
        report = json.loads(sh("dra status --json"))
        states = {pool["state"] for pool in report["pools"]}
        assert states == {"live"} and not report["fallback"], report
        assert report["service"]["pid"] == pid
        self.guest.stop("dra")

    def overload(self, unit):
        """Spinners, still stopped, that are one too many for the pool."""
        spinners = self.spinners[: len(cpus(unit)) + 1]
        for spinner in spinners:
            enter(unit, spinner.pid)
        return spinners

    def steps(self, name, count, rest_s, react=lambda unit: None):
        """From the start of an overload until the kernel shows the pool another CPU."""
        rng, times_ms = random.Random(0), []
        for step in range(count):
            unit = min(SLICES[step:] + SLICES[:step], key=lambda unit: len(cpus(unit)))
            spinners = []
            # A pool that gains a CPU during the rest would no longer be overloaded.
            while len(spinners) <= len(cpus(unit)):
                spinners = self.overload(unit)
                time.sleep(rest_s + rng.random())
            held, began_s = len(cpus(unit)), time.monotonic()
            with running(spinners):
                react(unit)
                while len(cpus(unit)) <= held and time.monotonic() < began_s + 5:
                    time.sleep(0.01)
                times_ms.append((time.monotonic() - began_s) * 1e3)
        self.results[name] = times_ms
        print(name, [round(ms) for ms in times_ms], flush=True)

    def bare_steps(self):
        """A trigger and two D-Bus calls, with no policy in between."""
        bus = Bus(10)

        def allow(unit, *cpus):
            mask = sum(1 << cpu for cpu in cpus).to_bytes(3, "little")
            change = [("AllowedCPUs", ("ay", mask))]
            return manager_call("SetUnitProperties", "sba(sv)", unit, True, change)

        own = {unit: row + 2 for row, unit in enumerate(SLICES)}
        bus.call([allow(unit, cpu) for unit, cpu in own.items()])
        triggers = {unit: os.open(CGROUPS / unit / "cpu.pressure", os.O_RDWR) for unit in SLICES}
        for descriptor in triggers.values():
            os.write(descriptor, b"some 50000 500000\0")

        def react(unit):
            select.select([], [], [triggers[unit]], 5)
            before = SLICES[SLICES.index(unit) - 1]
            bus.call([allow(before, own[before])])
            bus.call([allow(unit, own[unit], 19)])

        self.steps("bare steps", BARE_STEPS, 0.1, react)
        for descriptor in triggers.values():
            os.close(descriptor)

    def moving(self, pid):
        """Another pool is overloaded every second."""
        with self.costing("dra moving", pid):
            for second in range(MOVING_S):
                with running(self.overload(SLICES[second * 7 % len(SLICES)])):
                    time.sleep(1)

    def time_layers(self):
        command = f"{sys.executable} {HERE}/speed_layers.py {LAYERS}"
        drop_in = UNIT_FILES / "dra.service.d/layers.conf"
        self.guest.write(drop_in, f"[Service]\nExecStart=\nExecStart={command}\n")
        sh("systemctl daemon-reload")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+")
    parser.add_argument("--window", type=float, required=True)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    parts, bench = set(arguments.parts), Bench(arguments.window, "layers" in arguments.parts)
    try:
        if "calm" in parts:
            bench.oomd()
        if bench.layers:
            bench.time_layers()
        with bench.dra() as pid:
            if "calm" in parts:
                bench.idle_and_light("dra", pid, arguments.window)
            if "step" in parts:
                # The policy stays alert for 2 s after a move. A step must find it calm.
                bench.steps("dra steps", STEPS, 3.2)
            if "moving" in parts:
                bench.moving(pid)
        if "step" in parts:
            bench.bare_steps()
    except Exception:
        print(bench.guest.journal())
        raise
    finally:
        bench.close()
    arguments.output.write_text(json.dumps(bench.results))


if __name__ == "__main__":
    main()
