import itertools

import numpy as np
import pytest

from dra_daemon.policies.exchange import exchange, exchange_nearby
from dra_daemon.policies.interface import Market

UNITS = 9


def market(held, minimum=None, maximum=None, cost=0.1):
    pools = len(held)
    return Market(
        np.array(held),
        np.array([1] * pools if minimum is None else minimum),
        np.array([UNITS] * pools if maximum is None else maximum),
        np.broadcast_to(cost, pools),
        np.zeros(pools),
        np.zeros(pools),
    )


def random_case(seed):
    rng = np.random.default_rng(seed)
    held = rng.multinomial(UNITS, [1 / 3] * 3)
    bounds = rng.integers(0, held + 1), rng.integers(held, UNITS + 1)
    falling = -np.sort(-rng.exponential(rng.uniform(0.1, 3, (3, 1)), (3, UNITS + 1)))
    return falling, market(held, *bounds, cost=rng.uniform(0, 0.4, 3))


def profit(worth, terms, counts):
    owned = sum(row[:count].sum() for row, count in zip(worth, counts, strict=True))
    return owned - np.abs(counts - terms.held) @ terms.transfer_cost


def test_no_allocation_beats_the_exchange_when_rows_fall():
    for seed in range(100):
        worth, terms = random_case(seed)
        choices = itertools.product(*map(range, terms.minimum, terms.maximum + 1))
        allowed = [counts for counts in choices if sum(counts) == UNITS]
        counts = exchange(worth, terms).counts
        assert tuple(counts) in allowed
        best = max(profit(worth, terms, np.array(other)) for other in allowed)
        assert profit(worth, terms, counts) == pytest.approx(best)


def test_the_nearby_units_give_the_same_trades():
    moves = 0
    for seed in range(100):
        worth, terms = random_case(seed)
        columns = np.clip(terms.held[:, None] + np.arange(-UNITS, UNITS), 0, UNITS)
        change = exchange_nearby(np.take_along_axis(worth, columns, axis=1), terms)
        assert (terms.held + change).tolist() == exchange(worth, terms).counts.tolist()
        moves += change.any()
    assert 20 < moves < 90


def test_no_pool_trades_beyond_the_units_given():
    change = exchange_nearby(np.array([[5.0] * 4, [0.0] * 4]), market([1, 8]))
    assert change.tolist() == [2, -2]


@pytest.mark.parametrize(("gain", "counts"), [(1.19, [4, 5]), (1.21, [8, 1])])
def test_a_trade_must_pay_both_transfer_costs(gain, counts):
    proposal = exchange(np.array([[gain], [1.0]]), market([4, 5]))
    assert proposal.counts.tolist() == counts
    assert proposal.gain.tolist() == proposal.loss.tolist() == [gain, 1.0]


def test_a_rising_row_does_not_trade_with_itself():
    worth = np.array([[0.0, 0.0, 9.0, 0.0], [1.0, 1.0, 1.0, 1.0]])
    assert exchange(worth, market([2, 2])).counts.tolist() == [3, 1]
