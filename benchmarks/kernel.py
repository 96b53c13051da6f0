"""Policies on a real kernel: three slices in the QEMU guest serve jobs under shifting load.

Needs root and about six minutes. The simulator's figure for the same jobs is printed beside each.
"""

import argparse
import heapq
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from dra_sim.run import run
from dra_sim.scenario import file_scenario

HERE = Path(__file__).parent
CPUS = 7
"""Of the guest's 8. Everything else, dra included, keeps one."""
THREADS = 16
WEIGHTS = {"web": 4, "db": 2, "batch": 1}
JOB_S = {"web": 0.1, "db": 0.15, "batch": 0.3}
QUIET_CPUS, BUSY_CPUS, TURN_S = 0.5, 3.5, 6.0
WARMUP_S, DURATION_S = 18.0, 54.0
POLICIES = ("static", "reactive", "layered-0.8", "layered-0.5", "dra", "shared")


def arrivals(seed):
    """Poisson arrivals; the pools take turns at being busy."""
    rng, times = np.random.default_rng(seed), {name: [] for name in WEIGHTS}
    for turn in range(round(DURATION_S / TURN_S)):
        for index, name in enumerate(WEIGHTS):
            cpus = BUSY_CPUS if turn % len(WEIGHTS) == index else QUIET_CPUS
            count = rng.poisson(cpus * TURN_S / JOB_S[name])
            times[name] += np.sort(rng.uniform(turn * TURN_S, (turn + 1) * TURN_S, count)).tolist()
    return times


def best_fixed_split(times):
    def waiting(name, cpus):
        free_s, total_s = [0.0] * cpus, 0.0
        for arrival_s in times[name]:
            start_s = max(heapq.heappop(free_s), arrival_s)
            heapq.heappush(free_s, start_s + JOB_S[name])
            total_s += (start_s - arrival_s) * (arrival_s >= WARMUP_S)
        return WEIGHTS[name] * total_s

    splits = (s for s in itertools.product(range(1, CPUS), repeat=len(WEIGHTS)) if sum(s) == CPUS)
    best = min(splits, key=lambda split: sum(map(waiting, WEIGHTS, split)))
    return dict(zip(WEIGHTS, best, strict=True))


def scenario(times, folder):
    edges = np.arange(round(DURATION_S * 10) + 2) / 10
    rows = [
        f"{time_s},{name},{count * JOB_S[name] * 10}"
        for name in WEIGHTS
        for time_s, count in zip(edges, np.histogram(times[name], edges)[0], strict=False)
    ]
    (folder / "jobs.csv").write_text("\n".join(["time,pool,cpu", *rows]))
    pools = {
        name: {"weight": weight, "workload": {"job": f"{JOB_S[name]}s", "threads": THREADS}}
        for name, weight in WEIGHTS.items()
    }
    simulation = {"cpus": CPUS + 1, "trace": "jobs.csv", "warmup": f"{WARMUP_S}s"}
    (folder / "jobs.yaml").write_text(json.dumps({"simulation": simulation, "pools": pools}))
    return file_scenario(folder / "jobs.yaml")


def in_guest(times, policies, folder):
    """By policy and pool, each job's response time."""
    plan = {
        "policies": policies,
        "weights": WEIGHTS,
        "job_s": JOB_S,
        "threads": THREADS,
        "arrivals": times,
        "fixed": best_fixed_split(times),
    }
    (folder / "plan.json").write_text(json.dumps(plan))
    command = [HERE.parent / "tests/guest/run.sh", "systemd", "--quick", "--out", folder]
    command += ["--carry", folder / "plan.json", "--carry", HERE / "kernel_guest.py"]
    script = "/opt/dra/bin/python /carry/kernel_guest.py /carry/plan.json $OUT/responses.json"
    subprocess.run([*command, "--command", script], check=True)
    return json.loads(next(folder.glob("*/responses.json")).read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--policy", action="append", choices=POLICIES)
    arguments = parser.parse_args()
    times, waiting = arrivals(arguments.seed), {}
    with tempfile.TemporaryDirectory() as folder:
        simulated = scenario(times, Path(folder))
        responses = in_guest(times, arguments.policy or POLICIES, Path(folder))

    print("| Policy | Mean response, ms | p99, ms | Weighted waiting | In the simulator |")
    print("|---|--:|--:|--:|--:|")
    for policy, by_pool in responses.items():
        scored = {n: np.array(by_pool[n])[np.array(times[n]) >= WARMUP_S] for n in WEIGHTS}
        waited_s = sum(WEIGHTS[name] * (scored[name] - JOB_S[name]).sum() for name in WEIGHTS)
        waiting[policy] = waited_s / (DURATION_S - WARMUP_S)
        all_ms = np.concatenate(list(scored.values())) * 1000
        print(
            f"| `{policy}` | {all_ms.mean():.0f} | {np.quantile(all_ms, 0.99):.0f} "
            f"| {waiting[policy]:.1f} | {run(simulated, policy).weighted_waiting:.1f} |"
        )
    if not arguments.policy:
        layered = min(waiting["layered-0.8"], waiting["layered-0.5"])
        for rival, cost, most in (("fixed split", waiting["static"], 0.5), ("layered", layered, 1)):
            ratio = waiting["dra"] / cost
            print(
                f"dra ÷ {rival}: {ratio:.2f}, target {most}: {'met' if ratio < most else 'MISSED'}"
            )


if __name__ == "__main__":
    main()
