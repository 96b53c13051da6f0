"""Boots clocked guests to make runs, and keeps each run's results until what made it changes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import contenders
from scenarios import Scenario

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "tests/guest"))
import images  # noqa: E402

RESULTS = images.CACHE / "runs"
HOST_LIMIT_S = 7200


@dataclass(frozen=True)
class Run:
    name: str
    scenario: Scenario
    contender: str
    seed: int
    kernel: str
    first_s: int
    last_s: int
    """The part of the scenario's load to play."""

    @property
    def seconds(self):
        return self.last_s - self.first_s

    @property
    def folder(self):
        made_by = (
            _digest(HERE / "load.c"),
            self.contender in contenders.DAEMONS and _daemon_digest(),
        )
        key = hashlib.sha256(repr((self, made_by)).encode()).hexdigest()[:10]
        return RESULTS / f"{self.name}-{self.contender.replace('/', 'of')}-{self.seed}-{key}"

    @property
    def is_done(self):
        return (self.folder / "result.json").exists()


def make(runs, traces=None):
    """In one boot, so the runs must agree on the kernel and the number of CPUs."""
    if not (runs := [run for run in runs if not run.is_done]):
        return
    with tempfile.TemporaryDirectory(prefix="dra-bench.") as name:
        stage, out = Path(name) / "stage", Path(name) / "out"
        _prepare(stage, runs, traces)
        command = [images.HERE / "guest.sh", "run", "-d", stage, "-o", out, "-t", HOST_LIMIT_S]
        command += ["-i", images.installed(), "-c", runs[0].scenario.cpus, "-k", runs[0].kernel]
        variables = {"GUEST_DIR": str(images.base())} | images.clocked(0)
        job = "python3 -S /carry/inside.py /carry/plan.json"
        status = subprocess.call([*map(str, command), job], env=os.environ | variables, stdout=2)
        RESULTS.mkdir(exist_ok=True)
        for result in out.glob("*/result.json"):
            for arrivals in (stage / "carry").glob(f"{result.parent.name}.*"):
                shutil.move(arrivals, result.parent / f"{arrivals.suffix[1:]}.arrivals")
            shutil.move(result.parent, RESULTS)
    if status:
        raise RuntimeError(f"the guest failed with status {status}")


def _prepare(stage, runs, traces):
    carry = stage / "carry"
    carry.mkdir(parents=True)
    if any(run.contender in contenders.DAEMONS for run in runs):
        images.copy_source(stage / "src")
        images.add_compiled_code(stage)
        shutil.rmtree(stage / "src")
    images.call("gcc", "-O2", "-static", "-pthread", HERE / "load.c", "-o", carry / "load")
    shutil.copy(HERE / "inside.py", carry)
    (carry / "plan.json").write_text(json.dumps([_plan(run, carry, traces) for run in runs]))


def _plan(run, carry, traces):
    key, pools = run.folder.name, []
    for pool in run.scenario.pools:
        if pool.demand:
            arrivals_s = pool.arrivals_s(run.last_s, run.seed, traces) - run.first_s
            arrivals_s[arrivals_s >= 0].tofile(carry / f"{key}.{pool.name}")
        unit = contenders.unit_of(pool)
        pools.append(
            {
                "name": pool.name,
                "unit": unit,
                "slice": "system.slice" if pool.in_system_slice else unit,
                "cgroup": f"system.slice/{unit}" if pool.in_system_slice else unit,
                "properties": contenders.properties(run.contender, run.scenario, pool),
                "threads": pool.threads,
                "job_s": pool.job_ms / 1000,
                "arrivals": f"{key}.{pool.name}",
            }
        )
    return {
        "key": key,
        "seconds": run.seconds,
        "pools": pools,
        "policy": contenders.policy(run.contender, run.scenario),
        "prefix": "chrt --fifo 1" if run.contender == "fifo" else "",
    }


@cache
def _daemon_digest():
    return _digest(*sorted((images.PROJECT / "dra_daemon").rglob("*.py")))


@cache
def _digest(*files):
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
