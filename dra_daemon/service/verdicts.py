"""Why units did or did not move, from the values that the policy put on them."""

from collections.abc import Iterator

from msgspec.structs import replace

from dra_daemon.service.protocol import Explanation, MarketReport, TimedEvent, Worth
from dra_daemon.service.text import counted
from dra_daemon.units import format_size

MOST_MOVES = 8
_FROZEN = {
    "paused": "is paused",
    "stood-down": "is left to another writer",
    "observed": "is left to another manager",
}


def amount(market: MarketReport, units: int) -> str:
    size = units * market.unit_size
    return counted(size, "CPU") if market.resource == "cpu" else format_size(size)


def involves(timed: TimedEvent, pool: str | None) -> bool:
    return pool is None or pool in map(timed.event.fields.get, ("from", "to", "pool"))


def focused(explanation: Explanation, pool: str | None) -> Explanation:
    """Only the markets and the latest moves that `pool` takes part in."""
    markets = tuple(
        market
        for market in explanation.markets
        if pool is None or any(worth.pool == pool for worth in market.pools)
    )
    moves = tuple(timed for timed in explanation.moves if involves(timed, pool))
    fences = explanation.fences
    if fences and pool not in (None, *(fence.pool for fence in fences.pools)):
        fences = None
    return replace(explanation, markets=markets, moves=moves[-MOST_MOVES:], fences=fences)


def verdicts(explanation: Explanation, market: MarketReport, pool: str | None) -> Iterator[str]:
    """For the market as a whole, or for one pool as a receiver and as a donor."""
    if explanation.mode in ("paused", "observing"):
        yield f"No move: dra is {explanation.mode}."
        return
    if any(worth.gain is None and not frozen(worth) for worth in market.pools):
        rule = "the reactive rule" if explanation.fallback else f"policy {explanation.policy}"
        yield f"No values to show: {rule} has put none on these units."
        return
    takers = [worth for worth in market.pools if not _cannot_take(market, worth)]
    givers = [worth for worth in market.pools if not _cannot_give(market, worth)]
    own = next((worth for worth in market.pools if worth.pool == pool), None)
    if own is None:
        yield _best_trade(market, takers, givers, "No move")
        for worth in market.pools:
            if worth.waiting >= 0.05 and (obstacle := _cannot_take(market, worth)):
                yield f"{worth.pool} has tasks waiting, but {obstacle}."
    elif why := frozen(own):
        yield f"No move: {own.pool} {why}."
    else:
        more, less = f"{own.pool} gets no more", f"{own.pool} gives none up"
        obstacle = _cannot_take(market, own)
        yield f"{more}: it {obstacle}." if obstacle else _best_trade(market, [own], givers, more)
        obstacle = _cannot_give(market, own)
        yield f"{less}: it {obstacle}." if obstacle else _best_trade(market, takers, [own], less)


def frozen(worth: Worth) -> str | None:
    pinned = worth.state == "pinned" and worth.minimum == worth.maximum
    return "is pinned" if pinned else _FROZEN.get(worth.state)


def _cannot_take(market: MarketReport, worth: Worth) -> str | None:
    full = worth.held >= worth.maximum
    return frozen(worth) or (f"may not go above {amount(market, worth.held)}" if full else None)


def _cannot_give(market: MarketReport, worth: Worth) -> str | None:
    spent = worth.held <= worth.minimum
    return frozen(worth) or (f"may not go below {amount(market, worth.held)}" if spent else None)


def _bid(worth: Worth) -> float:
    return (worth.gain or 0) - worth.transfer_cost


def _price(worth: Worth) -> float:
    return (worth.loss or 0) + worth.transfer_cost


def _best_trade(market: MarketReport, takers: list[Worth], givers: list[Worth], none: str) -> str:
    """Values alone do not settle it: a policy also judges how long they will hold."""
    gaining = [worth for worth in takers if (worth.change or 0) > 0]
    losing = [worth for worth in givers if (worth.change or 0) < 0]
    if moves := bool(gaining and losing):
        takers, givers = gaining, losing
    # One pool may top both lists, so the best pair is among the first two of each.
    pairs = [
        (taker, giver)
        for taker in sorted(takers, key=_bid, reverse=True)[:2]
        for giver in sorted(givers, key=_price)[:2]
        if taker is not giver
    ]
    if not pairs:
        return f"{none}: limits, pins and pauses leave no pool to trade with."
    taker, giver = max(pairs, key=lambda pair: _bid(pair[0]) - _price(pair[1]))
    terms = (
        f"one unit is worth {taker.gain:.2f} to {taker.pool} and {giver.loss:.2f} to "
        f"{giver.pool}, and moving it costs {taker.transfer_cost + giver.transfer_cost:.2f}"
    )
    move, pays = f"A move from {giver.pool} to {taker.pool}", _bid(taker) > _price(giver)
    if pays and (moves or taker.change is None):
        return f"{move} pays: {terms}."
    if moves:
        return f"{move} is chosen, although for now {terms}."
    if pays:
        return f"{none}: the policy holds back, although for now {terms}."
    return f"{none}: at best, {terms}."
