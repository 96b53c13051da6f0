"""A status report as text."""

from dra_daemon.cli.core_map import core_map
from dra_daemon.cli.layout import event_lines, heading_line, paragraph, percent, sections, table
from dra_daemon.service.protocol import CpuReport, MemoryReport, PoolReport, StatusReport
from dra_daemon.service.text import counted, format_clock, format_duration
from dra_daemon.units import format_size

_MODES = {
    "live": "live",
    "dry-run": "dry-run: nothing is changed; sizes are what dra would give",
    "paused": "paused: only emergency memory moves, until `dra resume`",
    "observing": "observing: another manager moves resources, and dra learns",
}


def render(report: StatusReport, map_width: int | None = None) -> str:
    moves = event_lines(report.moves, report.time_s)
    return sections(
        _overview(report),
        _warnings(report),
        _cpu_table(report),
        _sharing_table(report),
        _objective_table(report),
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
    notes = [*filter(None, [report.service.trial])]
    notes += [f"{pool.name}: {note}" for pool in report.pools for note in pool.notes]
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


def _sharing_table(report: StatusReport) -> list[str]:
    rows = [
        (
            pool.name,
            f"at {counted(cpus.count, 'CPU')}" if cpus.fenced else "none",
            "" if cpus.clear is None else str(cpus.clear),
            _kernel_weight(cpus.kernel_weight),
            _kernel_weight(cpus.live_kernel_weight) * _weight_differs(pool.state, cpus),
        )
        for pool in report.pools
        if (cpus := pool.cpus) and not cpus.exclusive
    ]
    return table(("Sharing", "Fence", ">Kept clear", ">Kernel weight", ">Really"), rows)


def _kernel_weight(weight: int | None) -> str:
    return "" if weight is None else str(weight or "idle class")


def _weight_differs(state: str, cpus: CpuReport) -> bool:
    return state != "live" and cpus.kernel_weight not in (None, cpus.live_kernel_weight)


def _objective_table(report: StatusReport) -> list[str]:
    rows = [
        (
            pool.name,
            f"p{100 * goal.quantile:g} under {1000 * goal.under_s:g} ms",
            "" if goal.latency_s is None else f"{1000 * goal.latency_s:,.1f} ms",
            percent(goal.met_s / goal.judged_s if goal.judged_s else None),
            f"{pool.weight * goal.urgency:,.2f}",
            "missed, but not for want of CPUs or memory"
            if goal.state == "missed elsewhere"
            else goal.state,
        )
        for pool in report.pools
        if (goal := pool.objective)
    ]
    return table(("Pool", "Objective", ">Latency", ">Met", ">Effective weight", "Now"), rows)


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
