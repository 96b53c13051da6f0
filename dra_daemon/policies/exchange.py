"""The paper's exchange: units go from the pool that loses least to the one that gains most."""

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.interface import Market, Proposal


def exchange(worth: Floats, market: Market) -> Proposal:
    """Trade while the gain beats the loss and both pools' transfer costs.

    `worth[pool, k]` is the worth of the pool's unit number k + 1; the last column stands for all
    further units. The result is the best allocation when every row falls.
    """
    last = worth.shape[1] - 1
    rows = np.arange(len(worth))
    held, cost = market.held, market.transfer_cost
    gain = worth[rows, np.minimum(held, last)]
    loss = worth[rows, np.minimum(held - 1, last)]
    bids = np.where(held < market.maximum, gain - cost, -np.inf)
    asks = np.where(held > market.minimum, loss + cost, np.inf)
    counts = held
    while True:
        buyer, seller = int(bids.argmax()), int(asks.argmin())
        if buyer == seller and len(worth) > 1:
            # Only a rising row can outbid itself. Take the better of the two next-best pairs.
            next_buyer, next_seller = np.argsort(bids)[-2], np.argsort(asks)[1]
            if bids[next_buyer] - asks[seller] > bids[buyer] - asks[next_seller]:
                buyer = int(next_buyer)
            else:
                seller = int(next_seller)
        if buyer == seller or not bids[buyer] > asks[seller]:
            return Proposal(counts, gain, loss)
        if counts is held:
            counts = held.copy()
        counts[buyer] += 1
        counts[seller] -= 1
        # Each pool trades one way only, so no unit is paid for twice and the loop ends.
        asks[buyer], bids[seller] = np.inf, -np.inf
        bids[buyer] = (
            worth[buyer, min(counts[buyer], last)] - cost[buyer]
            if counts[buyer] < market.maximum[buyer]
            else -np.inf
        )
        asks[seller] = (
            worth[seller, min(counts[seller] - 1, last)] + cost[seller]
            if counts[seller] > market.minimum[seller]
            else np.inf
        )


def exchange_nearby(worth: Floats, market: Market) -> Counts:
    """Each pool's change under `exchange`, from only the units near what it holds.

    The left half of `worth` ends with the last unit held, and the right half starts with the
    next. Rows must fall, so that all bids and asks can be matched at once.
    """
    pools, reach = len(worth), worth.shape[1] // 2
    nth, cost = np.arange(reach), market.transfer_cost[:, None]
    may_buy = nth < (market.maximum - market.held)[:, None]
    may_sell = nth[::-1] < (market.held - market.minimum)[:, None]
    # Negated, so that the best bids sort first, as the best asks do.
    bids = np.where(may_buy, cost - worth[:, reach:], np.inf).ravel()
    asks = np.where(may_sell, cost + worth[:, :reach], np.inf).ravel()
    if bids[bids.argmin()] + asks[asks.argmin()] >= 0.0:
        return np.zeros(pools, np.int64)
    buyers, sellers = bids.argsort(kind="stable"), asks.argsort(kind="stable")
    trades = np.count_nonzero(bids[buyers] + asks[sellers] < 0.0)
    bought = np.bincount(buyers[:trades] // reach, minlength=pools)
    return bought - np.bincount(sellers[:trades] // reach, minlength=pools)
