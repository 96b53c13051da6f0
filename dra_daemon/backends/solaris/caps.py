"""The memory caps that rcapd enforces on zones and projects."""

import re
from collections.abc import Collection
from typing import NamedTuple

from dra_daemon.backends.solaris.commands import CommandError, Commands
from dra_daemon.units import KIB

RCAP_SERVICE = "svc:/system/rcap:default"
_MOST_PROJECTS = 4096


class Capped(NamedTuple):
    kind: str
    """`zone` or `project`."""
    name: str


class Usage(NamedTuple):
    resident_bytes: int
    cap_bytes: int | None
    paged_out_bytes: int = 0
    """Since rcapd started."""


def read_usage(commands: Commands, wanted: Collection[Capped]) -> dict[Capped, Usage]:
    """Leaves out halted zones and unknown projects. Takes a second or two."""
    usage: dict[Capped, Usage] = {}
    for kind in sorted({capped.kind for capped in wanted}):
        names = [capped.name for capped in wanted if capped.kind == kind]
        found = _zones(commands) if kind == "zone" else _projects(commands, names)
        paged = _paged_out(commands, kind)
        for name in found.keys() & names:
            usage[Capped(kind, name)] = found[name]._replace(paged_out_bytes=paged.get(name, 0))
    return usage


def write_cap(commands: Commands, capped: Capped, cap_bytes: int | None) -> None:
    if capped.kind == "zone":
        commands.run("rcapadm", "-z", capped.name, "-m", f"{(cap_bytes or 0) // KIB}K")
    elif cap_bytes is None:
        commands.run("projmod", "-r", "-K", "rcap.max-rss", capped.name)
    else:
        # Without -s, projmod would drop the project's other attributes, its pool among them.
        commands.run("projmod", "-s", "-K", f"rcap.max-rss={cap_bytes}", capped.name)
    # Left alone, rcapd would notice up to a minute later.
    commands.run("svcadm", "refresh", RCAP_SERVICE)


def _zones(commands: Commands) -> dict[str, Usage]:
    report = commands.run("zonestat", "-p", "-P", "zones", "-r", "physical-memory", "1", "1")
    rows = (line.split(":") for line in report.splitlines())
    return {
        row[3]: Usage(_size(row[4]), _size(row[6]) or None)
        for row in rows
        if row[:2] == ["interval", "physical-memory"]
    }


def _projects(commands: Commands, names: list[str]) -> dict[str, Usage]:
    report = commands.run("prstat", "-c", "-J", "-n", f"1,{_MOST_PROJECTS}", "1", "1")
    resident = {row["PROJID"]: _size(row["RSS"], round_up=True) for row in _table(report, "PROJID")}
    projects = {}
    for name in names:
        if entry := commands.run("getent", "project", name, nothing_found=2):
            cap = re.search(r"[:;]rcap\.max-rss=(\d+)", entry)
            cap_bytes = int(cap[1]) if cap else 0
            projects[name] = Usage(resident.get(entry.split(":")[1], 0), cap_bytes or None)
    return projects


def _paged_out(commands: Commands, kind: str) -> dict[str, int]:
    try:
        report = commands.run("rcapstat", f"-{kind[0]}", "1", "1")
    except CommandError:  # rcapd is not running, so it pages nothing out.
        return {}
    return {row[kind]: _size(row["pg"]) for row in _table(report, "id")}


def _table(report: str, first_heading: str) -> list[dict[str, str]]:
    """Rows by heading, since releases differ in their columns."""
    headings: list[str] = []
    rows = []
    for cells in map(str.split, report.splitlines()):
        if cells[:1] == [first_heading]:
            headings = cells
        elif headings and len(cells) == len(headings) and cells[0].isdigit():
            rows.append(dict(zip(headings, cells, strict=True)))
    return rows


def _size(text: str, round_up: bool = False) -> int:
    """`round_up` gives the most that a figure rounded to whole units may stand for."""
    if text == "-":
        return 0
    size = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGT]?)", text)
    if not size:
        raise CommandError(f"a memory report holds {text!r} where dra expects a size")
    unit_bytes: int = KIB ** " KMGT".index(size[2] or " ")
    return int((float(size[1]) + round_up / 2) * unit_bytes)
