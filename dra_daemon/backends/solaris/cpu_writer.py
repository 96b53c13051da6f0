"""Move CPUs between the policy's processor sets, and back. Runs on the write lane."""

from collections import Counter
from collections.abc import Mapping, Sequence

from dra_daemon.backends.ownership import Finding, OnRival, Ownership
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
from dra_daemon.backends.undo import Claim, Key, Original, UndoRecord
from dra_daemon.errors import DraError
from dra_daemon.units import format_cpu_list, parse_cpu_list


class CpuWriter(Ownership):
    def __init__(self, commands: Commands, undo: UndoRecord, on_rival: OnRival) -> None:
        super().__init__(undo, on_rival, ["cpu"])
        self._commands = commands
        self._writable: set[str] = set()
        self.psets: Mapping[str, Pset] = {}
        """As last read."""
        self.unclaimed: frozenset[int] = frozenset()
        """CPUs meant for no pool. They have nowhere to be but the default set."""

    def take_over(self, writable: set[str]) -> None:
        self._audit_all(contested=self._writable)
        # A set's original CPUs may be anywhere by now, so letting go of one restores all.
        if any(name not in writable for name, _ in self.claims):
            self.restore()
        self._writable = writable

    def refresh(self) -> None:
        self.psets = read_psets(self._commands)

    def has_drifted(self, psets: Mapping[str, Pset]) -> bool:
        with self.lock:
            claims = self.claims.items()
            return any(n in psets and _text(psets[n]) != claim.value for (n, _), claim in claims)

    def look_for_rivals(self) -> Mapping[str, Pset]:
        """Returns the live sets. One that someone else has changed stays as they left it."""
        return self._audit_all(contested=self._writable)

    def move(self, wanted: Mapping[str, frozenset[int]]) -> None:
        """Give each set its CPUs. A donor's go straight to their receiver."""
        if poold_runs(self._commands):
            raise DraError("poold is running, and moves these CPUs itself")
        psets = self.look_for_rivals()
        writable = self._writable & psets.keys() - self.rivals.keys()
        if barred := wanted.keys() - writable:
            raise DraError(f"dra may not change {', '.join(sorted(barred))}, or it is gone")
        owner = owners(psets)
        goal = {cpu: DEFAULT_PSET for name in wanted for cpu in psets[name].online}
        goal |= {cpu: name for name, cpus in wanted.items() for cpu in cpus}
        moves = {cpu: name for cpu, name in goal.items() if owner.get(cpu) != name}
        sources = (psets[name] for name in writable | {DEFAULT_PSET})
        movable = {cpu for pset in sources for cpu in pset.online - pset.pinned}
        if stuck := moves.keys() - movable:
            raise DraError(
                f"CPU {format_cpu_list(stuck)} is pinned, offline or in a set that is not dra's"
            )
        plan = plan_transfers(psets, moves, writable)
        touched = {name for cpu, to in plan for name in (owner[cpu], to)} - {DEFAULT_PSET}
        new = (name for name in touched if (name, "cpu") not in self.claims)
        self.claim(Original(name, "cpu", {"value": _text(psets[name])}) for name in new)
        self._transfer(plan)
        claimed = frozenset[int]().union(*wanted.values())
        self.unclaimed = self.unclaimed.union(goal) - claimed

    def restore(self, keep_cpus: bool = False) -> None:
        if self.claims and not keep_cpus:
            self.look_for_rivals()
            self.unclaimed = frozenset()
        super().restore(keep_cpus)

    def _audit_all(self, contested: set[str]) -> Mapping[str, Pset]:
        self.refresh()
        for key in list(self.claims):
            self.audit(key, contest=key[0] in contested)
        return self.psets

    def _read(self, original: Original) -> str | None:
        return _text(pset) if (pset := self.psets.get(original.target)) else None

    def _examine(self, claim: Claim) -> Finding:
        finding = super()._examine(claim)
        return Finding.GONE if finding is Finding.TAKEN and poold_runs(self._commands) else finding

    def _describe_rival(self, original: Original) -> str:
        return f"something else gave {original.target} CPUs {self._read(original) or 'none'}"

    def _put_back(self, originals: Sequence[Original]) -> dict[Key, Exception]:
        """While poold runs the CPUs are its own, and stay where they are."""
        if not poold_runs(self._commands):
            cpus = {original.target: parse_cpu_list(original.value) for original in originals}
            self._transfer(plan_transfers(self.psets, _moves_back(self.psets, cpus), cpus))
        return {}

    def _transfer(self, plan: list[tuple[int, str]]) -> None:
        with self.writing(list(self.claims)):
            transfer(self._commands, plan)
        owner = owners(self.psets)
        if astray := [cpu for cpu, name in dict(plan).items() if owner.get(cpu) != name]:
            raise DraError(f"poolcfg reported success, but CPU {format_cpu_list(astray)} stayed")


def _text(pset: Pset) -> str:
    return format_cpu_list(pset.cpus)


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
