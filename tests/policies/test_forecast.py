"""What the forecast learns to add to a level that is only a running mean."""

import numpy as np
import pytest

from dra_daemon.policies.dra.cpu_forecast import Forecast


def errors(rates, gain=0.05, settled=True):
    """Mean squared errors of the level and of the forecast, over the second half."""
    arrivals = rates + np.random.default_rng(0).normal(size=len(rates))
    forecast, level, lesson, missed = Forecast(1), rates[:1], [], []
    for rate, arrived in zip(rates, arrivals, strict=True):
        missed.append([level - rate, level + forecast.shift - rate])
        lesson.append((forecast.gaps, arrived - level, np.ones(1), np.full(1, True)))
        level = level + gain * (arrived - level)
        forecast.follow(level, 0.1)
        if len(lesson) == 30:
            forecast.learn(*map(np.array, zip(*lesson, strict=True)))
            lesson = []
    scored = (np.arange(len(rates)) > len(rates) // 2) & settled
    return np.square(missed)[scored].mean(axis=0)[:, 0]


@pytest.mark.parametrize(
    "rates",
    [np.full(6000, 8.0), 20 + 15 * np.sin(np.arange(6000) / 400)],
    ids=["steady", "slow wave"],
)
def test_it_takes_out_jitter_and_lag(rates):
    of_level, of_forecast = errors(rates)
    assert of_forecast < 0.6 * of_level


def test_it_remembers_how_high_a_pools_bursts_go():
    rates = np.where(np.arange(12000) % 170 < 60, 20.0, 2.0)
    of_level, of_forecast = errors(rates, gain=0.9, settled=np.arange(12000) % 170 % 60 > 2)
    assert of_forecast < 0.3 * of_level


def test_it_leaves_a_level_that_is_already_best_alone():
    walk = 50 + np.random.default_rng(1).normal(0, 0.3, 6000).cumsum()
    of_level, of_forecast = errors(walk, gain=0.26)
    assert of_forecast == pytest.approx(of_level, rel=0.05)
