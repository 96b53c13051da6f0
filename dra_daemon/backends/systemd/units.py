"""Find the unit behind each pool, and say what is wrong with the ones that cannot be pools."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from dra_daemon.backends.systemd.bus import (
    Bus,
    BusError,
    manager_call,
    owner_call,
    property_call,
    unit_path,
    version_call,
)
from dra_daemon.backends.systemd.tree import is_populated, running_units, slices_around, unit_of
from dra_daemon.backends.worker import in_background
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.config.wording import closest, quoted
from dra_daemon.errors import PolicyKeyError

_TIMEOUT_S = 4.0
_URGENT_TIMEOUT_S = 1.0
_QUESTIONS = ("Id", "LoadState", "FragmentPath", "DropInPaths", "RequiredBy")

_Answer = TypeVar("_Answer")


class Place(NamedTuple):
    unit: str
    """Its real name, where the policy gives an alias."""
    slices: tuple[str, ...] = ()
    """Those around it, as far as is known."""
    folder: Path | None = None
    """None while it is not running."""
    fault: str | None = None
    """Why it cannot be started."""


class Enquirer(NamedTuple):
    """Asks systemd from the loop's thread."""

    connect: Callable[[float], Bus]
    is_urgent: Callable[[], bool]
    """Whether the caller has a pool to rescue, and so cannot wait long for the bus."""

    def ask(self, questions: Callable[[Bus], _Answer]) -> _Answer:
        def converse() -> _Answer:
            with closing(self.connect(_TIMEOUT_S)) as bus:
                return questions(bus)

        answer, started_s = in_background("enquire", converse), time.monotonic()
        while wait([answer], 0.1).not_done:
            if time.monotonic() - started_s > _URGENT_TIMEOUT_S and self.is_urgent():
                raise BusError("timed out")
        return answer.result()


def locate(
    config: Config, mount: Path, known: Mapping[str, Place], must_know: bool, enquirer: Enquirer
) -> dict[str, Place]:
    """By pool. D-Bus is asked only about units that neither run nor are `known` from before."""
    running = running_units(mount)
    units = {}
    for name, pool in config.pools.items():
        if pool.unit:
            units[name] = pool.unit
        elif name != OTHER:
            raise PolicyKeyError(("pools", name), "with systemd a pool needs a `unit`.")
    if unclear := [
        unit
        for unit in units.values()
        if unit not in running and (unit not in known or (must_know and known[unit].fault))
    ]:
        try:
            known = {**known, **enquirer.ask(lambda bus: {u: _ask(bus, u) for u in unclear})}
        except BusError:
            if must_know:
                raise
    places = {}
    for name, unit in units.items():
        place = known.get(unit) or Place(unit)
        if folder := running.get(place.unit):
            outer = folder.parent.relative_to(mount).parts
            places[name] = Place(place.unit, tuple(unit_of(Path(p)) for p in outer), folder)
        else:
            places[name] = place._replace(folder=None)
    return places


def clashes(places: Mapping[str, Place]) -> dict[str, str]:
    """Pools that repeat another or lie inside one, each with the problem and its fix."""
    owners: dict[str, str] = {}
    problems = {}
    for name, place in places.items():
        if (first := owners.setdefault(place.unit, name)) != name:
            problems[name] = f"{place.unit} is already the pool {first}. Remove one of the two."
    for name, place in places.items():
        for outer in owners.keys() & set(place.slices):
            problems[name] = (
                f"{place.unit} runs inside {outer}, which is the pool {owners[outer]}. "
                "Remove one of the two, or give the unit another Slice=."
            )
    return problems


def check(config: Config, places: Mapping[str, Place], mount: Path, enquirer: Enquirer) -> None:
    for name, place in places.items():
        pool = config.pools[name]
        if place.fault and not pool.optional:
            match = closest(place.unit, _unit_names(mount, enquirer) - {place.unit})
            fix = f"Did you mean {quoted(match)}?" if match else "See `systemctl list-units`."
            raise PolicyKeyError(
                ("pools", name, "unit"),
                f"{place.unit} {place.fault}. {fix} If it comes later, add `optional: true`.",
            )
        if pool.memory and place.folder and not (place.folder / "memory.current").exists():
            raise PolicyKeyError(
                ("pools", name, "memory"),
                f"the kernel does not count {place.unit}'s memory. Run `systemctl set-property "
                f"{place.unit} MemoryAccounting=yes`, and boot without cgroup_disable=memory.",
            )
    for name, problem in clashes(places).items():
        raise PolicyKeyError(("pools", name, "unit"), problem)


def ask_version(bus: Bus) -> int | None:
    (reply,) = bus.call([version_call()])
    number = re.search(r"\d+", reply.value or "")
    return int(number[0]) if number else None


def not_units(mount: Path, folders: Sequence[Path], bus: Bus) -> list[Path]:
    """Those with tasks that are only named like a unit."""
    cgroups = (Path("init.scope"), *(folder.relative_to(mount) for folder in folders))
    known, *owners = bus.call([owner_call(cgroup) for cgroup in cgroups])
    if known.refusal:
        return []  # The bus does not let this user ask.
    return [
        folder
        for folder, owner in zip(folders, owners, strict=True)
        if owner.value != unit_path(unit_of(folder)) and is_populated(folder)
    ]


def _ask(bus: Bus, unit: str) -> Place:
    calls = [property_call(unit, question, of_type=False) for question in _QUESTIONS]
    replies = bus.call([*calls, property_call(unit, "Slice")])
    real_name, state, fragment, drop_ins, required_by, parent = (reply.value for reply in replies)
    # Any slice name loads, so a slice exists only if a file describes it or a unit runs in it.
    described = fragment or required_by or any(f"/{unit}.d/" in path for path in drop_ins or ())
    fault = None
    if state in (None, "not-found") or not described:
        fault = "does not exist"
    elif state != "loaded":
        fault = f"cannot be started: systemd says {quoted(state)}"
    return Place(real_name or unit, slices_around(parent or "-.slice"), None, fault)


def _unit_names(mount: Path, enquirer: Enquirer) -> set[str]:
    names = set(running_units(mount))
    call = manager_call("ListUnitFilesByPatterns", "asas", [], ["*.slice", "*.service"])
    with suppress(BusError):
        (files,) = enquirer.ask(lambda bus: bus.call([call]))
        names |= {Path(path).name for path, _ in files.value or ()}
    return names
