"""Runs real `dra run` processes on a simulated host."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import yaml
from click.testing import CliRunner

from dra_daemon.cli import dra

TESTS = Path(__file__).parent.parent
POOLS = {"web": {"weight": 8, "workload": {"job": "50ms"}}, "batch": {"workload": {"job": "1s"}}}


def eventually(check, timeout_s=20):
    deadline_s = time.monotonic() + timeout_s
    while not (found := check()):
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.01)
    return found


class Running:
    def __init__(self, command, **options):
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
        self.lines = []
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.process.stderr))
        self._reader.start()

    def events(self, name=None):
        events = [json.loads(line) for line in list(self.lines) if line.startswith("{")]
        return [event for event in events if name in (None, event["event"])]

    def await_event(self, name):
        eventually(lambda: self.events(name) or not self._reader.is_alive())
        assert self.events(name), "".join(self.lines)
        return self.events(name)[0]

    def wait(self):
        code = self.process.wait(30)
        self._reader.join()
        self.process.stderr.close()
        return code

    def stop(self):
        self.process.terminate()
        return self.wait()


class Site:
    """A folder with a policy, a trace in which web and batch take turns, and their daemons."""

    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "dra.yaml"
        self.state_dir, self.runtime_dir = folder / "state", folder / "run"
        self.started = []
        rows = (
            f"{time_s},{pool},{5 if (time_s // 10 + turn) % 2 else 0.5}\n"
            for time_s in range(0, 4000, 10)
            for turn, pool in enumerate(POOLS)
        )
        (folder / "demand.csv").write_text("time,pool,cpu\n" + "".join(rows))
        plugin = folder / "recorded-1.dist-info"
        plugin.mkdir()
        (plugin / "METADATA").write_text("Name: recorded\nVersion: 1\n")
        (plugin / "entry_points.txt").write_text(
            "[dra.backends]\nrecorded = support.daemon_backend:RecordedBackend\n"
        )
        self.write()

    def write(self, speed=40, **keys):
        policy = {
            "backend": "recorded",
            "state_dir": "state",
            "runtime_dir": "run",
            "exclusive": True,
            "reserve": {"cpus": 0},
            "simulation": {"cpus": 8, "trace": "demand.csv", "speed": speed},
            "pools": POOLS,
        }
        self.config.write_text(yaml.safe_dump(policy | keys, sort_keys=False))

    def environment(self, **extra):
        return os.environ | {"PYTHONPATH": f"{self.folder}:{TESTS}"} | extra

    def spawn(self, *arguments, environment=None, python=("-m", "dra_daemon"), **options):
        command = [sys.executable, *python, "run", "--config", self.config, *arguments]
        running = Running(command, env=self.environment(**environment or {}), **options)
        self.started.append(running)
        return running

    def start(self, *arguments, **options):
        running = self.spawn(*arguments, **options)
        running.await_event("split")
        return running

    def run(self, *arguments, **options):
        running = self.spawn(*arguments, **options)
        assert running.wait() == 0, "".join(running.lines)
        return running

    def dra(self, *arguments, code=0, **environment):
        result = CliRunner().invoke(
            dra, [*arguments, "--config", str(self.config)], env=environment, catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result.output

    def status(self):
        return json.loads(self.dra("status", "--json"))

    def pool(self, name):
        return next(pool for pool in self.status()["pools"] if pool["name"] == name)

    def confined(self):
        """The resources whose originals are still to be put back."""
        record = self.state_dir / "undo.json"
        originals = json.loads(record.read_text())["originals"] if record.exists() else []
        return {original["resource"] for original in originals}

    def close(self):
        for running in self.started:
            running.process.kill()
            running.wait()
