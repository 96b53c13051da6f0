"""`dra simulate` from start to exit, for speed.py."""

import csv
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from speed_rows import amount, show

from dra_daemon.arrays import Floats
from dra_sim.suite.shapes import Shapes

DRA = [sys.executable, "-m", "dra_daemon"]
POOLS = 8
DAY_S = 86400
TENANTS = ((8, "20ms"), (4, "50ms"), (2, "200ms"), (1, "1s"))


def day_of_demand() -> Floats:
    """One row a second. The pools peak in turn, and keep 32 CPUs busy on average."""
    shapes = Shapes(np.random.default_rng(3), DAY_S)
    pools = (
        shapes.wave(1.5, 6.5, DAY_S, p / POOLS) * shapes.wander(1, 0.35, 20) for p in range(POOLS)
    )
    return np.column_stack([demand[::10] for demand in pools])


def write_trace(folder: Path, demand: Floats, rows: int, dated: bool = False) -> None:
    seconds = np.arange(rows // POOLS)
    times = (np.datetime64("2026-03-02T00:00:00") + seconds if dated else seconds).astype(str)
    with (folder / "demand.csv").open("w", encoding="utf-8") as file:
        file.write("time,pool,cpu\n")
        for second, stamp in enumerate(times.tolist()):
            values = enumerate(demand[second % len(demand)].tolist())
            file.writelines(f"{stamp},pool{pool},{cpu:.2f}\n" for pool, cpu in values)


def write_scenario(folder: Path, cpus: int, duration_s: int) -> Path:
    lines = [f"simulation: {{cpus: {cpus}, trace: demand.csv, duration: {duration_s}s}}"]
    lines += ["exclusive: true", "state_dir: state", "runtime_dir: run", "pools:"]
    for pool in range(POOLS):
        weight, job = TENANTS[pool % len(TENANTS)]
        lines.append(f"  pool{pool}: {{weight: {weight}, workload: {{job: {job}}}}}")
    scenario = folder / "scenario.yaml"
    scenario.write_text("\n".join(lines), encoding="utf-8")
    return scenario


def seconds_to_run(*command: str | Path) -> float:
    began_s = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return time.perf_counter() - began_s


def seconds_to_simulate(scenario: str | Path, policy: str = "dra") -> float:
    return seconds_to_run(*DRA, "simulate", scenario, "--policy", policy)


def paper(_folder: Path) -> None:
    for policy in ("dra", "frl"):
        show(
            f"`dra simulate paper --policy {policy}`", seconds_to_simulate("paper", policy), "s", 25
        )


def reading(folder: Path) -> None:
    demand = day_of_demand()
    for millions, dated in ((1, False), (1, True), (10, False)):
        write_trace(folder, demand, millions * 1_000_000, dated)
        began_s = time.perf_counter()
        with (folder / "demand.csv").open(encoding="utf-8") as file:
            sum(float(row[2]) for row in csv.reader(file) if row[2] != "cpu")
        reference = f"`csv`, summing a column: {amount(time.perf_counter() - began_s, 's')}"
        what = f"Start, and read {millions} million rows{' of dates' * dated}"
        show(what, seconds_to_simulate(write_scenario(folder, 64, 1)), "s", 3 * millions, reference)


def tight(folder: Path) -> None:
    """A simulation's time follows how often the policy looks and moves."""
    write_trace(folder, day_of_demand(), POOLS * DAY_S)
    took_s = seconds_to_simulate(write_scenario(folder, 44, DAY_S))
    show(f"Replaying a day of {POOLS} pools from a trace, on a host 73% busy", took_s, "s", 120)
