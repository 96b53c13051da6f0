"""The clocked guest must time a queue as theory does, or it cannot judge anything."""

import heapq

import pytest
from guests import Run, make
from scenarios import Pool, host, steady
from scores import Record

SECONDS = 10


def first_come_first_served(arrivals_s, job_s, servers):
    """Mean waiting tasks in an ideal M/D/n queue with these very arrivals."""
    free_s, waited_s = [0.0] * servers, 0.0
    for arrival_s in arrivals_s:
        start_s = max(heapq.heappop(free_s), arrival_s)
        heapq.heappush(free_s, start_s + job_s)
        waited_s += start_s - arrival_s
    return waited_s / SECONDS


@pytest.mark.parametrize(("cpus", "job_ms", "load"), [(1, 2, 0.5), (1, 0.5, 0.5), (4, 4, 0.75)])
def test_realtime_jobs_wait_as_in_an_m_d_n_queue(cpus, job_ms, load):
    pool = Pool("queue", 1, job_ms, steady(cpus * load))
    run = Run("theory", host(cpus, pool), "fifo", 0, "6.12", 0, SECONDS)
    make([run])
    measured = Record(run).score(0, SECONDS).cost
    ideal = first_come_first_served(pool.arrivals_s(SECONDS, 0), job_ms / 1000, cpus)
    print(f"M/D/{cpus}, {job_ms} ms jobs: {measured:.3f} waiting, and {ideal:.3f} in theory")
    if cpus == 1:  # Pollaczek and Khinchine's formula checks the arrivals too.
        assert ideal == pytest.approx(load**2 / (2 * (1 - load)), rel=0.15)
    assert measured == pytest.approx(ideal, rel=0.15)
