"""Which pool may run on which CPU. A core's threads stand together, and each node apart."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from string import ascii_letters

import click

from dra_daemon.cli.layout import heading_line
from dra_daemon.config.wording import printable
from dra_daemon.service.protocol import CpuReport, StatusReport
from dra_daemon.units import parse_cpu_list

_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
_MOST_NUMBERED_CPUS = 64
_LONGEST_LABEL = 24


def core_map(report: StatusReport, width: int) -> list[str]:
    """Exclusive pools fit in one row, with a letter each. Pools that share need a row each."""
    free, legend = list(ascii_letters), []
    exclusive: dict[int, str] = {}
    rows: list[tuple[str, Mapping[int, str]]] = []
    pools = [(pool, pool.cpus) for pool in report.pools if pool.cpus]
    for index, (pool, cpus) in enumerate(sorted(pools, key=lambda pair: -pair[0].weight)):
        colour, name = _COLOURS[index % len(_COLOURS)], printable(pool.name)
        if cpus.exclusive:
            letter = next((char for char in (*name.upper(), *free) if char in free), "?")
            free = [char for char in free if char != letter]
            mark = click.style(letter, colour, reverse=True)
            legend.append(f"{mark} {name}")
            exclusive |= {
                cpu: "*" if cpu in exclusive else mark for cpu in parse_cpu_list(cpus.ids)
            }
        else:
            rows.append((name[:_LONGEST_LABEL], _shared_marks(cpus, colour)))
    legend += ["* several"] * ("*" in exclusive.values())
    if rows:
        legend.append("# may run  + in the idle class  . kept off")
    elif len(exclusive) < report.host_cpus:
        legend.append(". no pool")
    if exclusive or not rows:
        rows.insert(0, ("exclusive" if rows else "", exclusive))
    return [f"{heading_line('Cores')}  {'  '.join(legend)}", *_grid(report, rows, width)]


def _shared_marks(cpus: CpuReport, colour: str) -> dict[int, str]:
    mark = click.style("+" if cpus.kernel_weight == 0 else "#", colour)
    return dict.fromkeys(parse_cpu_list(cpus.ids), mark)


def _grid(
    report: StatusReport, rows: list[tuple[str, Mapping[int, str]]], width: int
) -> Iterator[str]:
    numbered = report.host_cpus <= _MOST_NUMBERED_CPUS
    for node, group in groupby(report.cores, key=lambda core: core.node):
        cores, title = list(group), f"node {node}"
        margin = max(len(title), *(len(label) for label, _ in rows)) + 2
        threads = max(len(core.cpus) for core in cores)
        cell = max(threads, len(str(cores[-1].cpus[0])) if numbered else 0)
        gap = " " if cell > 1 or numbered else ""
        per_line = max(1, (width - margin - 2) // (cell + len(gap)))
        for start in range(0, len(cores), per_line):
            shown = cores[start : start + per_line]
            numbers = gap.join(str(core.cpus[0]).ljust(cell) for core in shown if numbered)
            yield f"  {title:{margin}}{click.style(numbers, dim=True)}"
            for label, marks in rows:
                cells = (
                    "".join(marks.get(cpu, ".") for cpu in core.cpus)
                    + " " * (cell - len(core.cpus))
                    for core in shown
                )
                yield f"  {label:{margin}}{gap.join(cells)}"
