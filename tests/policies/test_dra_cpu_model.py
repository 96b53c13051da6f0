"""Stored CPU models, and measurements that no workload would produce."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from dra_daemon.policies.dra import dra
from dra_daemon.policies.interface import Market, Observation, Setup
from support.kernel_like import KernelLike, Load

RELEASED = Path(__file__).parents[1] / "service/written_by_0.1.0/models.json"


def host(**setup):
    return KernelLike(dra, 8, {"web": Load(5, cpus=3), "batch": Load(cpus=3, job_s=0.3)}, **setup)


@pytest.fixture(scope="module")
def models():
    return json.loads(json.dumps(host().run(30).policy.export_models(), allow_nan=False))


def test_a_model_survives_added_pools_and_another_cpu_count(models):
    loads = {"new": Load(cpus=3), "web": Load(5, cpus=3)}
    larger = KernelLike(dra, 64, loads, learning=False)
    larger.policy.import_models(models)
    larger.run(5)
    assert larger.valuation("web").progress > 0.1
    assert larger.valuation("new").progress == 0
    assert larger.policy.export_models()["web"] == models["web"]


def test_nothing_is_learned_with_learning_off():
    untaught = host(learning=False)
    assert untaught.policy.export_models() == untaught.run(20).policy.export_models()


@pytest.mark.parametrize(
    "damage",
    [
        {"version": 4},
        {"outputs": [1.0]},
        {"outputs": [math.nan] * 7},
        {"job_s": 0, "version": 2},
        {"job_s": "long", "version": 2},
    ],
)
def test_a_damaged_model_is_refused_and_changes_nothing(models, damage):
    policy = host().policy
    before = policy.export_models()
    with pytest.raises(ValueError, match=next(iter(damage))):
        policy.import_models({"web": {"cpu": models["web"]["cpu"] | damage}})
    assert policy.export_models() == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_any_measurements_give_a_valid_answer_and_a_model_that_loads(seed):
    rng = np.random.default_rng(seed)
    setup = Setup(("a", "b", "c", "off"), 12, 0)
    policy, held, time_s = dra(setup), np.array([4, 4, 4, 0]), 0.0
    minimum, maximum = np.array([0, 1, 2, 0]), np.array([12, 5, 12, 0])
    for look in range(400):
        if look % (1 + 8 * seed) == 0:
            waiting = rng.choice([0, 0, 0.01, 3, 60, 1e9], 4)
            use, weights = rng.choice([0, 0.5, 1, 1, 3], 4), rng.choice([0, 0.01, 1, 1e4], 4)
            cost = np.full(4, rng.choice([0, 0.1, 50]))
        time_s += (elapsed_s := rng.choice([0.001, 0.05, 0.1, 0.1, 0.1, 1, 3600]))
        measured = rng.random(4) > 0.05
        busy, waits = (np.where(measured, values, np.nan) for values in (use * held, waiting))
        market = Market(held, minimum, maximum, cost, busy, waits)
        woken = rng.random() < 0.2
        decision = policy.decide(
            Observation(time_s, 0, elapsed_s, woken, measured, weights, market)
        )
        assert 0 < decision.next_look_s <= setup.interval_s
        if decision.cpu:
            held = decision.cpu.counts
            assert held.sum() == 12
            assert ((minimum <= held) & (held <= maximum)).all()
            assert np.isfinite([decision.cpu.gain, decision.cpu.loss]).all()
    assert [valuation.pool for valuation in policy.explain()] == ["a", "b", "c"]
    stored = json.dumps(policy.export_models(), allow_nan=False)
    assert len(stored) < 4 * 8000
    dra(setup).import_models(json.loads(stored))


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_of_the_first_release_gives_its_job_length(version):
    stored = json.loads(RELEASED.read_text())["content"]["dra"]["web"]["cpu"]
    policy = host().policy
    policy.import_models({"web": {"cpu": stored | {"version": version}}})
    *spreads, job = policy.export_models()["web"]["cpu"]["outputs"]
    assert 0.1 * math.exp(-job) == pytest.approx(stored["job_s"])
    assert not any(spreads)
