"""Puts what the controller did into events: what moved, from, to and why."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from msgspec import Struct

from dra_daemon.arrays import Counts, Floats
from dra_daemon.backends.interface import Failure, Holdings, SetCpus, SetWeight
from dra_daemon.control.roster import Roster
from dra_daemon.events import Event, Resource
from dra_daemon.policies.interface import Market, Proposal
from dra_daemon.units import format_cpu_list, format_size

UNASSIGNED = "(unassigned)"


class Trade(Struct, frozen=True):
    """One resource's way through a look: `before`, forced to `market.held`, then `after`."""

    resource: Resource
    unit_size: int
    """Logical CPUs or bytes."""
    before: Counts
    after: Counts
    market: Market
    proposal: Proposal | None


def moves(
    trade: Trade, roster: Roster, allocation: Holdings, weights: Floats | None
) -> Iterator[Event]:
    for donor, receiver, units in _pairs((trade.after - trade.before).tolist()):
        ends = [pool for pool in (donor, receiver) if pool is not None]
        source, target = (
            UNASSIGNED if end is None else roster.names[end] for end in (donor, receiver)
        )
        dry_run = all(roster.rehearsed[pool] for pool in ends)
        reason = "; ".join(
            _why(trade, pool, _named(roster, pool, weights), pool == receiver)
            for pool in reversed(ends)
        )
        if trade.resource == "memory" and _heap_takes_cache(trade, donor, receiver):
            reason += f"; a heap comes before cache, so give {source} a memory.min to keep its own"
        size = units * trade.unit_size
        fields: dict[str, str | int | float | bool] = {
            "resource": trade.resource,
            "from": source,
            "to": target,
            "units": size if trade.resource == "cpu" else units,
            "dry_run": dry_run,
            "reason": reason,
        }
        if trade.resource == "memory":
            fields["bytes"] = size
        for side, pool in (("from", donor), ("to", receiver)):
            if pool is not None and trade.resource == "cpu":
                fields[f"{side}_cpus"] = format_cpu_list(allocation.cpus[pool])
            elif pool is not None:
                fields[f"{side}_limit_bytes"] = allocation.memory_limit_bytes[pool] or 0
        what = f"{_amount(trade, units)} from {source} to {target}"
        yield Event("move", f"{'would move' if dry_run else 'moved'} {what}: {reason}", fields)


def split(roster: Roster, allocation: Holdings) -> Event:
    def share(row: int) -> Iterator[str]:
        if cpus := allocation.cpus[row]:
            yield f"CPUs {format_cpu_list(cpus)}"
        if (weight := allocation.weight(row)) is not None:
            yield f"kernel weight {weight}" if weight else "the idle class"
        if limit := allocation.memory_limit_bytes[row]:
            yield format_size(limit)

    parts = {name: " and ".join(share(row)) for row, name in enumerate(roster.names)}
    shares = "; ".join(f"{name} has {text}" for name, text in parts.items() if text)
    dry_run = bool(roster.rehearsed.all())
    message = f"{'would start' if dry_run else 'starting'} from this split: {shares}"
    return Event("split", message, {"split": shares, "dry_run": dry_run})


def write_failed(failure: Failure) -> Event:
    write = failure.write
    if isinstance(write, SetCpus):
        resource, what = "cpu", f"CPUs to {format_cpu_list(write.cpus)}"
    elif isinstance(write, SetWeight):
        resource, what = "cpu", f"kernel weight to {write.weight or 'idle'}"
    else:
        resource, what = "memory", f"memory limit to {format_size(write.limit_bytes)}"
    return Event(
        "write_failed",
        f"could not set {write.pool}'s {what}: {failure.cause}; dra will try again",
        {"pool": write.pool, "resource": resource, "cause": failure.cause},
        "warning",
    )


def memory_stalled(pool: str, limit_bytes: int) -> Event:
    return Event(
        "memory_stalled",
        f"{pool} is stalled at its memory limit of {format_size(limit_bytes)}, which dra may not "
        "raise; look for a leak, or check memory.max, the other pools' memory.min, pins and "
        "on_exhaustion",
        {"pool": pool, "limit_bytes": limit_bytes},
        "error",
    )


def memory_recovered(pool: str) -> Event:
    return Event("memory_recovered", f"{pool} no longer stalls on memory", {"pool": pool})


def _pairs(changes: list[int]) -> Iterator[tuple[int | None, int | None, int]]:
    """Donor, receiver and units. None stands for units that no pool had, or has."""
    given = [pool for pool, change in enumerate(changes) for _ in range(-change)]
    taken = [pool for pool, change in enumerate(changes) for _ in range(change)]
    for (donor, receiver), units in Counter(zip_longest(given, taken)).items():
        yield donor, receiver, units


def _heap_takes_cache(trade: Trade, donor: int | None, receiver: int | None) -> bool:
    if donor is None or receiver is None:
        return False
    market = trade.market
    forced = trade.before[receiver] < market.minimum[receiver] and market.busy[receiver] > 0
    return bool(forced and trade.after[donor] < market.busy[donor])


def _named(roster: Roster, pool: int, weights: Floats | None) -> str:
    return roster.names[pool] + ("" if weights is None else f" (weight {weights[pool]:.3g})")


def _why(trade: Trade, pool: int, name: str, receiving: bool) -> str:
    market, proposal = trade.market, trade.proposal
    before = trade.before[pool]
    scale = trade.unit_size if trade.resource == "cpu" else 1
    used = f"{market.busy[pool] * scale:.1f}"
    if trade.resource == "memory":
        used = format_size(market.busy[pool] * trade.unit_size)
    text = f"{name} uses {used} of {_amount(trade, before)}"
    if trade.resource == "cpu" and market.busy[pool] > before + 0.05:
        # Use is a mean since the last look, and a move takes a moment to land.
        text = f"{name} has {_amount(trade, before)} and lately used {used}"
    if market.waiting[pool] * scale >= 0.05:
        text += f" with {market.waiting[pool] * scale:.1f} waiting"
    if before < market.held[pool] <= market.minimum[pool]:
        return f"{text}, and must have at least {_amount(trade, market.minimum[pool])}"
    if before > market.maximum[pool]:
        return f"{text}, and may have at most {_amount(trade, market.maximum[pool])}"
    worth = (proposal.gain if receiving else proposal.loss) if proposal else None
    if worth is None or market.held[pool] != before:
        return text
    verb = "more is worth" if receiving else "less costs"
    return f"{text}, and one unit {verb} {worth[pool]:.2f}"


def _amount(trade: Trade, units: int) -> str:
    size = units * trade.unit_size
    return format_size(size) if trade.resource == "memory" else f"{size} CPU{'s' * int(size != 1)}"
