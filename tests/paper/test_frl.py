"""The life cycle of frl, on a host where two pools of eight CPUs take turns to be busy."""

import json

import numpy as np
import pytest

from dra_daemon.config.frl import FrlSettings, Membership
from dra_daemon.config.values import Seconds
from dra_daemon.control.guard import vet
from dra_daemon.policies.frl import Frl
from dra_daemon.policies.interface import Market, Observation, Setup

ROUND = {"min_round": Seconds(200), "max_round": Seconds(200)}
STEEP = (0, 0, 0, 0, 0, 0, 50, 50, 50)
POOLS = "web", "batch", "absent"


def frl(learning=True, pools=POOLS, **settings):
    return Frl(Setup(pools, 8, 0, learning=learning, frl=FrlSettings(**settings)))


def look(policy, held, demand, weights=(1, 1, 1), cost=0.1, measured=True):
    """The third pool takes no part."""
    held, demand = np.array([*held, 0]), np.array([*demand, 0.0])
    busy, bounds = np.minimum(demand, held), (np.array([1, 1, 0]), np.array([7, 7, 0]))
    market = Market(held, *bounds, np.full(3, cost), busy, demand - busy)
    seen = Observation(0, 0, 1.0, False, np.full(3, measured), np.array(weights, float), market)
    decision = policy.decide(seen)
    vet(decision, seen)
    return (decision.cpu.counts if decision.cpu else held)[:2].tolist(), decision.events


def live(policy, seconds, peak=6.0, **options):
    held, events = [4, 4], []
    for second in range(seconds):
        held, raised = look(policy, held, (peak, 1) if second // 20 % 2 else (1, peak), **options)
        events += raised
    return events


def restarted(policy, **options):
    successor = frl(**options)
    successor.import_models(json.loads(json.dumps(policy.export_models())))
    return successor


@pytest.mark.parametrize("solver", ["least-squares", "td"])
def test_it_moves_as_reactive_does_and_then_takes_over(solver):
    policy = frl(solver=solver, **ROUND)
    assert look(policy, (2, 6), (6, 1))[0] == [3, 5]
    assert [event.fields for event in live(policy, 250)] == [{"round": 1, "role": "take-over"}]
    assert look(policy, (3, 5), (6, 1))[0][0] > 3


def test_it_switches_by_itself_once_the_rules_settle():
    (event,) = live(frl(min_round=Seconds(0)), 6000)
    assert "the rules settled" in event.message


def test_it_does_not_take_over_a_host_where_nobody_has_waited():
    policy = frl(**ROUND)
    assert live(policy, 300, peak=3.0) == []
    assert "needs to see more waiting" in policy.explain()[0].note


def test_it_learns_nothing_from_pools_that_were_not_measured():
    policy = frl(**ROUND)
    live(policy, 50, measured=False)
    assert [rule.output for rule in sorted(policy.explain()[0].rules, key=lambda r: r.output)] == (
        pytest.approx([0] * 4 + [10] * 4 + [20])
    )


def test_it_follows_an_outside_manager_until_it_has_learned():
    policy = frl(observe="host", **ROUND)
    assert policy.follows_host
    assert look(policy, (2, 6), (6, 1))[0] == [2, 6]
    live(policy, 250)
    assert not policy.follows_host
    assert not restarted(policy, observe="host", **ROUND).follows_host
    assert restarted(policy, observe="host", then="observe", **ROUND).follows_host


@pytest.mark.parametrize(("then", "kept"), [("observe", True), ("add", True), ("override", False)])
def test_only_override_undoes_a_move_that_the_rules_find_harmful(then, kept):
    policy = frl(then=then, **ROUND)
    live(policy, 250)
    assert (look(policy, (2, 6), (4, 5.5), weights=(1, 30, 1))[0][0] == 3) == kept


@pytest.mark.parametrize(("then", "moves"), [("observe", False), ("add", True), ("override", True)])
def test_it_adds_moves_before_anyone_waits(then, moves):
    policy = frl(then=then, solver="td", alpha=1e-6, **ROUND)
    live(policy, 250)
    assert (look(policy, (4, 4), (4, 1))[0][0] > 4) == moves


def test_a_busy_pool_is_not_starved_by_rules_that_see_no_harm_in_it():
    policy = frl(False, observe="none", rules={"web": (0,) * 9, "batch": (0,) * 3 + (9,) * 6})
    assert look(policy, (4, 4), (6, 1))[0] == [5, 3]


def test_each_round_replaces_the_rules_and_the_last_fixes_them():
    policy, rules = frl(rounds=2, **ROUND), []
    for _ in range(3):
        live(policy, 205)
        rules.append(policy.export_models()["web"]["rules"])
    assert rules[0] != rules[1] == rules[2]


@pytest.mark.parametrize("others_input", [False, True])
def test_always_greedy_acts_at_once_on_rules_that_keep_changing(others_input):
    policy = frl(observe="none", always_greedy=True, others_input=others_input, **ROUND)
    assert look(policy, (4, 4), (4, 1))[0][0] > 4
    outputs = []
    for _ in range(2):
        live(policy, 205)
        outputs.append({rule.condition: rule.output for rule in policy.explain()[0].rules})
    assert len(outputs[0]) == (27 if others_input else 9)
    assert outputs[0] != outputs[1]


def test_rules_from_the_policy_file_decide_and_are_explained():
    policy = frl(False, observe="none", rules={"web": STEEP, "batch": (0,) * 9})
    assert look(policy, (4, 4), (4, 1))[0] == [7, 1]
    assert look(policy, (4, 4), (4, 1), cost=20)[0] == [4, 4]
    web, batch = policy.explain()
    assert (web.rules[0].condition, web.rules[0].output) == (
        "cpu is large and memory is medium",
        50,
    )
    assert web.gain == web.curve[4] > batch.loss == 0


@pytest.mark.parametrize(
    "settings", [{}, {"solver": "td"}, {"membership": Membership(4, tuning_rate=0.1)}]
)
def test_a_restart_in_mid_round_loses_nothing(settings):
    policy = frl(**ROUND, **settings)
    live(policy, 150)
    successor = restarted(policy, **ROUND, **settings)
    assert successor.export_models() == policy.export_models()
    assert len(live(successor, 60)) == 1


@pytest.mark.parametrize(
    "change", [{"gamma": 0.5}, {"rules": {"web": STEEP}}, {"pools": ("web", "batch", "new")}]
)
def test_it_observes_again_when_the_models_no_longer_fit(change):
    policy = frl(**ROUND)
    live(policy, 250)
    for options, role in (({}, "frl decides"), (change, "frl observes")):
        successor = restarted(policy, **ROUND, **options)
        look(successor, (4, 4), (4, 1))
        assert successor.explain()[0].note.startswith(role)


@pytest.mark.parametrize("damage", [{"rules": [1]}, {"round_s": None}, {"version": 2}])
def test_a_damaged_model_is_refused(damage):
    with pytest.raises(ValueError, match="model"):
        frl().import_models({"web": frl().export_models()["web"] | damage})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rules": {"web": (1, 2)}}, "9 finite numbers"),
        ({"observe": "host", "then": "add"}, "take-over"),
        ({"min_round": Seconds(10**6)}, "raise max_round"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        FrlSettings(**settings)
