"""What the CPU trader learns and does on the simulator's queues, through the real loop."""

import re

import numpy as np
import pytest

from dra_daemon.config.values import Seconds
from dra_sim.rules.table import rules
from dra_sim.run import prepare, run
from dra_sim.scenario import file_scenario
from dra_sim.suite.recipe import Recipe, Tenant
from support.scenarios import write_scenario


def scenario(cpus, tenants, duration_s=120.0, warmup_s=60.0):
    return Recipe("test", cpus, lambda shapes, _: tenants(shapes), duration_s, warmup_s).scenario()


def trained(load, *observers):
    loop, _ = prepare(load, rules()["dra"], observers)
    loop.run()
    return loop


def bursts(s):
    return {
        "web": Tenant(8, 0.03, 1 + s.on_off(6, 3, 6), clump=2),
        "reports": Tenant(6, 2.0, s.wander(3, 0.3, 10)),
        "batch": Tenant(1, 0.5, s.steady(4)),
    }


def test_learning_beats_the_prior_and_the_peers():
    load = scenario(15, bursts, duration_s=300.0, warmup_s=100.0)
    cost = run(load, "dra").cost
    assert cost < 0.9 * run(load, "dra-unlearned").cost
    assert cost < 0.6 * min(run(load, peer).cost for peer in ("layered", "static"))


def test_the_first_minute_is_no_worse_than_reactive():
    load = scenario(15, bursts, duration_s=60.0, warmup_s=0.0)
    assert run(load, "dra").cost < run(load, "reactive").cost


def test_a_calm_host_gets_one_look_per_interval_and_no_moves():
    def calm(s):
        return {
            "a": Tenant(5, 0.05, s.steady(2.5), clump=None),
            "b": Tenant(1, 1.0, s.steady(9), clump=None),
        }

    result = run(scenario(16, calm), "dra")
    assert (result.cost, result.transfers_per_second) == (0, 0)
    assert result.looks_per_second == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("threads", [4, 12])
def test_a_queue_hidden_by_a_small_thread_pool_is_not_starved(threads):
    def hidden(s):
        return {
            "web": Tenant(10, 0.02, s.steady(3)),
            "batch": Tenant(1, 0.5, s.steady(10), threads=threads),
        }

    assert run(scenario(16, hidden), "dra").waiting_by_pool["batch"] < 10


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


def test_jobs_are_told_from_jobs_twenty_times_as_long():
    def swapping(s):
        first = 1 + s.cron(8, 13, 6)
        return {"a": Tenant(1, 0.02, first), "b": Tenant(1, 0.4, 11.5 - first)}

    models = trained(scenario(14, swapping)).export_models()["dra"]
    jobs_s = [0.1 * np.exp(-models[pool]["cpu"]["outputs"][-1]) for pool in "ab"]
    assert jobs_s[0] < 0.1 < 0.2 < jobs_s[1] < 1


def services(s):
    return {
        "web": Tenant(8, 0.03, 1 + s.on_off(5, 3, 6), clump=2),
        "api": Tenant(3, 0.1, s.wander(3, 0.3, 10)),
    }


def overload(s):
    return {
        "web": Tenant(6, 0.04, s.wander(7, 0.2, 20)),
        "batch": Tenant(1, 0.8, s.steady(8.5)),
    }


@pytest.mark.parametrize("tenants", [services, overload])
def test_noisy_samples_hardly_change_the_cost(tenants):
    load = scenario(14, tenants, duration_s=240.0).with_simulation(move_delay=Seconds(0.1))
    exact, noisy = (run(load.with_simulation(noise=noise), "dra").cost for noise in (0.0, 0.02))
    assert noisy == pytest.approx(exact, rel=0.15)


def test_a_swamped_pool_yields_to_no_lighter_backlog():
    def both(s):
        return {
            "api": Tenant(10, 0.2, s.switch(40, s.steady(1), s.steady(12)), threads=16),
            "ci": Tenant(1, 0.05, s.steady(9), threads=256),
        }

    looks = []
    trained(scenario(10, both, duration_s=70.0), looks.append)
    assert min(len(look.allocation.cpus[0]) for look in looks if look.sample.time_s > 50) >= 8


def test_the_explanation_adds_up():
    loop = trained(scenario(15, bursts, duration_s=60.0, warmup_s=0.0))
    for valuation, weight in zip(loop.explain(), (8, 6, 1), strict=True):
        assert len(valuation.curve) == 15
        assert (np.diff(valuation.curve) <= 1e-9).all()
        assert valuation.loss in valuation.curve
        assert 0 <= valuation.gain <= valuation.loss
        assert sum(rule.strength for rule in valuation.rules) == pytest.approx(1)
        assert 0 < valuation.progress < 1
        assert f"weight {weight} × " in valuation.note


def test_every_move_pays_by_its_own_figures():
    looks = []
    load = scenario(15, bursts, duration_s=40.0, warmup_s=0.0)
    trained(load.with_simulation(move_delay=Seconds(0.1), noise=0.02), looks.append)
    reasons = [e.fields["reason"] for look in looks for e in look.events if e.name == "move"]
    assert len(reasons) > 20
    for reason in reasons:
        gain, loss = map(float, re.findall(r"(?:is worth|less costs) ([\d.]+)", reason))
        assert gain > loss + 0.18
        for used, held in re.findall(r"uses ([\d.]+) of (\d+)", reason):
            assert float(used) <= int(held) + 0.1


def test_an_exclusive_pool_beside_a_fenced_hog_keeps_what_it_uses_and_seldom_trades(tmp_path):
    rows = [(0, "batch", 16), (0, "vm", 1), (0, "web", 5), (20, "vm", 3), (80, "vm", 3)]
    pools = {
        "web": {"weight": 20, "workload": {"job": "2ms"}},
        "vm": {"weight": 5, "exclusive": True},
        "batch": {"workload": {"piles_up": False}},
    }
    looks = []
    trained(file_scenario(write_scenario(tmp_path, rows, pools, 16, exclusive=False)), looks.append)
    late = [len(look.allocation.cpus[1]) for look in looks if look.sample.time_s > 30]
    assert set(late) <= {3, 4}
    assert np.count_nonzero(np.diff(late)) <= 4
