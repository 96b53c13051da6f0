"""The loop's state as the reports that commands, metrics and history share."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dra_daemon.backends.interface import Host
from dra_daemon.control.look import Look, PoolStatus, Status
from dra_daemon.control.loop import Loop
from dra_daemon.events import Resource
from dra_daemon.policies.interface import Valuation
from dra_daemon.service.backlog import Backlogs
from dra_daemon.service.protocol import (
    Core,
    CpuReport,
    Explanation,
    MarketReport,
    MemoryReport,
    PoolReport,
    Rule,
    ServiceReport,
    StatusReport,
    TimedEvent,
    Worth,
)
from dra_daemon.service.tally import Tally
from dra_daemon.units import format_cpu_list

_DIGITS = 4
_LARGEST = 1e12
_POOLS_IN_SUMMARY = 8


def status_report(
    loop: Loop,
    tally: Tally,
    backlogs: Backlogs,
    notes: Mapping[str, str],
    troubles: tuple[str, ...],
    moves: tuple[TimedEvent, ...],
    service: ServiceReport,
) -> StatusReport:
    look, status, host = loop.last, loop.status(), loop.host
    assert look
    return StatusReport(
        look.sample.wall_time_s,
        status.mode,
        status.policy,
        loop.config.learning,
        status.fallback,
        len(host.cpus),
        host.memory_bytes,
        tuple(_pool_reports(loop, status, look, tally, backlogs, notes)),
        tuple(name for name in loop.config.pools if name not in look.pools),
        moves,
        (*host.lacks, *troubles),
        _cores(host),
        service,
    )


def _pool_reports(
    loop: Loop,
    status: Status,
    look: Look,
    tally: Tally,
    backlogs: Backlogs,
    notes: Mapping[str, str],
) -> Iterator[PoolReport]:
    queues = backlogs()
    learned: dict[str, float] = {}
    futile: dict[str, list[str]] = {}
    for valuation in loop.explain():
        if not valuation.can_use_more:  # Other notes are for `dra explain`.
            futile.setdefault(valuation.pool, []).append(valuation.note)
        learned[valuation.pool] = min(learned.get(valuation.pool, 1.0), float(valuation.progress))
    busy, waiting, busy_s, waiting_s = (row.tolist() for row in (*tally.means, *tally.totals_s()))
    for row, pool in enumerate(status.pools):
        own_notes = pool.note, notes.get(pool.name), backlogs.problems.get(pool.name)
        yield PoolReport(
            pool.name,
            pool.state,
            pool.weight,
            bool(look.sample.measured[row]),
            busy[row],
            waiting[row],
            busy_s[row],
            waiting_s[row],
            _cpu_report(pool, row, look),
            _memory_report(pool, row, look, tally),
            queues.get(pool.name),
            learned.get(pool.name),
            (*filter(None, own_notes), *futile.get(pool.name, ())),
        )


def _cpu_report(pool: PoolStatus, row: int, look: Look) -> CpuReport | None:
    if not pool.max_cpus:
        return None
    live = look.sample.holdings.cpus[row]
    meant = look.allocation.cpus[row] or live
    return CpuReport(
        len(meant), format_cpu_list(meant), format_cpu_list(live), pool.min_cpus, pool.max_cpus
    )


def _memory_report(pool: PoolStatus, row: int, look: Look, tally: Tally) -> MemoryReport | None:
    if pool.min_memory_bytes is None or pool.max_memory_bytes is None or not tally.memory:
        return None
    return MemoryReport(
        look.allocation.memory_limit_bytes[row],
        look.sample.holdings.memory_limit_bytes[row],
        pool.min_memory_bytes,
        pool.max_memory_bytes,
        int(tally.memory.used_bytes[row]),
        int(tally.memory.working_set_bytes[row]),
        float(tally.memory.waiting[row]),
        pool.stalled,
    )


def _cores(host: Host) -> tuple[Core, ...]:
    threads: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(host.cpus, key=lambda cpu: (cpu.node, cpu.id)):
        threads.setdefault((cpu.node, cpu.core), []).append(cpu.id)
    return tuple(Core(node, tuple(ids)) for (node, _), ids in threads.items())


def summary(status: Status, look: Look) -> str:
    """One line for `systemctl status`."""
    shares = [
        f"{name} {len(cpus)}"
        for name, cpus in zip(look.pools, look.allocation.cpus, strict=True)
        if cpus
    ]
    if len(shares) > _POOLS_IN_SUMMARY:
        shares[_POOLS_IN_SUMMARY:] = [f"and {len(shares) - _POOLS_IN_SUMMARY} more pools"]
    parts = [f"{status.mode}, policy {status.policy}{' (failed)' * status.fallback}"]
    if shares:
        parts.append(f"CPUs: {', '.join(shares)}")
    for word, names in (
        ("stalled", [pool.name for pool in status.pools if pool.stalled]),
        ("stood down", [pool.name for pool in status.pools if pool.state == "stood-down"]),
    ):
        if names:
            parts.append(f"{word}: {', '.join(names[:_POOLS_IN_SUMMARY])}")
    return "; ".join(parts)


def explanation(
    loop: Loop, look: Look, moves: tuple[TimedEvent, ...], with_curves: bool
) -> Explanation:
    status = loop.status()
    valuations = {(one.resource, one.pool): one for one in loop.explain()}
    sizes: dict[Resource, int] = {"cpu": status.cpus_per_unit, "memory": status.memory_block_bytes}
    markets = []
    offered, proposed = (look.seen.cpu, look.seen.memory), (look.decision.cpu, look.decision.memory)
    for resource, market, proposal in zip(sizes, offered, proposed, strict=True):
        if market is None:
            continue
        changes = (proposal.counts if proposal else market.held) - market.held
        pools = tuple(
            Worth(
                pool.name,
                pool.state,
                int(market.held[row]),
                int(market.minimum[row]),
                int(market.maximum[row]),
                _short(market.busy[row]),
                _short(market.waiting[row]),
                float(market.transfer_cost[row]),
                change=int(changes[row]),
                **_valued(valuations.get((resource, pool.name)), with_curves),
            )
            for row, pool in enumerate(status.pools)
            if (pool.max_cpus if resource == "cpu" else pool.max_memory_bytes)
        )
        if pools:
            markets.append(MarketReport(resource, sizes[resource], pools))
    return Explanation(
        look.sample.wall_time_s, status.mode, status.policy, status.fallback, tuple(markets), moves
    )


def _valued(valuation: Valuation | None, with_curve: bool) -> dict[str, Any]:
    if valuation is None:
        return {}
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
