"""Move CPUs between the policy's processor sets, and back. Runs on the write lane."""

from collections import Counter
from collections.abc import Callable, Mapping

from dra_daemon.backends.solaris.commands import Commands
from dra_daemon.backends.solaris.psets import (
    DEFAULT_PSET,
    Pset,
    owners,
    plan_transfers,
    poold_runs,
    read_psets,
    transfer,
)
from dra_daemon.backends.undo import Original, UndoRecord
from dra_daemon.errors import DraError
from dra_daemon.units import format_cpu_list, parse_cpu_list


class CpuWriter:
    def __init__(
        self, commands: Commands, undo: UndoRecord, on_rival: Callable[[str, str], None]
    ) -> None:
        """`on_rival` is told the set that someone else has changed, and how."""
        self._commands, self._undo, self._on_rival = commands, undo, on_rival
        self._writable: set[str] = set()
        self.expected: Mapping[str, frozenset[int]] = {}
        """The CPUs of each writable set as dra last left them."""
        self.unclaimed: frozenset[int] = frozenset()
        """CPUs meant for no pool. They have nowhere to be but the default set."""

    def take_over(self, writable: set[str], psets: Mapping[str, Pset]) -> None:
        if destroyed := self._recorded().keys() - psets.keys():
            self._undo.forget((name, "cpu") for name in destroyed)
        # A set's original CPUs may be anywhere by now, so letting go of one restores all.
        if self._recorded().keys() - writable:
            self.restore()
            psets = read_psets(self._commands)
        self._writable = writable
        self.expected = {
            name: self.expected.get(name, psets[name].cpus) for name in writable - {DEFAULT_PSET}
        }

    def look_for_rivals(self) -> dict[str, Pset]:
        """Returns the live sets. One that someone else has changed stays as they left it."""
        psets = read_psets(self._commands)
        changed = [
            n for n, cpus in self.expected.items() if n not in psets or psets[n].cpus != cpus
        ]
        if changed:
            self.expected = {n: cpus for n, cpus in self.expected.items() if n not in changed}
            self._writable.difference_update(changed)
            self._undo.forget((name, "cpu") for name in changed)
            for name in () if poold_runs(self._commands) else psets.keys() & changed:
                cpus = format_cpu_list(psets[name].cpus)
                self._on_rival(name, f"something else gave {name} CPUs {cpus or 'none'}")
        return psets

    def move(self, wanted: Mapping[str, frozenset[int]]) -> None:
        """Give each set its CPUs. A donor's go straight to their receiver."""
        if poold_runs(self._commands):
            raise DraError("poold is running, and moves these CPUs itself")
        psets = self.look_for_rivals()
        if barred := wanted.keys() - self._writable:
            raise DraError(f"dra may not change {', '.join(sorted(barred))}, or it is gone")
        owner = owners(psets)
        goal = {cpu: DEFAULT_PSET for name in wanted for cpu in psets[name].online}
        goal |= {cpu: name for name, cpus in wanted.items() for cpu in cpus}
        moves = {cpu: name for cpu, name in goal.items() if owner.get(cpu) != name}
        sources = (psets[name] for name in self._writable | {DEFAULT_PSET})
        movable = {cpu for pset in sources for cpu in pset.online - pset.pinned}
        if stuck := moves.keys() - movable:
            raise DraError(
                f"CPU {format_cpu_list(stuck)} is pinned, offline or in a set that is not dra's"
            )
        plan = plan_transfers(psets, moves, self._writable)
        touched = {name for cpu, to in plan for name in (owner[cpu], to)} - {DEFAULT_PSET}
        self._undo.remember(
            Original(name, "cpu", {"cpus": format_cpu_list(psets[name].cpus)}) for name in touched
        )
        self._transfer(plan)
        claimed = frozenset[int]().union(*wanted.values())
        self.unclaimed = self.unclaimed.union(goal) - claimed

    def restore(self) -> None:
        """While poold runs the CPUs are its own, and stay where they are."""
        if self._recorded() and not poold_runs(self._commands):
            psets = self.look_for_rivals()
            originals = {name: cpus for name, cpus in self._recorded().items() if name in psets}
            self._transfer(plan_transfers(psets, _moves_back(psets, originals), originals))
        self._undo.forget((name, "cpu") for name in self._recorded())
        self.unclaimed = frozenset()

    def _recorded(self) -> dict[str, frozenset[int]]:
        return {
            name: parse_cpu_list(original.values["cpus"])
            for (name, resource), original in self._undo.originals.items()
            if resource == "cpu"
        }

    def _transfer(self, plan: list[tuple[int, str]]) -> None:
        # Until the sets are read back, a half-finished plan must not pass for a rival's work.
        names, self.expected = list(self.expected), {}
        try:
            transfer(self._commands, plan)
        finally:
            psets = read_psets(self._commands)
            self.expected = {name: psets[name].cpus for name in names if name in psets}
        owner = owners(psets)
        if astray := [cpu for cpu, name in dict(plan).items() if owner.get(cpu) != name]:
            raise DraError(f"poolcfg reported success, but CPU {format_cpu_list(astray)} stayed")


def _moves_back(
    psets: Mapping[str, Pset], originals: Mapping[str, frozenset[int]]
) -> dict[int, str]:
    """As near the originals as others' sets, pins and today's bounds allow."""
    owner = owners(psets)
    home = {cpu: name for name, cpus in originals.items() for cpu in cpus}
    moves = {
        cpu: home.get(cpu, DEFAULT_PSET)
        for name in (*originals, DEFAULT_PSET)
        for cpu in psets[name].cpus - psets[name].pinned
        if home.get(cpu, DEFAULT_PSET) != name
    }
    # A set that was empty may be so again.
    least = {name: max(pset.min, bool(originals.get(name, True))) for name, pset in psets.items()}
    while True:
        size = Counter((owner | moves).values())
        harmful = (
            cpu
            for cpu, to in moves.items()
            if size[owner[cpu]] < least[owner[cpu]] or size[to] > psets[to].max
        )
        if (cpu := next(harmful, None)) is None:
            return moves
        del moves[cpu]
