"""Shortened copies of the paper's scenarios, through the real loop."""

import json

import numpy as np
import pytest
import yaml

from dra_daemon.policies.dra import dra
from dra_daemon.policies.frl import Frl
from dra_daemon.policies.interface import Setup
from dra_sim.extensions import bundled_files
from dra_sim.rules import Rule
from dra_sim.run import prepare, run
from dra_sim.scenario import file_scenario
from support.scenarios import results, simulate, write_scenario


@pytest.fixture
def shortened(tmp_path):
    def write(name="paper", seconds=1500, warmup=700, edit=lambda text: text):
        policy = yaml.safe_load(edit(bundled_files()[name].read_text()))
        policy["simulation"] |= {"duration": f"{seconds}s", "warmup": f"{warmup}s"}
        policy["frl"] |= {"min_round": f"{warmup}s", "max_round": f"{warmup}s"}
        path = tmp_path / f"{name}.yaml"
        path.write_text(yaml.safe_dump(policy))
        return path

    return write


def test_the_four_policies_rank_as_in_the_paper_and_move_less_when_it_costs(shortened):
    free = {row["policy"]: row for row in results(shortened())}
    assert sorted(free, key=lambda name: -free[name]["cost"]) == [
        "static",
        "reactive",
        "frl",
        "dra",
    ]
    for row in results(shortened("paper-costly"), "--policy", "frl", "--policy", "dra"):
        moves = row["transfers_per_second"]
        assert 0 < moves < 0.7 * free[row["policy"]]["transfers_per_second"]
        assert row["cost"] == pytest.approx(5 * row["waiting"] / 3 + 0.62 * moves, rel=1e-3)


def test_static_keeps_the_papers_split(shortened):
    timeline = run(file_scenario(shortened(seconds=50, warmup=10)), "static").timeline()
    assert [(cpus, size >> 30) for _, _, cpus, size in timeline] == [(7, 7), (6, 8), (6, 7)]


@pytest.mark.parametrize("policy", ["reactive", "frl", "dra"])
def test_moves_land_before_the_next_step_and_take_only_idle_units(shortened, policy):
    looks = []
    run(file_scenario(shortened(seconds=300, warmup=150)), policy, [looks.append])
    for resource, total in (("cpu", 19), ("memory", 22)):
        markets = [getattr(look.seen, resource) for look in looks]
        held, busy = np.array([m.held for m in markets]), np.array([m.busy for m in markets])
        proposals = [getattr(look.decision, resource) for look in looks]
        asked = [p.counts if p else m.held for p, m in zip(proposals, markets, strict=True)]
        assert (held[1:] == asked[:-1]).all()
        assert (held[1:] >= busy[:-1]).all()
        assert (held.sum(axis=1) == total).all()
        assert held.min() >= 4
        assert held.max() <= 10
        assert len(np.unique(held, axis=0)) > 1


def test_downtime_makes_moving_worse(shortened):
    waiting = [
        run(file_scenario(shortened(seconds=400, warmup=10, edit=edit)), "reactive").waiting
        for edit in (str, lambda text: text.replace("downtime: 0s", "downtime: 10s"))
    ]
    assert waiting[1] > 1.5 * waiting[0]


def test_memory_jobs_without_a_block_size_are_refused(shortened):
    outcome = simulate(shortened(edit=lambda text: text.replace("memory_block: 1GiB", "")))
    assert outcome.exit_code == 78
    assert "memory_block" in outcome.output


def test_the_default_policy_learns_that_jobs_are_long_and_its_models_survive(shortened):
    loop, _ = prepare(file_scenario(shortened()), Rule(dra, "own"))
    loop.run()
    models = json.loads(json.dumps(loop.export_models()["dra"]))
    for by_resource in models.values():
        assert by_resource.keys() == {"cpu", "memory"}
        assert all(model["outputs"][-1] < -1 for model in by_resource.values())
    assert all(value.gain <= value.loss for value in loop.explain())
    successor = dra(Setup(tuple(models), 64, 8, slots=True))
    successor.import_models(models)
    assert successor.export_models() == models


def test_frl_takes_over_a_host_that_it_had_only_followed(tmp_path):
    rows = [(t, "web", 1 + 4 * (t // 20 % 2)) for t in range(0, 401, 20)] + [(0, "batch", 1)]
    settings = {"observe": "host", "min_round": "200s", "max_round": "200s"}
    path = write_scenario(tmp_path, sorted(rows), {"web": {}, "batch": {}}, 8, frl=settings)
    result = run(file_scenario(path), Rule(Frl, "own"))
    moves_s = [time_s for time_s, *_ in result.timeline() if time_s]
    assert moves_s
    assert min(moves_s) >= 200
