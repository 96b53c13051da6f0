"""Each peer's rule, on numbers that can be checked by hand."""

import numpy as np
import pytest

from dra_daemon.policies.interface import Market, Observation, Setup
from dra_sim.rules.table import rules, variants
from dra_sim.rules.targets import water_fill
from dra_sim.run import run
from dra_sim.scenario import file_scenario
from support.scenarios import write_scenario


class Driver:
    def __init__(self, name, held, weights=None):
        self.held, self.time_s, self.period_s = np.array(held), 0.0, 0.1
        self.weights = np.array(weights or [1] * len(held), float)
        self.policy = rules()[name].factory(Setup(tuple("abc"[: len(held)]), sum(held), 0))

    def look(self, busy, waiting=0):
        self.time_s += self.period_s
        ones = np.ones_like(self.held)
        busy, total = np.array(busy, float), self.held.sum()
        market = Market(self.held, ones, ones * total, ones * 0.1, busy, ones * 0.0 + waiting)
        seen = Observation(self.time_s, 0, self.period_s, False, ones > 0, self.weights, market)
        decision = self.policy.decide(seen)
        self.period_s = decision.next_look_s
        self.held = decision.cpu.counts if decision.cpu else self.held
        return self.held.tolist()


@pytest.mark.parametrize(
    ("family", "periods_s"),
    [
        ("poold", [75, 1]),
        ("layered", [0.1, 0.1]),
        ("mitosis", [1]),
        ("buffer", [0.1] * 3),
        ("percentile", [60]),
        ("curve", [0.1]),
    ],
)
def test_periods(family, periods_s):
    drivers = [Driver(name, [2, 2]) for name in variants(family)]
    assert [driver.look([1, 1]) and driver.period_s for driver in drivers] == periods_s


def test_poold_moves_one_cpu_toward_shares_of_use():
    poold = Driver("poold-1s", [4, 4, 4])
    moves = [poold.look([3, 2, 1]) for _ in range(3)]
    assert moves == [[5, 4, 3], [6, 4, 2], [6, 4, 2]]


def test_layered_grows_at_once_and_leaves_unclaimed_cpus():
    assert Driver("layered-0.5", [6, 14]).look([6, 1]) == [10, 10]
    assert Driver("layered-0.8", [6, 14]).look([6, 1]) == [7, 13]
    assert Driver("layered-0.5", [6, 14]).look([3.3, 1]) == [6, 14]


def test_layered_sheds_half_its_excess_a_step():
    layered = Driver("layered-0.5", [2, 18], weights=[1, 100])
    assert [layered.look([12, 1])[1] for _ in range(4)] == [10, 6, 4, 3]


def test_layered_smooths_with_a_half_life_of_one_step():
    layered = Driver("layered-0.5", [6, 30])
    layered.look([0, 0])
    assert [layered.look([6, 0])[0] for _ in range(3)] == [6, 8, 9]


def test_mitosis_divides_by_utilisation_then_rests():
    mitosis = Driver("mitosis", [6, 6])
    assert mitosis.look([4.8, 1.2]) == [9, 3]
    assert [mitosis.look([0, 3]) for _ in range(5)] == [[9, 3]] * 4 + [[2, 10]]


def test_mitosis_ignores_a_small_spread():
    assert Driver("mitosis", [10, 10]).look([3, 1.1]) == [10, 10]


def test_buffer_keeps_idle_cpus_beside_the_busy_ones():
    assert [Driver(name, [4, 12]).look([3.5, 1]) for name in variants("buffer")] == [
        [5, 11],
        [6, 10],
        [8, 8],
    ]


def test_shortage_is_shared_by_weight():
    assert Driver("buffer-4", [4, 4], weights=[3, 1]).look([4, 4]) == [6, 2]
    wanted, weights = np.array([2, 20, 20]), np.array([10.0, 2, 1])
    assert water_fill(wanted, weights, np.array([1, 1, 1]), 14).tolist() == [2, 8, 4]
    assert water_fill(wanted, weights, np.array([1, 1, 7]), 14).tolist() == [2, 5, 7]


def test_percentile_adds_a_margin_to_the_ninetieth():
    percentile = Driver("percentile", [2, 30])
    for _ in range(15):
        percentile.look([4, 1])
    assert percentile.look([10, 1]) == [5, 27]
    assert percentile.look([10, 1]) == [12, 20]


def test_curve_trades_while_the_gain_exceeds_its_threshold():
    # Use is 0.6 and need 2.6 ± 0.65, so CPUs three and four are worth 2.8 and 0.41, five 0.01.
    assert Driver("curve", [2, 10]).look([2, 0], np.array([8, 0])) == [4, 8]
    assert Driver("curve", [2, 10]).look([2, 0]) == [2, 10]


@pytest.mark.parametrize("stuck", [{"cpus": {"max": 2}}, {"workload": {"usable_cpus": 1}}])
def test_reactive_serves_the_next_pool_when_the_neediest_can_take_no_more(tmp_path, stuck):
    rows = [(0, "first", 6), (0, "second", 5), (0, "quiet", 0), (10, "quiet", 0)]
    pools = {"first": {"weight": 9, **stuck}, "second": {}, "quiet": {}}
    result = run(file_scenario(write_scenario(tmp_path, rows, pools, cpus=10)), "reactive")
    assert result.allocations[-1].cpus[1] >= 5
