"""Costs worked out by hand, and recomputed from the timeline by the documented steps."""

import csv
import itertools
import random

import pytest

from dra_daemon.policies.interface import Decision, Policy, Proposal
from dra_sim.rules import Rule
from dra_sim.run import run
from dra_sim.scenario import file_scenario
from support.scenarios import results, write_scenario

POOLS = {
    "web": {"weight": 8, "workload": {"job": "50ms", "threads": 6}},
    "batch": {"workload": {"job": "1s"}},
}
OVERLOADED_WEB = [(0, "web", 3), (0, "batch", 0), (1, "web", 3)]


def scripted(moves=None, seen=None, period_s=0.1):
    """A rule that asks for these counts at these times, and notes what it is shown."""

    class Scripted(Policy):
        def decide(self, now):
            if seen is not None:
                seen.append(now)
            counts = (moves or {}).get(round(now.time_s, 1))
            return Decision(period_s, counts and Proposal(now.cpu.held * 0 + counts))

    return Rule(Scripted)


def scenario(tmp_path, rows=OVERLOADED_WEB, pools=POOLS, **keys):
    return file_scenario(write_scenario(tmp_path, rows, pools, **keys))


def test_a_backlog_that_grows(tmp_path):
    # 0.1 CPU-seconds, or two jobs, are left over each step: 2, 4, … 20 wait.
    result = run(scenario(tmp_path), scripted())
    assert (result.waiting, result.cost) == pytest.approx((11, 88))
    assert result.waiting_by_pool == pytest.approx({"web": 11, "batch": 0})


def test_a_move_applies_from_the_next_step_and_costs_both_pools(tmp_path):
    result = run(scenario(tmp_path), scripted({0.2: [3, 1]}))
    assert result.cost == pytest.approx(8 * (2 + 4 * 9) / 10 + 2 * 0.1)
    assert result.transfers_per_second == pytest.approx(1)
    assert list(result.timeline())[2:] == [(0.2, "web", 3, 0), (0.2, "batch", 1, 0)]


@pytest.mark.parametrize(("move_s", "cost"), [(0.4, 64), (0.5, 80 + 0.2 / 0.5), (1.0, 128)])
def test_only_moves_that_apply_to_a_scored_step_are_charged(tmp_path, move_s, cost):
    warmed = scenario(tmp_path, simulation={"warmup": "500ms"})
    assert run(warmed, scripted({move_s: [3, 1]})).cost == pytest.approx(cost)


def test_a_pool_has_its_own_transfer_cost(tmp_path):
    pools = {"web": {"transfer_cost": {"cpu": 2}}, "batch": {}}
    idle = scenario(tmp_path, [(0, "web", 0), (1, "batch", 0)], pools)
    assert run(idle, scripted({0.2: [3, 1]})).cost == pytest.approx(2.1)


def test_late_moves_and_cold_caches(tmp_path):
    late = scenario(tmp_path, simulation={"move_delay": "100ms", "cold_cache": "50ms"})
    result = run(late, scripted({0.2: [3, 1]}))
    assert result.waiting == pytest.approx((2 + 4 + 6 + 7 * 7) / 10)
    assert list(result.timeline())[2] == (0.3, "web", 3, 0)


def test_with_smt_a_unit_is_a_core(tmp_path):
    host = scenario(tmp_path, cpus=8, simulation={"threads_per_core": 2})
    result = run(host, scripted({0.2: [3, 1]}))
    assert list(result.timeline())[2] == (0.2, "web", 6, 0)
    assert result.cost == pytest.approx(0.2)


def test_a_policy_sees_means_and_only_the_threads_that_wait(tmp_path):
    seen = []
    run(scenario(tmp_path), scripted(seen=seen, period_s=0.3))
    assert [look.cpu.waiting[0] for look in seen] == pytest.approx([2, 4, 4, 4])
    assert seen[1].cpu.busy == pytest.approx([2, 0])


def test_a_pool_that_cannot_use_its_cpus(tmp_path):
    pools = POOLS | {"web": {"workload": {"job": "100ms", "usable_cpus": 1}}}
    assert run(scenario(tmp_path, pools=pools), scripted()).waiting == pytest.approx(11)


def test_weights_follow_the_schedule(tmp_path):
    night = {"schedule": [{"from": "00:01", "to": "06:00", "weight": 5}]}
    pools = {"web": {"workload": {"job": "1s"}, **night}, "batch": {}}
    rows = [(0, "web", 12), (0.1, "web", 2), (120, "batch", 0)]
    result = run(scenario(tmp_path, rows, pools, timezone="UTC"), scripted(period_s=1))
    assert (result.waiting, result.cost) == pytest.approx((1, 3))


def test_pools_start_evenly_split_within_their_limits(tmp_path):
    pools = {"web": {"cpus": {"max": 2}}, "batch": {}, "db": {"cpus": {"min": 7}}}
    result = run(scenario(tmp_path, pools=pools, cpus=15, reserve={"cpus": 1}), scripted())
    assert [cpus for _, _, cpus, _ in result.timeline()] == [2, 5, 7]


def test_references_without_a_partition(tmp_path):
    pools = {
        "web": {"weight": 3, "workload": {"job": "1s"}},
        "batch": {"workload": {"job": "100ms"}},
    }
    both = scenario(tmp_path, [(0, "web", 4), (0, "batch", 4), (0.1, "web", 0)], pools)
    assert run(both, "shared").waiting_by_pool == pytest.approx({"web": 0.1, "batch": 3})
    assert run(both, "bound").waiting_by_pool == pytest.approx({"web": 0.4, "batch": 0})


def test_shared_hands_on_what_a_pool_leaves(tmp_path):
    pools = {"a": {"weight": 6}, "b": {"weight": 2}, "c": {}}
    rows = [(0, "a", 1), (0, "b", 5), (0, "c", 5), (0.1, "a", 0)]
    waiting = run(scenario(tmp_path, rows, pools), "shared").waiting_by_pool
    assert waiting == pytest.approx({"a": 0, "b": 3, "c": 4})


RANDOM_POOLS = {"a": (8, 0.05), "b": (2, 0.2), "c": (1, 1.0)}
END_S, WARMUP_S = 40, 10


@pytest.fixture
def random_trace(tmp_path):
    rng = random.Random(4)
    rows = [
        (step / 10, pool, round(rng.expovariate(0.4), 2))
        for pool in RANDOM_POOLS
        for step in sorted(rng.sample(range(10 * END_S), 40))
    ]
    rows += [(-1, "a", 0), (END_S - 1, "a", 0)]
    rows = [(round(time + 1, 1), pool, cpu) for time, pool, cpu in rows if time <= END_S - 1]
    pools = {
        pool: {"weight": weight, "workload": {"job": f"{job_s}s", "threads": 12}}
        for pool, (weight, job_s) in RANDOM_POOLS.items()
    }
    return rows, write_scenario(tmp_path, rows, pools, 10, {"warmup": f"{WARMUP_S}s"})


def recomputed(rows, timeline):
    total = 0.0
    for pool, (weight, job_s) in RANDOM_POOLS.items():
        demand = {round(10 * time): cpu for time, name, cpu in rows if name == pool}
        grants = {round(10 * time): cpus for time, name, cpus in timeline if name == pool}
        backlog, cpu, held = 0.0, 0.0, grants[0]
        for step in range(10 * END_S):
            moved = abs(grants.get(step, held) - held)
            cpu, held = demand.get(step, cpu), grants.get(step, held)
            backlog += cpu * 0.1
            backlog -= min(backlog, held * 0.1)
            if step >= 10 * WARMUP_S:
                total += weight * backlog / job_s * 0.1 + 0.1 * moved
    return total / (END_S - WARMUP_S)


@pytest.mark.parametrize("policy", ["dra", "static", "reactive", "layered", "mitosis", "curve"])
def test_the_timeline_gives_the_same_cost(random_trace, tmp_path, policy):
    rows, path = random_trace
    [result] = results(path, "--policy", policy, "--timeline", tmp_path / "timeline.csv")
    header, *lines = csv.reader((tmp_path / "timeline.csv").read_text().splitlines())
    assert header == ["time", "pool", "cpus", "memory"]
    timeline = [(float(time), pool, int(cpus)) for time, pool, cpus, _ in lines]
    assert (len(timeline) == 3) == (policy == "static")
    assert result["cost"] == pytest.approx(recomputed(rows, timeline))


def test_static_is_the_best_of_all_fixed_splits(random_trace):
    rows, path = random_trace
    splits = [split for split in itertools.product(range(1, 9), repeat=3) if sum(split) == 10]
    costs = [recomputed(rows, [*zip([0] * 3, "abc", split, strict=True)]) for split in splits]
    assert run(file_scenario(path), "static").cost == pytest.approx(min(costs))


def test_nothing_beats_the_bound(random_trace):
    bound, *others = results(
        random_trace[1], *(f"--policy={p}" for p in ("bound", "shared", "dra"))
    )
    assert 0 < bound["cost"] < min(other["cost"] for other in others)
