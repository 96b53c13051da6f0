import numpy as np
import pytest

from dra_daemon.policies.interface import MemoryMarket, Observation, Setup
from dra_sim.memory.peers import Senpai
from dra_sim.rules.percentile import Percentile

SETUP = Setup(("a", "b"), 0, 1000)


def look(policy, time_s, held, used, waiting=(0, 0)):
    held, used, zeros = np.array(held), np.array(used, float), np.zeros(2)
    bounds = np.array([1, 1]), np.array([999, 999])
    market = MemoryMarket(held, *bounds, zeros, used, np.array(waiting), held, used, zeros, zeros)
    cpu = MemoryMarket(*[np.array([0, 0])] * 3, *[zeros] * 7)
    seen = Observation(time_s, time_s, 1.0, False, zeros == 0, zeros + 1, cpu, market)
    proposal = policy.decide(seen).memory
    return (proposal.counts if proposal else held).tolist()


@pytest.mark.parametrize(("stall_s", "limit"), [(0.01, 200), (0.1, 250), (0.5, 400)])
def test_senpai_raises_by_the_square_of_the_stall(stall_s, limit):
    held = look(Senpai(SETUP, True), 1, [200, 800], [200, 100], [stall_s, 0])
    assert held == [limit, 1000 - limit]


def test_senpai_lowers_by_a_hundredth_every_six_quiet_steps():
    senpai = Senpai(SETUP, True)
    for second in range(12):
        look(senpai, second, [500, 500], [400, 400])
    # Equal weights would halve the host, but b now claims only 400 × 0.99².
    assert look(senpai, 12, [500, 500], [500, 400], [1.0, 0]) == [607, 393]


def test_percentile_follows_peaks_that_fall_between_its_moves():
    rule = Percentile(SETUP)
    held = [look(rule, s, [500, 500], [600 if s == 30 else 100, 100]) for s in range(61)]
    assert held == [[500, 500]] * 60 + [[690, 310]]
