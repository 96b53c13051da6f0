"""What the CPU trader learns and does on the simulator's queues, through the real loop."""

import numpy as np
import pytest

from dra_sim.rules.table import rules
from dra_sim.run import prepare, run
from dra_sim.suite.recipe import Recipe, Tenant


def scenario(cpus, tenants, duration_s=120.0, warmup_s=60.0):
    return Recipe("test", cpus, lambda shapes, _: tenants(shapes), duration_s, warmup_s).scenario()


def trained(load):
    loop, _ = prepare(load, rules()["dra"])
    loop.run()
    return loop


def bursts(s):
    return {
        "web": Tenant(8, 0.03, 1 + s.on_off(6, 3, 6), clump=2),
        "reports": Tenant(6, 2.0, s.wander(3, 0.3, 10)),
        "batch": Tenant(1, 0.5, s.steady(4)),
    }


def test_learning_beats_the_prior_the_hand_set_curve_and_the_peers():
    load = scenario(15, bursts, duration_s=300.0, warmup_s=100.0)
    cost = run(load, "dra").cost
    assert cost < 0.9 * run(load, "dra-unlearned").cost
    assert cost < 0.9 * run(load, "curve").cost
    assert cost < 0.6 * min(run(load, peer).cost for peer in ("layered", "static"))


def test_the_first_minute_is_no_worse_than_reactive():
    load = scenario(15, bursts, duration_s=60.0, warmup_s=0.0)
    assert run(load, "dra").cost < run(load, "reactive").cost


def test_a_split_that_has_failed_no_pool_is_kept():
    def roomy(s):
        return {
            "a": Tenant(8, 0.05, s.wave(1, 7, 30), clump=None),
            "b": Tenant(1, 1.0, s.steady(0.5), clump=None),
        }

    assert run(scenario(16, roomy, duration_s=60.0, warmup_s=0.0), "dra").cost == 0


def test_a_calm_host_gets_one_look_per_interval_and_no_moves():
    def calm(s):
        return {
            "a": Tenant(5, 0.05, s.steady(2.5), clump=None),
            "b": Tenant(1, 1.0, s.steady(9), clump=None),
        }

    result = run(scenario(16, calm), "dra")
    assert (result.cost, result.transfers_per_second) == (0, 0)
    assert result.looks_per_second == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("job_s", [0.01, 0.2, 3.0])
def test_job_length_is_learned_from_what_a_kernel_shows(job_s):
    def swapping(s):
        first = 1 + s.cron(8, 13, 6)
        return {
            "a": Tenant(2, job_s, first, clump=None, threads=10_000),
            "b": Tenant(1, 0.1, 12 - first, clump=None),
        }

    loop = trained(scenario(14, swapping))
    assert 0.5 < loop.export_models()["dra"]["a"]["cpu"]["job_s"] / job_s < 2


def test_short_jobs_go_before_a_heavier_pools_long_ones_in_overload():
    def overload(s):
        return {
            "heavy": Tenant(3, 1.0, s.steady(7)),
            "quick": Tenant(1, 0.05, s.wander(5, 0.2, 10)),
        }

    load = scenario(10, overload)
    result = run(load, "dra")
    assert result.waiting_by_pool["quick"] < 0.1 * result.waiting_by_pool["heavy"]
    assert result.cost < 1.05 * run(load, "static").cost


@pytest.mark.parametrize("threads", [4, 12])
def test_a_queue_hidden_by_a_small_thread_pool_is_not_starved(threads):
    def hidden(s):
        return {
            "web": Tenant(10, 0.02, s.steady(3)),
            "batch": Tenant(1, 0.5, s.steady(10), threads=threads),
        }

    assert run(scenario(16, hidden), "dra").waiting_by_pool["batch"] < 10


def test_cpus_are_in_place_before_a_burst_on_a_timer():
    def timer(s):
        return {
            "cron": Tenant(8, 0.02, 1 + s.cron(10, 12, 2), clump=None),
            "batch": Tenant(1, 1.0, s.steady(11), clump=None),
        }

    load = scenario(16, timer)
    loop = trained(load)
    assert "bursts every 12 s" in loop.explain()[0].note
    unlearned = run(load, "dra-unlearned").waiting_by_pool["cron"]
    assert run(load, "dra").waiting_by_pool["cron"] < 0.1 * unlearned


def test_the_explanation_adds_up():
    loop = trained(scenario(15, bursts, duration_s=60.0, warmup_s=0.0))
    for valuation in loop.explain():
        curve = np.array(valuation.curve)
        assert len(curve) == 15
        assert (np.diff(curve) <= 1e-9).all()
        assert valuation.loss in valuation.curve
        assert 0 <= valuation.gain <= valuation.loss
        assert sum(rule.strength for rule in valuation.rules) == pytest.approx(1)
        blend = sum(rule.strength * rule.output for rule in valuation.rules)
        assert blend == pytest.approx(valuation.gain)
        assert 0.3 < valuation.progress < 1


@pytest.mark.parametrize("demands", [(4, 4, 2), (3, 6, 2), (1, 1, 9)])
def test_flat_demand_that_just_fits_is_left_alone(demands):
    def flat(s):
        return {
            f"p{row}": Tenant(1, 0.1, s.steady(cpus), clump=None)
            for row, cpus in enumerate(demands)
        }

    result = run(scenario(12, flat), "dra")
    assert result.cost == pytest.approx(0, abs=1e-9)
    assert result.looks_per_second < 1.1


def test_a_step_is_followed_though_the_pool_has_too_few_threads_to_show_a_queue():
    def unseen(s):
        return {
            "few": Tenant(8, 0.05, s.switch(80, s.steady(6), s.steady(20)), clump=None, threads=4),
            "other": Tenant(1, 1.0, s.switch(80, s.steady(24), s.steady(6)), clump=None),
        }

    # Nothing wakes the loop. Two seconds of backlog, drained in two more, would average 19.
    assert run(scenario(32, unseen), "dra").waiting_by_pool["few"] < 19


def test_a_host_that_is_exactly_full_is_not_disturbed_by_trials():
    def full(s):
        return {
            "a": Tenant(8, 0.05, s.steady(4), clump=None),
            "b": Tenant(1, 1.0, s.steady(4), clump=None),
        }

    result = run(scenario(8, full), "dra")
    assert result.cost == pytest.approx(0, abs=1e-9)
    assert result.looks_per_second < 1.1


@pytest.mark.parametrize("cpus", [31, 32, 40])
def test_steps_whose_peaks_all_fit_end_in_a_fixed_split(cpus):
    def steps(s):
        return {
            "a": Tenant(8, 0.05, 3.7 + s.cron(8, 30, 15), clump=None),
            "b": Tenant(2, 0.2, 2.7 + s.cron(6, 22, 10, 3), clump=None),
            "c": Tenant(1, 1.0, 1.7 + s.cron(8, 40, 10, 7), clump=None),
        }

    assert run(scenario(cpus, steps), "dra").cost < 0.05


@pytest.mark.parametrize(
    ("first", "second", "threads"),
    [((1, 0.02, 23.3), (4, 0.05, 20.1), 32), ((1, 0.2, 14.6), (1, 0.1, 29.7), 256)],
)
def test_overload_from_the_first_second_is_ranked_before_the_queues_are_hidden(
    first, second, threads
):
    def overload(s):
        return {
            name: Tenant(weight, job_s, s.steady(cpus), clump=None, threads=threads)
            for name, (weight, job_s, cpus) in {"a": first, "b": second}.items()
        }

    load = scenario(32, overload, duration_s=60.0, warmup_s=30.0)
    assert run(load, "dra").cost < 1.05 * run(load, "static").cost


@pytest.mark.parametrize("demands", [(6, 3, 3), (2, 5, 5)])
def test_a_queue_that_holds_level_at_full_load_is_not_taken_for_a_hidden_one(demands):
    def full(s):
        return {
            f"p{row}": Tenant(1, 0.1, s.steady(cpus), clump=None)
            for row, cpus in enumerate(demands)
        }

    result = run(scenario(12, full, duration_s=40.0, warmup_s=10.0), "dra")
    assert result.transfers_per_second == 0
    # The first step alone, on an even split, leaves two tasks that nothing can drain.
    assert result.cost < 6


@pytest.mark.parametrize("jobs_s", [(2.0, 0.5), (0.5, 2.0)])
def test_equal_weights_in_overload_are_told_apart_by_a_trial_move(jobs_s):
    def overload(s):
        return {
            f"p{row}": Tenant(1, job_s, s.steady(4.7), clump=None)
            for row, job_s in enumerate(jobs_s)
        }

    load = scenario(8, overload, duration_s=60.0, warmup_s=30.0)
    assert run(load, "dra").cost < 1.05 * run(load, "static").cost
