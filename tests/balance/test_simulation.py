"""The source's model and decision problem, and the comparison built on them."""

import math

import numpy as np
import pytest

from dra_daemon.balance import q_learning
from dra_daemon.balance.mdp import BOLTZMANN, EVEN, NOTHING, REPEAT, Jobs, always
from dra_daemon.balance.model import MEAN_SERVICE_QUANTA, QUANTA_PER_DAY, run_queues
from dra_sim import selfish


def steady(*load):
    return np.tile(np.array(load)[None, :, None], QUANTA_PER_DAY)


def job(*load, steps=1, start=0):
    return Jobs(steady(*load), np.array([0]), np.array([start]), steps)


def act(jobs, *actions):
    return [jobs.advance(np.array([action])).item() for action in actions]


def test_run_queues_agree_with_the_infinite_server_queue():
    queues = run_queues(np.full((100, QUANTA_PER_DAY), 2.0), np.random.default_rng(0))
    later = np.roll(queues, MEAN_SERVICE_QUANTA, axis=1)
    assert queues.mean() == pytest.approx(2, rel=0.05)
    assert queues.var() == pytest.approx(2, rel=0.1)
    assert np.corrcoef(queues.ravel(), later.ravel())[0, 1] == pytest.approx(1 / math.e, abs=0.04)


def test_load_follows_the_time_of_day():
    skewed = selfish.draw_days(0, range(10))[10:20]
    by_hour = skewed.mean(axis=(0, 1)).reshape(24, -1).mean(axis=1)
    assert by_hour[11:14].mean() > 2 * by_hour[[23, 0, 1]].mean()


def test_even_step_lasts_as_long_as_its_slowest_processor():
    jobs = job(0, 2, steps=3)
    jobs.follow(always(EVEN))
    assert jobs.elapsed_quanta == 3 * math.ceil(20 / math.exp(-0.7 * 2))


def test_boltzmann_polls_for_five_quanta_and_repeat_does_not():
    jobs = job(0, 2, steps=2)
    work = 40 / (1 + math.exp(-2))
    jobs.follow(lambda state: always(REPEAT if jobs.steps_done else BOLTZMANN)(state))
    assert jobs.state.allocated.ravel() == pytest.approx([work, 40 - work])
    assert jobs.elapsed_quanta == 5 + 2 * math.ceil(work)


def test_reallocating_loses_progress():
    jobs = job(0, 0)
    act(jobs, EVEN, *[NOTHING] * 9, REPEAT)
    jobs.follow(always(EVEN))
    assert jobs.elapsed_quanta == 10 + 20


def test_nothing_runs_until_the_step_is_allocated():
    jobs = job(0, 0)
    act(jobs, *[NOTHING] * 30)
    assert jobs.state.at_step_start
    assert not jobs.steps_done


def test_costs_and_reward():
    rewards = act(job(0, 0), BOLTZMANN, *[NOTHING] * 25)
    assert rewards == [-10, 0, 0, 0, 0, *[-1] * 19, 1000 - 1, 0]


def test_state_vector():
    jobs = job(0, 1, start=(13 * 60 + 30) * 6)
    act(jobs, EVEN, NOTHING)
    left = [18 / 20, 1 - 2 * math.exp(-0.7) / 20]
    expected = [0, 1, 1, 1, *left, 13 / 24, 30 / 60, 2 / 20, 0, 1]
    assert jobs.state.features().ravel() == pytest.approx(expected)


def test_update_is_bounded_and_centred_on_zero():
    update = q_learning.squashed_update(np.array([[2.0]]), np.array([-1e6, 0, 1, 1e6]))
    logistic = 1 / (1 + math.exp(-1))
    assert update.ravel() / q_learning.LEARNING_RATE == pytest.approx([-2, 0, 4 * logistic - 2, 2])


def test_a_job_that_never_finishes_is_reported():
    result = selfish.evaluate("idle", always(NOTHING), selfish.draw_days(0, range(1)))
    assert (result.cost, result.unfinished_jobs) == (QUANTA_PER_DAY, 3 * selfish.JOBS_PER_DAY)


def test_evaluation_days_are_unseen():
    seen = {day.tobytes() for day in selfish.draw_days(0, selfish.TRAINING_SEEDS)}
    assert seen.isdisjoint(day.tobytes() for day in selfish.draw_days(0, selfish.EVALUATION_SEEDS))


@pytest.fixture(scope="module")
def results():
    return selfish.compare(0)


def test_best_learner_beats_the_fixed_rules(results):
    even, boltzmann, *learners = results
    assert (even.policy, boltzmann.policy) == ("even", "boltzmann")
    best = min(learners, key=lambda result: result.cost)
    assert best.cost <= 0.9 * min(even.cost, boltzmann.cost)
    for load in ("calm", "skewed", "shifting"):
        better_fixed = min(even.cost_by_load[load], boltzmann.cost_by_load[load])
        assert best.cost_by_load[load] <= 1.02 * better_fixed


def test_q_learning_beats_an_even_split(results):
    even, _, faithful, _ = results
    assert faithful.unfinished_jobs == 0
    assert faithful.cost < even.cost


def test_comparison_is_deterministic(results):
    assert selfish.compare(0) == results
