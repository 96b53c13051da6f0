"""A status report as text."""

from itertools import groupby
from string import ascii_letters

import click

from dra_daemon.cli.layout import event_lines, heading_line, paragraph, percent, sections, table
from dra_daemon.config.wording import printable
from dra_daemon.service.protocol import CpuReport, MemoryReport, PoolReport, StatusReport
from dra_daemon.service.text import counted, format_clock, format_duration
from dra_daemon.units import format_size, parse_cpu_list

_MODES = {
    "live": "live",
    "dry-run": "dry-run: nothing is changed; sizes are what dra would give",
    "paused": "paused: only emergency memory moves, until `dra resume`",
    "observing": "observing: another manager moves resources, and dra learns",
}
_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "red")
_MOST_NUMBERED_CPUS = 64


def render(report: StatusReport, map_width: int | None = None) -> str:
    moves = event_lines(report.moves, report.time_s)
    return sections(
        _overview(report),
        _warnings(report),
        _cpu_table(report),
        _memory_table(report),
        core_map(report, map_width) if map_width else [],
        [heading_line("Last moves"), *moves] if moves else ["No moves yet."],
    )


def _overview(report: StatusReport) -> list[str]:
    service = report.service
    mode = _MODES.get(report.mode, report.mode)
    if service.restored:
        mode = "dry-run since `dra restore`, until `dra resume`"
    policy = report.policy + ("" if report.learning else ", learning off")
    memory = f" and {format_size(report.host_memory_bytes)}" if report.host_memory_bytes else ""
    return [
        *paragraph("Mode    ", mode, "green" if report.mode == "live" else "yellow"),
        *paragraph(
            "Policy  ", f"{policy}, from {service.config_path} ({service.config_digest[:8]})"
        ),
        *paragraph(
            "Host    ", f"{counted(report.host_cpus, 'CPU')}{memory}, backend {service.backend}"
        ),
        *paragraph(
            "Daemon  ",
            f"version {service.version}, pid {service.pid}, "
            f"up {format_duration(service.uptime_s)}, last look at {format_clock(report.time_s)}",
        ),
    ]


def _warnings(report: StatusReport) -> list[str]:
    errors = [
        f"{pool.name} is stalled at a memory limit that dra may not raise"
        for pool in report.pools
        if pool.memory and pool.memory.stalled
    ]
    if report.fallback:
        errors.append(f"policy {report.policy} has failed; the reactive rule stands in")
    if report.service.reload_error:
        errors.append(f"the last reload was refused: {report.service.reload_error}")
    notes = [f"{pool.name}: {note}" for pool in report.pools for note in pool.notes]
    return [
        line
        for label, colour, texts in (
            ("Error   ", "red", errors),
            ("Warning ", "yellow", report.warnings),
            ("Note    ", None, notes),
        )
        for text in texts
        for line in paragraph(label, text, colour)
    ]


def _cpu_table(report: StatusReport) -> list[str]:
    headings = ("Pool", "State", ">Weight", ">CPUs", ">Limits", ">Busy", ">Waiting", ">Backlog")
    rows = [
        [
            pool.name,
            pool.state,
            f"{pool.weight:g}",
            *_cpu_counts(pool.cpus),
            *((f"{pool.busy:.1f}", f"{pool.waiting:.1f}") if pool.measured else ("", "")),
            "" if pool.backlog is None else f"{pool.backlog:g}",
            percent(pool.learned),
            *_cpu_lists(pool.cpus, pool.state),
        ]
        for pool in report.pools
    ]
    rows += [[name, "missing", *[""] * 9] for name in report.missing_pools]
    return table((*headings, ">Learned", "On CPUs", "Really on"), rows)


def _cpu_counts(cpus: CpuReport | None) -> list[str]:
    return [str(cpus.count), f"{cpus.min}-{cpus.max}"] if cpus else ["", ""]


def _cpu_lists(cpus: CpuReport | None, state: str) -> list[str]:
    if cpus is None:
        return ["", ""]
    really = cpus.live_ids if state != "live" and cpus.live_ids != cpus.ids else ""
    return [cpus.ids, really]


def _memory_table(report: StatusReport) -> list[str]:
    headings = ("Pool", ">Memory", ">Limits", ">Used", ">Working set", ">Stalled", ">Really")
    return table(headings, [_memory_row(pool, pool.memory) for pool in report.pools if pool.memory])


def _memory_row(pool: PoolReport, memory: MemoryReport) -> list[str]:
    meant, live = (
        format_size(limit) if limit else "no limit"
        for limit in (memory.limit_bytes, memory.live_limit_bytes)
    )
    return [
        pool.name,
        meant,
        f"{format_size(memory.min_bytes)}-{format_size(memory.max_bytes)}",
        format_size(memory.used_bytes),
        format_size(memory.working_set_bytes),
        percent(memory.waiting),
        live if live != meant else "",
    ]


def core_map(report: StatusReport, width: int) -> list[str]:
    """A letter per CPU, for its pool. A core's threads stand together, and each node apart."""
    marks: dict[int, str] = {}
    legend = []
    pools = [(pool.name, pool.cpus) for pool in report.pools if pool.cpus]
    free = list(ascii_letters)
    for index, (name, cpus) in enumerate(pools):
        letter = next((char for char in (*name.upper(), *free) if char in free), "?")
        free = [char for char in free if char != letter]
        mark = click.style(letter, _COLOURS[index % len(_COLOURS)], reverse=True)
        legend.append(f"{mark} {printable(name)}")
        for cpu in parse_cpu_list(cpus.ids):
            marks[cpu] = "*" if cpu in marks else mark
    if "*" in marks.values():
        legend.append("* shared")
    if len(marks) < report.host_cpus:
        legend.append(". no pool")
    lines = [f"{heading_line('Cores')}  {'  '.join(legend)}"]
    numbered = report.host_cpus <= _MOST_NUMBERED_CPUS
    for node, group in groupby(report.cores, key=lambda core: core.node):
        cores = list(group)
        threads = max(len(core.cpus) for core in cores)
        cell = max(threads, len(str(cores[-1].cpus[0])) if numbered else 0)
        gap = " " if cell > 1 or numbered else ""
        label = f"  node {node}  "
        per_line = max(1, (width - len(label)) // (cell + len(gap)))
        for start in range(0, len(cores), per_line):
            shown = cores[start : start + per_line]
            cells = (
                "".join(marks.get(cpu, ".") for cpu in core.cpus) + " " * (cell - len(core.cpus))
                for core in shown
            )
            lines.append((" " * len(label) if start else label) + gap.join(cells))
            if numbered:
                numbers = gap.join(str(core.cpus[0]).ljust(cell) for core in shown)
                lines.append(" " * len(label) + click.style(numbers, dim=True))
    return lines
