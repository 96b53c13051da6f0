"""Puts a fence's move, or a change of class, into events with the figures that decided it."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from dra_daemon.arrays import Floats
from dra_daemon.control.fences import Stance
from dra_daemon.control.roster import Roster
from dra_daemon.events import Event
from dra_daemon.policies.interface import FenceMarket, FenceProposal
from dra_daemon.units import format_cpu_list

_STARVED = "a pool with work had fallen behind its weight's share of the host"


class FenceChange(Struct, frozen=True):
    market: FenceMarket
    proposal: FenceProposal | None
    before: Mapping[int, Stance]
    after: Mapping[int, Stance]
    weights: Floats
    cpus_per_unit: int


def events(change: FenceChange, roster: Roster, cpus: Sequence[frozenset[int]]) -> Iterator[Event]:
    names, market = roster.names, change.market
    heaviest = max(change.after, key=lambda row: (change.weights[row], market.busy[row]))
    for row, after in change.after.items():
        before, name, dry_run = change.before[row], names[row], bool(roster.rehearsed[row])
        if (before.idle, before.closed) == (after.idle, after.closed):
            continue
        loads = "; ".join(_load(change, pool, names[pool]) for pool in (heaviest, row))
        reason = f"{loads}; {_cause(change, row)}"
        if after.idle != before.idle:
            verbs = ("put", "would put") if after.idle else ("took", "would take")
            where = f"{'into' if after.idle else 'out of'} the idle class"
            yield Event(
                "idle_class",
                f"{verbs[dry_run]} {name} {where}: {reason}",
                {"pool": name, "idle": after.idle, "dry_run": dry_run, "reason": reason},
            )
        if size := (after.closed - before.closed) * change.cpus_per_unit:
            donor, receiver = (row, heaviest) if size > 0 else (heaviest, row)
            verbs = ("closed", "would close") if size > 0 else ("opened", "would open")
            yield Event(
                "move",
                f"{verbs[dry_run]} {name}'s fence by {abs(size)} CPU{'s' * (abs(size) != 1)}, "
                f"to {format_cpu_list(cpus[row])}: {reason}",
                {
                    "resource": "cpu",
                    "fence": True,
                    "from": names[donor],
                    "to": names[receiver],
                    "units": abs(size),
                    "dry_run": dry_run,
                    "reason": reason,
                    "from_cpus": format_cpu_list(cpus[donor]),
                    "to_cpus": format_cpu_list(cpus[receiver]),
                },
            )


def _load(change: FenceChange, row: int, name: str) -> str:
    busy, waiting = (
        values[row] * change.cpus_per_unit for values in (change.market.busy, change.market.waiting)
    )
    return f"{name} (weight {change.weights[row]:g}) uses {busy:.1f} with {waiting:.2f} waiting"


def _cause(change: FenceChange, row: int) -> str:
    market, proposal, before = change.market, change.proposal, change.before[row]
    forced = market.held[row] != market.units - before.closed or market.idle[row] != before.idle
    if forced and any(stance.starved for stance in change.before.values()):
        return _STARVED
    if proposal is None or (forced and proposal.counts[row] == market.held[row]):
        return "limits, pins or a pause require it"
    return proposal.note
