"""Policies on a real kernel: three slices in the QEMU guest serve jobs under shifting load.

Needs root and about six minutes. The simulator's figures for the same jobs are printed beside each.
"""

import argparse
import heapq
import itertools
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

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
COLUMNS = (
    "Policy",
    "Mean response, ms",
    "p99, ms",
    "Move delay, ms",
    "Weighted waiting",
    "Simulated, whole jobs",
    "Simulated, fluid",
)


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


def scenario(times, folder, job_s=JOB_S, other_busy=None, **simulation):
    """`other_busy` is by time, for a host where dra and the system compete for CPUs."""
    edges = np.arange(round(DURATION_S * 10) + 2) / 10
    rows = [
        f"{time_s},{name},{count * job_s[name] * 10}"
        for name in WEIGHTS
        for time_s, count in zip(edges, np.histogram(times[name], edges)[0], strict=False)
    ]
    pools = {
        name: {"weight": weight, "workload": {"job": f"{job_s[name]}s", "threads": THREADS}}
        for name, weight in WEIGHTS.items()
    }
    if other_busy:
        rows += [f"{time_s},other,{busy}" for time_s, busy in other_busy.items()]
        pools["other"] = {"workload": {"job": "10ms", "threads": 4}}
    (folder / "jobs.csv").write_text("\n".join(["time,pool,cpu", *rows]))
    simulation |= {"cpus": CPUS + 1, "trace": "jobs.csv", "warmup": f"{WARMUP_S}s"}
    (folder / "jobs.yaml").write_text(json.dumps({"simulation": simulation, "pools": pools}))
    return file_scenario(folder / "jobs.yaml")


def move_delay_s(looks):
    """The mean time from deciding a move to the first look that finds it made."""
    delays_s, decided = [], None
    for look in looks:
        if decided and look["live"] == decided["intended"]:
            delays_s.append(look["time_s"] - decided["time_s"])
            decided = None
        if not decided and look["live"] != look["intended"] and look["time_s"] > 0:
            decided = look
    return fmean(delays_s or [0.0])


def as_measured(times, looks, folder):
    """Whole jobs, with the move delay, CPU time per job and other load that the guest showed."""
    since_start = [look for look in looks if look["time_s"] > 0]
    job_s = {
        name: sum(look["busy"][name] * look["elapsed_s"] for look in since_start) / len(arrivals_s)
        for name, arrivals_s in times.items()
    }
    other_busy = {
        round(max(look["time_s"] - look["elapsed_s"], 0), 1): look["busy"]["other"]
        for look in since_start
        if look["time_s"] < DURATION_S
    }
    delay = f"{move_delay_s(looks):.3f}s"
    return scenario(times, folder, job_s, other_busy, whole_jobs=True, move_delay=delay)


def simulated_waiting(simulated, policy):
    by_pool = run(simulated, policy).waiting_by_pool
    return sum(weight * by_pool[name] for name, weight in WEIGHTS.items())


def in_guest(times, policies, folder):
    """By policy: each pool's response times, and what the loop saw."""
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


def show_row(policy, times, measured, folder):
    """Returns the weighted waiting."""
    scored = {n: np.array(measured["responses"][n])[np.array(times[n]) >= WARMUP_S] for n in times}
    waited_s = sum(WEIGHTS[name] * (scored[name] - JOB_S[name]).sum() for name in WEIGHTS)
    waiting, all_ms = waited_s / (DURATION_S - WARMUP_S), np.concatenate([*scored.values()]) * 1000
    looks = measured["looks"]
    cells = [
        f"`{policy}`",
        f"{all_ms.mean():.0f}",
        f"{np.quantile(all_ms, 0.99):.0f}",
        f"{delay_s * 1000:.0f}" if (delay_s := move_delay_s(looks)) else "",
        f"{waiting:.1f}",
        f"{simulated_waiting(as_measured(times, looks, folder), policy):.1f}" if looks else "",
        f"{simulated_waiting(scenario(times, folder), policy):.1f}",
    ]
    print(f"| {' | '.join(cells)} |")
    return waiting


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="0 is the one used in development")
    parser.add_argument("--policy", action="append", choices=POLICIES)
    arguments = parser.parse_args()
    times = arrivals(arguments.seed)
    with tempfile.TemporaryDirectory() as name:
        results = in_guest(times, arguments.policy or POLICIES, Path(name))
        print(f"| {' | '.join(COLUMNS)} |\n|---|{'--:|' * (len(COLUMNS) - 1)}")
        waiting = {p: show_row(p, times, measured, Path(name)) for p, measured in results.items()}
    if not arguments.policy:
        layered = min(waiting["layered-0.8"], waiting["layered-0.5"])
        for rival, cost, most in (("fixed split", waiting["static"], 0.5), ("layered", layered, 1)):
            ratio = waiting["dra"] / cost
            print(
                f"dra ÷ {rival}: {ratio:.2f}, target {most}: {'met' if ratio < most else 'MISSED'}"
            )


if __name__ == "__main__":
    main()
