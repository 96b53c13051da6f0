"""Measure the selfish load balancer: `python benchmarks/balance.py [simulated | real]`."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pickle import dumps

import numpy as np

from dra_daemon import balance
from dra_daemon.balance.policy_search import PARAMETER_COUNT, Forecaster
from dra_daemon.balance.worker import Worker
from dra_sim import selfish

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import particles
from particles import STEPS, Array, advance, all_positions

Contender = Callable[[list[Array]], list[Array]]


def even_pinned(blocks: list[Array]) -> list[Array]:
    """Half of the items for each CPU, on the balancer's own pinned workers."""
    cpus = os.sched_getaffinity(0)
    halves = range(len(blocks) // 2), range(len(blocks) // 2, len(blocks))
    workers = [Worker(advance, cpu) for cpu in cpus]
    for worker in workers:
        worker.place(cpus)
    for step in range(STEPS):
        shared = dumps((all_positions(blocks),))
        for worker, half in zip(workers, halves, strict=True):
            worker.send(step, half, blocks, shared)
        blocks = []
        for worker in workers:
            _, outcome = worker.receive()
            if isinstance(outcome, Exception):
                raise outcome
            blocks += outcome
    for worker in workers:
        worker.stop()
    return blocks


def pool(blocks: list[Array], chunk: int, pinned: bool = False) -> list[Array]:
    with multiprocessing.Pool(2) as workers:
        if pinned:
            children = multiprocessing.active_children()
            for child, cpu in zip(children, os.sched_getaffinity(0), strict=True):
                assert child.pid is not None
                os.sched_setaffinity(child.pid, {cpu})
        for _ in range(STEPS):
            blocks = workers.map(partial(advance, everyone=all_positions(blocks)), blocks, chunk)
    return blocks


CONTENDERS: dict[str, Contender] = {
    "even split, pinned": even_pinned,
    "even split, unpinned Pool": partial(pool, chunk=particles.BLOCKS // 2),
    "Pool, chunks of 1": partial(pool, chunk=1),
    "Pool, chunks of 4": partial(pool, chunk=4),
    "Pool, chunks of 12": partial(pool, chunk=12),
    "pinned Pool, chunks of 4": partial(pool, chunk=4, pinned=True),
    "pinned Pool, chunks of 12": partial(pool, chunk=12, pinned=True),
    "balance.run": partial(balance.run, advance, steps=STEPS, shared=all_positions),
    "balance.run, repeatable": particles.simulate,
}


@contextlib.contextmanager
def competing_load(cpu: int, processes: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(processes):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
            stack.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, {cpu})
        yield


def real(rounds: int, competitors: int) -> None:
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        sys.exit("The real comparison needs two CPUs; `simulated` runs on one.")
    os.sched_setaffinity(0, cpus)
    expected = particles.initial_blocks()
    for _ in range(STEPS):
        everyone = all_positions(expected)
        expected = [advance(block, everyone) for block in expected]

    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    with competing_load(cpus[1], competitors):
        # Interleaved, so that a change in the machine's other load falls on all alike.
        for _ in range(rounds):
            for name, contender in CONTENDERS.items():
                blocks = particles.initial_blocks()
                started = time.perf_counter()
                result = contender(blocks)
                seconds[name].append(time.perf_counter() - started)
                if not np.array_equal(result, expected):
                    sys.exit(f"{name} differs from the serial result")

    print(f"Particle example on CPUs {cpus}, busy loops on CPU {cpus[1]}: {competitors}")
    print(f"{f'median of {rounds}':28}{'seconds':>8}{'range':>14}{'speed-up':>10}")
    even = statistics.median(seconds["even split, pinned"])
    for name, times in seconds.items():
        median, spread = statistics.median(times), f"{min(times):.2f}-{max(times):.2f}"
        print(f"{name:28}{median:8.2f}{spread:>14}{even / median:9.2f}x")
    print("Every result equals the serial one, bit for bit.")


def simulated(seeds: int) -> None:
    started = time.process_time()
    runs = [selfish.compare(seed) for seed in range(seeds)]
    seconds = (time.process_time() - started) / seeds
    untrained = Forecaster(np.ones((PARAMETER_COUNT, 1)))
    for seed, results in enumerate(runs):
        unseen = selfish.draw_days(seed, selfish.EVALUATION_SEEDS)
        results.append(selfish.evaluate("untrained forecast", untrained, unseen))

    print(f"Completion time in quanta: {seeds} trainings, each timed on ten unseen seeds per load")
    print(f"{'':20}" + "".join(f"{name:>11}" for name in [*selfish.LOADS, "mean", "unfinished"]))
    # By training, policy and load; the last column is the mean over the loads.
    costs = np.array([[[*row.cost_by_load.values(), row.cost] for row in run] for run in runs])
    for index, row in enumerate(runs[0]):
        unfinished = sum(run[index].unfinished_jobs for run in runs)
        cells = [*costs[:, index].mean(axis=0), unfinished]
        print(f"{row.policy:20}" + "".join(f"{cell:11.0f}" for cell in cells))
    print("Against the better fixed rule, in the worst training")
    worst = (costs[:, 2:] / costs[:, :2].min(axis=1, keepdims=True)).max(axis=0)
    for row, ratios in zip(runs[0][2:], worst, strict=True):
        print(f"{row.policy:20}" + "".join(f"{ratio - 1:+11.1%}" for ratio in ratios))
    print(f"One comparison takes {seconds:.1f} CPU seconds, training included.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["simulated", "real"], help="default: both")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contender")
    parser.add_argument("--competitors", type=int, default=1, help="busy loops on one CPU")
    parser.add_argument("--seeds", type=int, default=10, help="independent trainings")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.seeds) < 1:
        parser.error("--rounds and --seeds must be at least 1")
    if arguments.part != "real":
        simulated(arguments.seeds)
    if arguments.part != "simulated":
        real(arguments.rounds, arguments.competitors)


if __name__ == "__main__":
    main()
