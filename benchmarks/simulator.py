"""Time `dra simulate` as users call it: reading long traces, and replaying a day."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from dra_daemon.arrays import Floats
from dra_sim.suite.shapes import Shapes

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


def seconds_to_simulate(folder: Path, cpus: int, duration_s: int) -> float:
    lines = [f"simulation: {{cpus: {cpus}, trace: demand.csv, duration: {duration_s}s}}", "pools:"]
    for pool in range(POOLS):
        weight, job = TENANTS[pool % len(TENANTS)]
        lines.append(f"  pool{pool}: {{weight: {weight}, workload: {{job: {job}}}}}")
    scenario = folder / "scenario.yaml"
    scenario.write_text("\n".join(lines), encoding="utf-8")
    command = [sys.executable, "-m", "dra_daemon", "simulate", str(scenario), "--policy", "dra"]
    began_s = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began_s


def show(what: str, seconds: float, most_s: float) -> None:
    verdict = "met" if seconds <= most_s else "MISSED"
    print(f"{what:52}{seconds:7.1f} s   at most {most_s:3.0f} s: {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["reading", "replay"], help="default: both")
    arguments, demand = parser.parse_args(), day_of_demand()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.part != "replay":
            for millions, dated in ((1, False), (1, True), (10, False)):
                write_trace(folder, demand, millions * 1_000_000, dated)
                what = f"Start, and read {millions} million rows{' of dates' * dated}"
                show(what, seconds_to_simulate(folder, 64, 1), 3 * millions)
        if arguments.part != "reading":
            write_trace(folder, demand, POOLS * DAY_S)
            for cpus in (64, 44):
                what = f"Replay a day of {POOLS} pools on {cpus} CPUs"
                show(what, seconds_to_simulate(folder, cpus, DAY_S), 120)


if __name__ == "__main__":
    main()
