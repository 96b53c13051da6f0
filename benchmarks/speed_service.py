"""The running daemon, for speed.py: its commands' latency, its footprint, and its history."""

import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import psutil
from speed_look import generate
from speed_rows import amount, show
from speed_simulator import (
    DAY_S,
    DRA,
    POOLS,
    day_of_demand,
    seconds_to_run,
    write_scenario,
    write_trace,
)

from dra_daemon.units import MIB

IMPORTS = "import click, msgspec, numpy, yaml; print(flush=True); input()"


def median_ms(*command):
    return statistics.median(seconds_to_run(*command) for _ in range(11)) * 1e3


def resident_mib(process):
    return process.memory_info().rss / MIB


@contextmanager
def daemon_on_tree(folder):
    """`dra run` on 32 generated cgroups, once it has made its first split."""
    tree, config = generate(folder, 32, 128)
    command, variables = [*DRA, "run", "--config", config], os.environ | tree.environment
    with psutil.Popen(command, stderr=subprocess.PIPE, env=variables) as daemon:
        try:
            assert any(b"split" in line for line in daemon.stderr), "dra did not start"
            yield daemon, config
        finally:
            daemon.terminate()
            daemon.communicate()


def commands(folder):
    reference = (
        f"Python with click: {amount(median_ms(sys.executable, '-c', 'import click'), 'ms')}"
    )
    show("`dra --help`", median_ms(*DRA, "--help"), "ms", 150, reference)
    with daemon_on_tree(folder) as (daemon, config):
        for command, most_ms in (("status", 150), ("explain", None)):
            took_ms = median_ms(*DRA, command, "--config", config)
            show(f"`dra {command}`, 32 pools", took_ms, "ms", most_ms, reference)
        used_mib = resident_mib(daemon)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", IMPORTS], **pipes) as bare:
        bare.stdout.readline()
        reference = f"its libraries: {amount(resident_mib(bare), 'MiB')}"
        bare.communicate(b"\n")
    show("Resident memory after those commands", used_mib, "MiB", 50, reference)


def disk_mib(folder):
    sizes = []
    for path in folder.rglob("*"):
        try:
            sizes.append(path.stat().st_size)
        except FileNotFoundError:  # Pruned or renamed just now.
            continue
    return sum(sizes) / MIB


def typical(readings):
    """Descriptors come and go as files are saved, but a leak would raise the least."""
    resident, descriptors, disk = readings.T
    return np.median(resident), descriptors.min(), np.median(disk)


def week(folder):
    """Looks are 10 s apart, to be quick. History is kept for a day, so that most is pruned."""
    rng = np.random.default_rng(0)
    rows = (
        f"{hour * 3600},p{pool},{rng.uniform(0.2, 3):.2f}"
        for hour in range(7 * 24 + 1)
        for pool in range(3)
    )
    (folder / "demand.csv").write_text("\n".join(["time,pool,cpu", *rows]))
    policy = {
        "state_dir": "state",
        "runtime_dir": "run",
        "exclusive": True,
        "interval": "10s",
        "history": {"keep": "24h"},
        "simulation": {"cpus": 32, "trace": "demand.csv"},
        "pools": {f"p{pool}": {"weight": 1 + pool} for pool in range(3)},
    }
    (folder / "dra.yaml").write_text(json.dumps(policy))
    readings, command = [], [*DRA, "run", "--config", folder / "dra.yaml"]
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as daemon:
        while daemon.poll() is None:
            readings.append((resident_mib(daemon), daemon.num_fds(), disk_mib(folder / "state")))
            time.sleep(0.2)
    assert daemon.returncode == 0 and (folder / "state/models.json").exists()
    _, early, _, late = map(typical, np.array_split(readings, 4))
    # History is deleted a segment at a time, and its size follows the load.
    measures = ("Resident memory", "MiB", 1.03), ("Descriptors", "", 1), ("State", "MiB", 1.1)
    for (what, unit, slack), before, after in zip(measures, early, late, strict=True):
        reference = f"its second quarter: {amount(before, unit)}"
        show(f"{what}, last quarter of a simulated week", after, unit, slack * before, reference)


def replay(folder):
    write_trace(folder, day_of_demand(), POOLS * DAY_S)
    config, page = write_scenario(folder, 64, DAY_S), folder / "report.html"
    recording_s = seconds_to_run(*DRA, "run", "--config", config)
    replay_s = seconds_to_run(*DRA, "simulate", "--recorded", "--config", config, "--policy", "dra")
    reference = f"recording it in simulation: {amount(recording_s, 's')}"
    show(f"Replaying a recorded day of {POOLS} pools", replay_s, "s", 120, reference)
    show("Its report", seconds_to_run(*DRA, "report", "--config", config, "-o", page), "s", 10)
    show("The report's size", page.stat().st_size / 1e6, "MB", 5)
