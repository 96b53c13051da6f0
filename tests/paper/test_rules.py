"""The rulebase against the paper's formulas, and both solvers against a chain with known values."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from dra_daemon.config.frl import FrlSettings, Membership
from dra_daemon.policies.frl.iteration import PolicyIteration
from dra_daemon.policies.frl.rulebase import Categories, Rulebase
from dra_daemon.policies.frl.solvers import LeastSquares, Step, TemporalDifference

SIGMOIDS = np.array([[39.0, 8.14]])
ONE = np.ones(1)


def rulebase(categories=3, inputs=("cpu", "memory")):
    outputs = np.random.default_rng(0).normal(size=(1, categories ** len(inputs)))
    return Rulebase(Categories(Membership(categories)), inputs, SIGMOIDS, outputs)


def printed_degrees(x):
    def large(x):
        return max(1 / (1 + 39 * math.exp(-8.14 * (x - 0.5))) - 1 / 40, 0)

    return [large(1 - x), 1 - large(1 - x) - large(x), large(x)]


@pytest.mark.parametrize("state", [(0, 1), (0.5, 0.5), (0.3, 0.86), (1.4, 0.7), (3, 0.1)])
def test_the_value_is_equation_1_over_the_nine_rules(state):
    rules = rulebase()
    weights = np.outer(*map(printed_degrees, state)).ravel()
    expected = weights @ rules.outputs[0] / weights.sum()
    assert rules.values(np.array([[state]], float))[0, 0] == pytest.approx(expected)
    assert rules.conditions()[5] == "cpu is medium and memory is large"


@pytest.mark.parametrize("count", range(2, 8))
def test_any_number_of_categories_covers_every_utilisation_in_order(count):
    states = np.linspace(-1, 3, 401)[None, :, None]
    degrees = Categories(Membership(count)).degrees(states, SIGMOIDS)[0, :, 0]
    assert degrees.min() >= 0
    assert degrees.sum(axis=1) == pytest.approx(1)
    assert list(dict.fromkeys(degrees.argmax(axis=1))) == list(range(count))


@pytest.mark.parametrize("count", [2, 3, 4])
def test_monotone_rules_never_promise_less_waiting_from_more_use(count):
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1.5, 16)] * 2), axis=-1).reshape(1, -1, 2)
    raw = rulebase(count)
    raw_falls, falls = (
        min(np.diff(rules.values(grid).reshape(16, 16), axis=axis).min() for axis in (0, 1))
        for rules in (raw, raw.monotone())
    )
    assert raw_falls < -1e-3
    assert falls > -1e-12


def test_the_gradient_for_a_and_b_matches_finite_differences():
    rules = rulebase(inputs=("cpu", "memory", "others"))
    states = np.random.default_rng(1).uniform(0, 1.4, (1, 20, 3))
    for parameter, nudge in enumerate(np.eye(2) * 1e-6):
        nudged = replace(rules, sigmoids=SIGMOIDS * np.exp(nudge))
        slope = (nudged.values(states) - rules.values(states)) / 1e-6
        assert rules.sigmoid_gradient(states)[..., parameter] == pytest.approx(slope, abs=1e-4)


@pytest.mark.parametrize(
    "solver", [TemporalDifference(np.zeros((1, 3)), 0.02), LeastSquares(np.zeros((1, 3)), 0.5)]
)
def test_a_chain_gets_its_known_values(solver):
    moves = np.array([[0.6, 0.4, 0.0], [0.3, 0.3, 0.4], [0.5, 0.0, 0.5]])
    penalties, gamma, phi = np.array([0.0, 1.0, 4.0]), 0.8, np.eye(3)[:, None]
    state, thresholds = 0, moves.cumsum(axis=1)
    for chance in np.random.default_rng(0).random(12_000):
        following = thresholds[state].searchsorted(chance)
        solver.learn(Step(phi[state], gamma * phi[following], penalties[following] * ONE))
        state = following
    exact = np.linalg.solve(np.eye(3) - gamma * moves, moves @ penalties)
    assert solver.outputs()[0] == pytest.approx(exact, rel=0.08)


@pytest.mark.parametrize(("sharing", "expected"), [(0.0, 0.0), (0.5, 3.0)])
def test_a_pool_that_never_waited_learns_the_harm_only_by_sharing(sharing, expected):
    solver = LeastSquares(np.zeros((2, 2)), sharing)
    for _ in range(100):
        solver.learn(Step(np.eye(2), np.zeros((2, 2)), np.array([0.0, 3.0])))
    assert solver.outputs()[0, 1] == pytest.approx(expected, abs=0.01)


def test_tuning_moves_the_sigmoid_toward_where_waiting_starts():
    def error_after_learning(tuning_rate):
        membership = Membership(tuning_rate=tuning_rate)
        settings = FrlSettings(solver="td", gamma=0.0, alpha=0.2, membership=membership)
        iteration = PolicyIteration(settings, ("web",))
        states = np.full((1, 1500, 2), 0.5)
        states[0, :, 0] = np.random.default_rng(0).uniform(0.5, 1.2, 1500)
        waits = 5.0 * (states[0, :, 0] > 0.7)
        for step, wait in enumerate(waits):
            iteration.learn(states[:, [step, step]], wait * ONE, 0 * ONE, 1.0, ONE > 0)
        return np.mean((iteration.learned().values(states)[0] - waits) ** 2)

    assert error_after_learning(0.5) < 0.6 * error_after_learning(0.0)
