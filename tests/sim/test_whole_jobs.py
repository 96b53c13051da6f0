"""Whole jobs, against cases worked out by hand and against queueing theory."""

import numpy as np
import pytest

from dra_daemon.errors import DraError
from dra_sim.jobs import JobQueue
from dra_sim.run import run
from dra_sim.scenario import file_scenario
from support.scenarios import results, simulate, write_scenario

WHOLE = {"whole_jobs": True}


def test_a_job_uses_one_cpu_however_many_are_idle():
    queue = JobQueue(job_steps=2, threads=8)
    busy = [queue.step(arrivals, cpus=4)[1] for arrivals in (1, 0, 0, 0)]
    assert busy == pytest.approx([0.5, 1, 0.5, 0])


@pytest.mark.parametrize(("threads", "shown"), [(8, 3), (2, 1), (1, 0)])
def test_only_jobs_that_have_a_thread_show_as_waiting(threads, shown):
    queue = JobQueue(job_steps=10, threads=threads)
    queue.step(4, cpus=1)
    assert queue.step(0, cpus=1) == pytest.approx((3, 1, shown))


def test_a_cpu_that_is_all_cold_cache_serves_nothing():
    queue = JobQueue(job_steps=1, threads=1)
    busy = [
        queue.step(arrivals, 1, speed)[1] for arrivals, speed in ((1, 0), (0, 0), (0, 1), (0, 1))
    ]
    assert busy == pytest.approx([0.5, 1, 1, 0])


@pytest.mark.parametrize(("threads", "waiting"), [(1, 0.25), (1000, 0.5)])
def test_random_arrivals_wait_as_theory_says(threads, waiting):
    # At load ρ, ρ² ÷ 2(1 - ρ) wait in turn (M/D/1), and twice that if they share the CPU.
    queue = JobQueue(job_steps=5, threads=threads)
    counts = np.random.default_rng(0).poisson(0.1, 150_000).tolist()
    means = np.mean([queue.step(count, cpus=1) for count in counts], axis=0)
    assert means[:2] == pytest.approx([waiting, 0.5], rel=0.06)


def test_the_fixed_split_is_the_best_for_whole_jobs(tmp_path):
    rng = np.random.default_rng(1)
    rows = [(n / 10, "web", rng.poisson(1.2)) for n in range(600)]
    rows += [(n / 10, "batch", 10 * rng.poisson(0.2)) for n in range(600)]

    def cost(web=None):
        pools = {"web": {"weight": 5}, "batch": {"workload": {"job": "1s"}}}
        pools["web"] |= {"cpus": {"min": web, "max": web}} if web else {}
        path = write_scenario(tmp_path, rows, pools, cpus=6, simulation=WHOLE)
        return run(file_scenario(path), "static").cost

    assert cost() == pytest.approx(min(map(cost, range(1, 6))))


def test_dra_follows_whole_jobs_better_than_a_fixed_split(tmp_path):
    rows = [(10 * n, pool, 4.5 * ((n + "ab".index(pool)) % 2)) for n in range(7) for pool in "ab"]
    path = write_scenario(tmp_path, rows, {"a": {}, "b": {}}, cpus=7, simulation=WHOLE)
    dra, static = results(path, "--policy", "dra", "--policy", "static")
    assert dra["cost"] < 0.2 * static["cost"]
    assert simulate(path).exit_code == 0
    with pytest.raises(DraError, match="without whole_jobs"):
        run(file_scenario(path), "shared")


@pytest.mark.parametrize(
    ("end_s", "job", "cause"), [(8 * 86400, "100s", "7 days"), (86400, "1ms", "20,000,000 jobs")]
)
def test_too_large_a_trace_is_refused(tmp_path, end_s, job, cause):
    pools = {"web": {"workload": {"job": job}}}
    path = write_scenario(tmp_path, [(0, "web", 1), (end_s, "web", 1)], pools, simulation=WHOLE)
    outcome = simulate(path)
    assert (outcome.exit_code, cause in outcome.stderr) == (78, True)
