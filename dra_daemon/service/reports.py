"""The loop's state as the report that `dra status` and the metrics share."""

from collections.abc import Container, Iterator, Mapping

from dra_daemon.backends.interface import IDLE, Host
from dra_daemon.control.look import Look, PoolStatus, Status
from dra_daemon.control.loop import Loop
from dra_daemon.service.protocol import (
    Core,
    CpuReport,
    MemoryReport,
    PoolReport,
    ServiceReport,
    StatusReport,
    TimedEvent,
)
from dra_daemon.service.published import Published
from dra_daemon.service.tally import Tally
from dra_daemon.units import format_cpu_list

_POOLS_IN_SUMMARY = 8


def status_report(
    loop: Loop,
    tally: Tally,
    published: Published,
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
        tuple(_pool_reports(loop, status, look, tally, published, notes)),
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
    published: Published,
    notes: Mapping[str, str],
) -> Iterator[PoolReport]:
    queues, objectives = published.backlogs(), published.objectives.reports()
    learned: dict[str, float] = {}
    futile: dict[str, list[str]] = {}
    for valuation in loop.explain():
        if not valuation.can_use_more:  # Other notes are for `dra explain`.
            futile.setdefault(valuation.pool, []).append(valuation.note)
        learned[valuation.pool] = min(learned.get(valuation.pool, 1.0), float(valuation.progress))
    busy, waiting, busy_s, waiting_s = (row.tolist() for row in (*tally.means, *tally.totals_s()))
    clear, spare_bytes = _clear_cpus(loop.config.pools, status, look), _spare_bytes(loop, status)
    for row, pool in enumerate(status.pools):
        own_notes = pool.note, notes.get(pool.name), *published.problems(pool.name)
        yield PoolReport(
            pool.name,
            pool.state,
            pool.weight,
            bool(look.sample.measured[row]),
            busy[row],
            waiting[row],
            busy_s[row],
            waiting_s[row],
            _cpu_report(pool, row, look, clear.get(row)),
            _memory_report(pool, row, look, tally, spare_bytes),
            queues.get(pool.name),
            learned.get(pool.name),
            (*filter(None, own_notes), *futile.get(pool.name, ())),
            objectives.get(pool.name),
        )


def _spare_bytes(loop: Loop, status: Status) -> int:
    """What is left beyond all minimums. No pool can gain more, whatever its own maximum."""
    host_bytes = loop.host.memory_bytes
    least_bytes = sum(pool.min_memory_bytes or 0 for pool in status.pools)
    return max(host_bytes - int(loop.config.reserve.memory.of(host_bytes)) - least_bytes, 0)


def _cpu_report(pool: PoolStatus, row: int, look: Look, clear: int | None) -> CpuReport | None:
    if not pool.max_cpus:
        return None
    live = look.sample.holdings.cpus[row]
    meant = look.allocation.cpus[row] or live
    return CpuReport(
        len(meant),
        format_cpu_list(meant),
        format_cpu_list(live),
        pool.min_cpus,
        pool.max_cpus,
        pool.exclusive,
        _is_fenced(row, look),
        clear,
        look.allocation.weight(row),
        look.sample.holdings.weight(row),
    )


def _is_fenced(row: int, look: Look) -> bool:
    market, proposal = look.seen.fences, look.decision.fences
    if market is None:
        return False
    units = proposal.counts[row] if proposal else market.held[row]
    return bool(units < min(market.units, market.usable[row]))


def _clear_cpus(listed: Container[str], status: Status, look: Look) -> dict[int, int]:
    """By row, how many of a pool's CPUs no lighter pool of the policy may run on."""
    by_weight: dict[float, dict[int, frozenset[int]]] = {}
    for row, pool in enumerate(status.pools):
        if not pool.exclusive and pool.name in listed:
            by_weight.setdefault(pool.weight, {})[row] = look.allocation.cpus[row]
    clear: dict[int, int] = {}
    of_lighter: set[int] = set()
    for _, tier in sorted(by_weight.items()):
        if of_lighter:
            clear |= {row: len(cpus - of_lighter) for row, cpus in tier.items()}
        of_lighter.update(*tier.values())
    return clear


def _memory_report(
    pool: PoolStatus, row: int, look: Look, tally: Tally, spare_bytes: int
) -> MemoryReport | None:
    if pool.min_memory_bytes is None or pool.max_memory_bytes is None or not tally.memory:
        return None
    return MemoryReport(
        look.allocation.memory_limit_bytes[row],
        look.sample.holdings.memory_limit_bytes[row],
        pool.min_memory_bytes,
        min(pool.max_memory_bytes, pool.min_memory_bytes + spare_bytes),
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
        f"{pool.name} {len(cpus)}{_manner(pool, row, look)}"
        for row, (pool, cpus) in enumerate(zip(status.pools, look.allocation.cpus, strict=True))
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


def _manner(pool: PoolStatus, row: int, look: Look) -> str:
    if pool.exclusive:
        return ""
    idle = " and idle class" * (look.allocation.weight(row) == IDLE)
    return f" {'fenced' if _is_fenced(row, look) else 'shared'}{idle}"
