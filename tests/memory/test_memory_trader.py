"""The default policy's memory, through the real loop on simulated pools."""

import json

import pytest
from msgspec.structs import replace

from dra_daemon.config.values import Bytes, Seconds
from dra_daemon.policies.dra.memory import MemoryTrader
from dra_daemon.policies.interface import Setup
from dra_daemon.units import GIB
from dra_sim.memory.recipe import Tenant, recipe
from dra_sim.rules.table import rules
from dra_sim.run import prepare, result_of


def simulate(tenants, duration_s=300, rule=None, observers=(), **host):
    """On 16 GiB. Only the second half is scored."""
    described = recipe({}, 16)(tenants)
    timing = {"duration": Seconds(duration_s), "warmup": Seconds(duration_s / 2)}
    scenario = replace(described, host=replace(described.host, **timing, **host)).scenario()
    loop, backend = prepare(scenario, rule or rules()["dra"], observers)
    loop.run()
    return loop, result_of("", backend.model, backend.ledger)


def limits_gib(result):
    return [limit / GIB for limit in result.allocations[-1].memory_bytes]


def valuations(loop):
    return [valuation for valuation in loop.explain() if valuation.resource == "memory"]


def test_a_calm_host_gets_one_look_a_second_no_moves_and_all_its_memory_as_headroom():
    _, result = simulate(
        lambda s: {"a": Tenant(9, s.steady(5), 0.8), "b": Tenant(1, s.steady(3), 0.5)}
    )
    assert (result.cost, len(result.allocations)) == (0, 1)
    assert result.looks_per_second == pytest.approx(1, abs=0.01)
    assert sum(limits_gib(result)) == 15.5


def test_a_streamer_wins_nothing_whatever_its_weight():
    loop, result = simulate(
        lambda s: {
            "backup": Tenant(20, s.steady(0.2), stream_mib_per_s=100),
            "db": Tenant(1, s.steady(12), 0.9),
        }
    )
    assert limits_gib(result)[1] >= 12
    assert result.waiting_by_pool["db"] < 0.02
    assert "does not refault" in valuations(loop)[0].note
    assert [valuation.can_use_more for valuation in valuations(loop)] == [False, True]


@pytest.mark.parametrize("shown_stall", [1.0, 0.15])
def test_a_heavier_thrasher_does_not_take_a_useful_cache(shown_stall):
    loop, result = simulate(
        lambda s: {
            "scan": Tenant(3, s.steady(1000), 0.9998, reuse_s=2000),
            "db": Tenant(1, s.steady(12), 0.9),
        },
        shown_stall=shown_stall,
    )
    assert limits_gib(result)[1] > 11.5
    assert result.waiting_by_pool["db"] < 0.15
    assert "hardly less" in valuations(loop)[0].note


def test_cache_that_only_looks_active_goes_to_a_lighter_pool():
    def tenants(s):
        before, after = s.steady(12), s.steady(2)
        return {
            "heavy": Tenant(10, s.switch(40, before, after), 0.9),
            "light": Tenant(1, s.switch(40, after, before), 0.9),
        }

    _, result = simulate(tenants)
    assert limits_gib(result)[1] >= 12
    assert result.waiting < 0.02


@pytest.mark.parametrize("reuse_s", [3, 60])
def test_thirty_empty_pools_leave_a_light_one_all_the_cache_that_it_needs(reuse_s):
    def tenants(s):
        empty = {f"empty{number}": Tenant(1, s.steady(0)) for number in range(30)}
        return {"db": Tenant(1, s.switch(5, s.steady(0), s.steady(1)), 1.0, reuse_s), **empty}

    _, result = simulate(tenants, 4 * reuse_s + 60, memory=Bytes(2 * GIB))
    assert limits_gib(result)[0] > 0.95
    assert min(limits_gib(result)) >= 1 / 16


@pytest.fixture(scope="module")
def model():
    loop, _ = simulate(
        lambda s: {"a": Tenant(1, s.wave(2, 13, 60), 0.7), "b": Tenant(1, s.steady(6), 0.9)}, 120
    )
    assert all(list(v.curve) == sorted(v.curve, reverse=True) for v in valuations(loop))
    return json.loads(json.dumps(loop.export_models()["dra"]["a"]["memory"]))


def test_a_model_carries_over_to_another_host(model):
    trader = MemoryTrader(Setup(("new", "a"), 4, 1000))
    trader.import_model(1, model)
    assert trader.export_model(1) == model != trader.export_model(0)


def test_a_model_of_version_1_keeps_what_it_learned_about_cache():
    learned = {"slopes_per_s": [0.0, 0.02, 0.1, 0.0], "trials": [0.0, 3.0, 9.5, 0.0]}
    growth = {"chances": [[0.1] * 18] * 4, "windows": [40.0, 2.0, 0.0, 0.0]}
    trader = MemoryTrader(Setup(("a",), 4, 64))
    trader.import_model(0, {"version": 1, **learned, **growth})
    assert trader.export_model(0) == {"version": 2, **learned}


@pytest.mark.parametrize("damage", [[1.0], [float("nan")] * 4, [-1.0] * 4, "text"])
def test_a_damaged_model_is_refused(model, damage):
    with pytest.raises(ValueError, match=r"damaged|convert"):
        MemoryTrader(Setup(("a",), 4, 64)).import_model(0, model | {"trials": damage})


@pytest.mark.parametrize("policy", ["dra", "static"])
def test_a_thrasher_is_neither_rescued_nor_reported_as_stalled(policy):
    events = []
    _, result = simulate(
        lambda s: {
            "scan": Tenant(1, s.steady(1000), 0.9998, reuse_s=1000),
            "db": Tenant(5, s.steady(12), 0.9),
        },
        120,
        replace(rules()[policy], kind="own"),
        [lambda look: events.extend(event.name for event in look.events)],
    )
    assert limits_gib(result)[1] > 11.5
    assert "memory_stalled" not in events
