"""A trial's report as text."""

from dra_daemon.cli.layout import paragraph, sections, table
from dra_daemon.service.protocol import Contrast, TrialReport
from dra_daemon.service.text import format_clock, format_duration
from dra_daemon.service.trial.wording import conclusion


def render(report: TrialReport) -> str:
    measures = [("all", "weighted waiting", report.cost, 1)]
    for pool in report.pools:
        measures += [
            (pool.name, "waiting tasks", pool.waiting, 1),
            (pool.name, "CPUs used", pool.busy, 1),
            (pool.name, "latency, ms", pool.latency_s, 1000),
        ]
    rows = [(name, what, *_cells(found, scale)) for name, what, found, scale in measures if found]
    other = ">Off" if report.against == "off" else ">Weights alone"
    plan = (
        f"Started at {format_clock(report.started_s, with_date=True)}, with {report.pairs} pairs "
        f"of blocks of {format_duration(report.block_s)}."
    )
    result = conclusion(report)
    return sections(
        [*paragraph("", f"{result[0].upper()}{result[1:]}."), *paragraph("", plan)],
        table(("Pool", "Mean of", ">With dra", other, ">Change (95% confidence)"), rows),
    )


def _cells(found: Contrast, scale: int) -> tuple[str, str, str]:
    on, off, low, high = (scale * value for value in (found.on, found.off, found.low, found.high))
    return f"{on:.3f}", f"{off:.3f}", f"{low:+.3f} to {high:+.3f}"
