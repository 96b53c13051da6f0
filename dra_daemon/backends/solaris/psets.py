"""Processor sets: read them from pooladm, and move CPUs between them with poolcfg."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import groupby
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.backends.solaris.commands import CommandError, Commands
from dra_daemon.units import format_cpu_list

DEFAULT_PSET = "pset_default"
POOLD_SERVICE = "svc:/system/pools/dynamic:default"


class Pset(Struct, frozen=True):
    id: int
    min: int
    max: int
    """Both bounds count offline CPUs too."""
    online: frozenset[int]
    offline: frozenset[int] = frozenset()
    pinned: frozenset[int] = frozenset()

    @property
    def cpus(self) -> frozenset[int]:
        return self.online | self.offline


def read_psets(commands: Commands) -> dict[str, Pset]:
    """Uses pooladm, because `poolcfg -d -c info` would take the writers' lock."""
    properties: dict[str, dict[str, str]] = {}
    cpus: dict[str, list[dict[str, str]]] = {}
    name = ""
    for line in commands.run("pooladm").splitlines():
        text = line.strip()
        # A pool names its pset after a tab; a pset's own section, after a space.
        if text.startswith("pset "):
            name = text.split()[1]
            properties[name], cpus[name] = {}, []
        elif name and text == "cpu":
            cpus[name].append({})
        elif name:
            key, _, value = text.partition("\t")[2].partition(" ")
            (cpus[name][-1] if key.startswith("cpu.") else properties[name])[key] = value
    try:
        psets = {name: _pset(properties[name], cpus[name]) for name in properties}
        default = psets[DEFAULT_PSET]
    except (KeyError, ValueError) as error:
        raise CommandError(f"pooladm printed a format that dra cannot read: {error}") from error
    # The kernel exempts the default set from its maximum.
    unbounded = sum(len(pset.cpus) for pset in psets.values())
    psets[DEFAULT_PSET] = replace(default, max=unbounded)
    return psets


def _pset(properties: dict[str, str], cpus: list[dict[str, str]]) -> Pset:
    by_id = {int(cpu["cpu.sys_id"]): cpu for cpu in cpus}
    online = frozenset(n for n, cpu in by_id.items() if cpu["cpu.status"] in ("on-line", "no-intr"))
    return Pset(
        id=int(properties["pset.sys_id"]),
        min=int(properties["pset.min"]),
        max=int(properties["pset.max"]),
        online=online,
        offline=frozenset(by_id) - online,
        pinned=frozenset(n for n, cpu in by_id.items() if cpu.get("cpu.pinned") == "true"),
    )


def poold_runs(commands: Commands) -> bool:
    return commands.is_online(POOLD_SERVICE)


def owners(psets: Mapping[str, Pset]) -> dict[int, str]:
    return {cpu: name for name, pset in psets.items() for cpu in pset.cpus}


def plan_transfers(
    psets: Mapping[str, Pset], wanted: Mapping[int, str], lenders: Collection[str]
) -> list[tuple[int, str]]:
    """Order the moves of CPUs to their wanted sets so that each one respects every min and max.

    Sets that must swap CPUs while at their bounds borrow a CPU from one of `lenders`, or park one
    in the default set.
    """
    owner = owners(psets)
    goal = owner | dict(wanted)
    size = Counter(owner.values())
    # An occupied set cannot lose its last CPU.
    least = {name: max(pset.min, name in goal.values()) for name, pset in psets.items()}
    pinned = frozenset[int]().union(*(pset.pinned for pset in psets.values()))
    plan: list[tuple[int, str]] = []

    def allowed(cpu: int, to: str) -> bool:
        source = owner[cpu]
        return source != to and size[source] > least[source] and size[to] < psets[to].max

    def move(cpu: int, to: str) -> None:
        size[owner[cpu]] -= 1
        size[to] += 1
        owner[cpu] = to
        plan.append((cpu, to))

    def detours(misplaced: list[int]) -> Iterator[tuple[int, str]]:
        for stuck in misplaced:
            yield stuck, DEFAULT_PSET
            for name in sorted({DEFAULT_PSET, *lenders} - {owner[stuck]}):
                yield from ((cpu, owner[stuck]) for cpu in sorted(psets[name].online - pinned))

    tried: set[tuple[int, str]] = set()
    while misplaced := [cpu for cpu in sorted(goal) if owner[cpu] != goal[cpu]]:
        # A CPU on a detour goes home only when nothing else can move.
        detoured = [cpu for cpu, _ in tried]
        ready = [cpu for cpu in misplaced if allowed(cpu, goal[cpu])]
        if ready:
            cpu = min(ready, key=lambda cpu: (cpu in detoured, goal[cpu]))
            move(cpu, goal[cpu])
        elif detour := next((d for d in detours(misplaced) if d not in tried and allowed(*d)), ()):
            tried.add(detour)
            move(*detour)
        else:
            raise CommandError(
                f"pset.min and pset.max do not let CPU {format_cpu_list(wanted)} move"
            )
    return plan


def transfer(commands: Commands, plan: list[tuple[int, str]]) -> None:
    for pset, moves in groupby(plan, key=itemgetter(1)):
        cpus = " ; ".join(f"cpu {cpu}" for cpu, _ in moves)
        commands.run("poolcfg", "-d", "-c", f"transfer to pset {pset} ( {cpus} )")
