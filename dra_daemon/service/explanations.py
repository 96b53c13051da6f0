"""What the policy saw and answered at its last look, for `dra explain` and the history."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from dra_daemon.control.look import Look, PoolStatus, Status
from dra_daemon.control.loop import Loop
from dra_daemon.events import Resource
from dra_daemon.policies.interface import Market, Proposal, Valuation
from dra_daemon.service.protocol import (
    Explanation,
    Fence,
    FenceReport,
    MarketReport,
    Rule,
    TimedEvent,
    Worth,
)

_DIGITS = 4
_LARGEST = 1e12
SHARED_ROW = "(shared)"
"""Where exclusive pools trade CPUs, all pools that share are one party."""

_Values = dict[tuple[Resource, str], dict[str, Any]]


def explanation(
    loop: Loop, look: Look, moves: tuple[TimedEvent, ...], with_curves: bool
) -> Explanation:
    status = loop.status()
    values = {(one.resource, one.pool): _valued(one, with_curves) for one in loop.explain()}
    return Explanation(
        look.sample.wall_time_s,
        status.mode,
        status.policy,
        status.fallback,
        tuple(market for market in _markets(status, look, values) if market.pools),
        moves,
        _fences(status, look, values),
    )


def _markets(status: Status, look: Look, values: _Values) -> Iterator[MarketReport]:
    rows = list(enumerate(status.pools))
    if any(pool.exclusive and pool.max_cpus for pool in status.pools):
        cpu, proposal = look.seen.cpu, look.decision.cpu
        pools = [
            Worth(**_place(pool, row, cpu, proposal), **values.get(("cpu", pool.name), {}))
            if pool.exclusive
            else Worth(
                **_place(replace(pool, name=SHARED_ROW), row, cpu, proposal),
                **_figures(proposal, row, "gain", "loss"),
            )
            for row, pool in rows
            if (pool.max_cpus if pool.exclusive else cpu.maximum[row])
        ]
        yield MarketReport("cpu", status.cpus_per_unit, tuple(pools))
    if memory := look.seen.memory:
        proposal = look.decision.memory
        pools = [
            Worth(**_place(pool, row, memory, proposal), **values.get(("memory", pool.name), {}))
            for row, pool in rows
            if pool.max_memory_bytes
        ]
        yield MarketReport("memory", status.memory_block_bytes, tuple(pools))


def _fences(status: Status, look: Look, values: _Values) -> FenceReport | None:
    market, proposal = look.seen.fences, look.decision.fences
    if market is None:
        return None
    pools = []
    for row, pool in enumerate(status.pools):
        if pool.exclusive:
            continue
        figures = values.get(("cpu", pool.name), {}) | _place(pool, row, market, proposal)
        figures |= _figures(proposal, row, "gain", "loss", "harm", "relief")
        figures |= _within(int(market.usable[row]), figures)
        weight, tier = float(look.seen.weights[row]), int(market.tiers[row])
        idle = bool((proposal or market).idle[row])
        pools.append(Fence(**figures, weight=weight, tier=tier, idle=idle))
    note = proposal.note if proposal else ""
    return FenceReport(status.cpus_per_unit, market.units, tuple(pools), note)


def _place(pool: PoolStatus, row: int, market: Market, proposal: Proposal | None) -> dict[str, Any]:
    return {
        "pool": pool.name,
        "state": pool.state,
        "held": int(market.held[row]),
        "minimum": int(market.minimum[row]),
        "maximum": int(market.maximum[row]),
        "busy": _short(market.busy[row]),
        "waiting": _short(market.waiting[row]),
        "transfer_cost": float(market.transfer_cost[row]),
        "change": int(proposal.counts[row] - market.held[row]) if proposal else 0,
    }


def _within(usable: int, figures: dict[str, Any]) -> dict[str, int]:
    """A tier's fence may stand beyond what `cpus.max` or a pin lets one of its pools use."""
    clipped = {key: min(figures[key], usable) for key in ("held", "minimum", "maximum")}
    return clipped | {"change": min(figures["held"] + figures["change"], usable) - clipped["held"]}


def _figures(proposal: Proposal | None, row: int, *names: str) -> dict[str, Any]:
    columns = {name: getattr(proposal, name, None) for name in names}
    return {name: _short(column[row]) for name, column in columns.items() if column is not None}


def _valued(valuation: Valuation, with_curve: bool) -> dict[str, Any]:
    rules = sorted(valuation.rules, key=lambda rule: -rule.strength)
    return {
        "gain": _short(valuation.gain),
        "loss": _short(valuation.loss),
        "curve": tuple(
            np.nan_to_num(valuation.curve).clip(-_LARGEST, _LARGEST).round(_DIGITS).tolist()
        )
        if with_curve
        else (),
        "rules": tuple(
            Rule(rule.condition, _short(rule.strength), _short(rule.output)) for rule in rules
        ),
        "learned": _short(valuation.progress),
        "note": valuation.note,
    }


def _short(value: float) -> float:
    """JSON has no infinity and no NaN."""
    return round(min(max(-_LARGEST, float(value)), _LARGEST), _DIGITS)
