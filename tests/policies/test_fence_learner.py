"""The fence learner, against hosts that are harsher or kinder than its prior expects."""

import json

import numpy as np
import pytest

from dra_daemon.policies.dra.sharing.outlook import Outlook
from dra_daemon.policies.dra.sharing.prior import Layout
from dra_daemon.policies.dra.sharing.shortage import Shortage
from dra_daemon.policies.dra.sharing.values import State, Values
from dra_daemon.policies.dra.traders import Traders
from dra_daemon.policies.interface import FenceMarket, Observation, Setup

CPUS, THREADS = 12, 16
WEIGHTS = np.array([20.0, 1.0])
LIGHTEST = np.array([False, True])


class Host:
    """A service beside a hog. `harm` scales what the hog's presence costs the service."""

    def __init__(self, harm, learning=True, in_force=True):
        self.policy = Traders(
            Setup(("web", "batch"), CPUS, 0, learning=learning, splits=False, shares=True)
        )
        self.harm, self.in_force, self.rng = harm, in_force, np.random.default_rng(0)
        self.reach, self.idle = CPUS, False

    def run(self, uses):
        """Returns each second's cost and fence."""
        costs, reaches = [], []
        for use in uses:
            spare = CPUS - use
            received = spare * self.reach / CPUS
            crowding = (use + received * (0.4 if self.idle else 0.8)) / CPUS
            waiting = self.harm * use * 2 * crowding**6 * self.rng.lognormal(0, 0.25)
            costs.append(WEIGHTS[0] * waiting + spare - received)
            reaches.append(self.reach)
            self.look(np.array([use, received]), np.array([waiting, THREADS - received]))
        return np.array(costs), np.array(reaches)

    def look(self, busy, waiting):
        everything = np.full(2, CPUS)
        market = FenceMarket(
            np.array([CPUS, self.reach]), np.array([CPUS, 1]), everything, np.full(2, 0.1), busy,
            waiting, CPUS, WEIGHTS, np.arange(2), everything, LIGHTEST & self.idle, LIGHTEST,
            self.in_force,
        )  # fmt: skip
        seen = Observation(0.0, 0.0, 1.0, False, np.ones(2, bool), WEIGHTS, market, None, market)
        if fences := self.policy.decide(seen).fences:
            self.reach, self.idle = int(fences.counts[1]), bool(fences.idle[1])


def test_it_learns_to_leave_the_fence_open_where_the_hog_does_no_harm():
    learner, prior = Host(harm=0.03), Host(harm=0.03, learning=False)
    (costs, reaches), (prior_costs, _) = (host.run([5] * 60) for host in (learner, prior))
    assert reaches[-20:].mean() > CPUS - 0.5
    assert costs[-20:].mean() < 0.3 * prior_costs[-20:].mean()


def test_it_learns_to_close_the_fence_where_the_hog_does_more_harm_than_expected():
    learner, prior = Host(harm=15), Host(harm=15, learning=False)
    (costs, _), (prior_costs, _) = (host.run([1.5] * 60) for host in (learner, prior))
    assert learner.idle
    assert costs[-20:].mean() < 0.7 * prior_costs[-20:].mean()


def test_waiting_on_an_empty_host_does_not_inflate_what_is_expected_of_a_full_one():
    values, layout = Values(2), Layout(CPUS, np.eye(2), np.full(2, float(CPUS)), LIGHTEST)
    quiet, filled = (
        State(np.array([3.0, threads]), np.full(2, float(CPUS)), np.zeros(1)) for threads in (1, 16)
    )
    lessons = [
        (state, values.of(layout, state).waiting * worse)
        for state, worse in ((quiet, 15), (filled, 1))
    ]
    for state, waited in lessons * 100:
        values.learn(layout, state, waited, state.demand, ~LIGHTEST)
    assert values.of(layout, filled).waiting[0] == pytest.approx(lessons[1][1][0], rel=0.3)


def test_the_fence_closes_ahead_of_a_burst_that_has_come_before():
    _, reaches = Host(harm=1).run([2, 2, 2, 2, 2, 7, 7] * 8)
    first_quiet, first_busy = reaches[-7], reaches[-2]
    assert first_busy <= 2 < 8 <= first_quiet


@pytest.mark.parametrize("options", [{"learning": False}, {"in_force": False}])
def test_nothing_is_learned_when_learning_is_off_or_the_fence_is_only_rehearsed(options):
    host = Host(harm=15, **options)
    before = host.policy.export_models()
    host.run([4] * 20)
    assert host.policy.export_models() == before


def test_what_was_learned_survives_a_restart_and_a_spell_as_an_exclusive_pool():
    taught, fresh = Host(harm=0.03), Host(harm=0.03, learning=False)
    taught.run([5] * 60)
    exclusive = Traders(Setup(("web",), CPUS, 0))
    exclusive.import_models(json.loads(json.dumps(taught.policy.export_models())))
    fresh.policy.import_models(exclusive.export_models())
    assert fresh.run([5] * 10)[1].min() >= CPUS - 1


def test_a_damaged_model_is_refused():
    models = Host(harm=1).policy.export_models()
    models["web"]["fences"]["outputs"][0] = float("nan")
    with pytest.raises(ValueError, match="damaged"):
        Host(harm=1).policy.import_models(models)


def test_only_threads_that_always_run_are_cheap_to_hold_back():
    rng, shortage = np.random.default_rng(0), Shortage()
    for _ in range(9):
        hog_gets = rng.uniform(1, 7)
        busy = np.array([hog_gets, rng.normal(2, 0.2), 4])
        waiting = np.array([THREADS - hog_gets + rng.normal(0, 0.3), 0.05, rng.uniform(0, 30)])
        hog, service, backlog = shortage.prices(busy, waiting)
    assert hog < 1.5 < 10 < min(service, backlog)


def test_a_load_without_precedent_is_expected_to_stay():
    outlook = Outlook(1, learning=True)
    for demand in [1.0] * 30 + [6.0, 6.0]:
        outlook.add(np.array([demand]))
    futures, chances = outlook.futures(np.array([1 / CPUS]))
    assert chances @ futures[:, 0] == pytest.approx(6, abs=0.3)
