"""The job-level queues and the paper's formulas, against Ciw and exact results."""

import math
from itertools import islice, product, repeat

import ciw
import numpy as np
import pytest

from dra_daemon.config.slots import SlotJobs
from dra_sim.paper.jobs import VARIABILITY, SlotQueue, arrival_times_s, lengths_s
from dra_sim.paper.queueing import Stream, best_counts, mdn_backlog, mmn_waiting_s

CPU_RATES, MEMORY_RATES = (0.22, 0.18, 0.20), (0.19, 0.23, 0.21)


def draws(distribution, rate=0.2):
    return (
        arrival_times_s(rate, np.random.default_rng(1)),
        lengths_s(SlotJobs(distribution=distribution), np.random.default_rng(2)),
    )


def backlogs(queue, slots, times_s):
    queue.resize(slots)
    for time_s in times_s:
        queue.run_until(time_s)
        yield queue.waiting


@pytest.mark.parametrize("distribution", VARIABILITY)
def test_the_queue_is_as_long_as_in_ciw_at_every_second(distribution):
    arrivals_s, job_lengths_s = (list(islice(each, 1000)) for each in draws(distribution))
    outside = ciw.Simulation(
        ciw.create_network(
            arrival_distributions=[
                ciw.dists.Sequential([*np.diff(arrivals_s, prepend=0).tolist(), math.inf])
            ],
            service_distributions=[ciw.dists.Sequential(job_lengths_s)],
            number_of_servers=[6],
        )
    )
    outside.simulate_until_max_customers(len(arrivals_s))
    starts_s = sorted(record.service_start_date for record in outside.get_all_records())
    times_s = np.arange(1.0, arrivals_s[-1])
    expected = np.searchsorted(arrivals_s, times_s) - np.searchsorted(starts_s, times_s)

    queue = SlotQueue(iter(arrivals_s), iter(job_lengths_s))
    assert list(backlogs(queue, 6, times_s)) == expected.tolist()
    assert expected.max() > 5


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [("exponential", 0.2 * mmn_waiting_s(0.2, 24, 7)), ("fixed", mdn_backlog(0.2, 24, 7))],
)
def test_mean_backlog_agrees_with_theory(distribution, expected):
    seen = backlogs(SlotQueue(*draws(distribution)), 7, range(0, 1_500_000, 50))
    assert np.mean(list(seen)) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("distribution", VARIABILITY)
def test_job_lengths_have_their_stated_mean_and_spread(distribution):
    lengths = np.array(list(islice(draws(distribution)[1], 200_000))) / 24
    assert lengths.mean() == pytest.approx(1, rel=0.01)
    assert lengths.var() == pytest.approx(VARIABILITY[distribution], rel=0.1)


def test_a_new_slot_serves_nobody_during_its_downtime():
    queue = SlotQueue(iter([0.1, 0.2]), repeat(24.0), downtime_s=2.5)
    assert list(backlogs(queue, 1, [1])) == [1]
    assert list(backlogs(queue, 2, [2, 3, 4])) == [1, 1, 0]


@pytest.mark.parametrize(("rate", "n"), [(0.02, 1), (0.22, 7), (0.2, 5), (1.0, 30)])
def test_waiting_time_is_equation_8_as_printed(rate, n):
    mu = 1 / 24
    rho = rate / (mu * n)
    terms = [(n * rho) ** k / math.factorial(k) for k in range(n + 1)]
    printed = terms[n] / ((1 - rho) * n * mu) / ((1 - rho) * sum(terms[:n]) + terms[n])
    assert mmn_waiting_s(rate, 24, n) == pytest.approx(printed)


@pytest.mark.parametrize("rho", [0.3, 0.9])
def test_with_one_server_both_approximations_are_pollaczek_khinchine(rho):
    assert mdn_backlog(rho / 24, 24, 1) == pytest.approx(rho**2 / (2 * (1 - rho)))


def test_the_formulas_give_the_papers_split():
    cpus, blocks = (
        best_counts([Stream(rate, 24) for rate in rates], total, [1] * 3, [total] * 3)
        for rates, total in ((CPU_RATES, 19), (MEMORY_RATES, 22))
    )
    assert list(zip(cpus, blocks, strict=True)) == [(7, 7), (6, 8), (6, 7)]
    totals = [
        mdn_backlog(CPU_RATES[p], 24, cpus[p]) + mdn_backlog(MEMORY_RATES[p], 24, blocks[p])
        for p in range(3)
    ]
    assert totals == pytest.approx([0.92, 0.86, 1.55], abs=0.01)


@pytest.mark.parametrize("total", [14, 17, 22, 40])
def test_no_split_beats_the_chosen_one(total):
    streams = [Stream(0.05, 24, weight=30), Stream(0.3, 24), Stream(0.5, 5, weight=3)]

    def cost(counts):
        pairs = zip(streams, counts, strict=True)
        return sum(s.weight * mdn_backlog(s.rate, s.length_s, n) for s, n in pairs)

    splits = [counts for counts in product(range(1, 11), repeat=3) if sum(counts) <= total]
    assert cost(best_counts(streams, total, [1] * 3, [10] * 3)) == min(map(cost, splits))
