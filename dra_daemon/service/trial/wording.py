"""A trial's result in words, for the log and the command."""

from dra_daemon.service.protocol import Against, TrialReport
from dra_daemon.service.text import format_clock


def baseline(against: Against) -> str:
    return "off" if against == "off" else "sets only kernel weights"


def conclusion(report: TrialReport) -> str:
    progress = f"{report.measured_pairs} of {report.pairs} pairs of blocks"
    if report.state == "running":
        end_s = report.started_s + 2 * report.pairs * report.block_s
        return f"a trial is running until {format_clock(end_s, with_date=True)}: {progress} so far"
    if report.state == "cancelled":
        return f"the trial was cancelled after {progress}, so it has no verdict: {report.cause}"
    if report.cost is None:
        return f"the trial has no verdict: only {progress} could be measured"
    other = "without it" if report.against == "off" else "with kernel weights alone"
    verdict = (
        "it found no difference" if report.outcome == "no difference" else f"dra {report.outcome}"
    )
    cost = report.cost
    return (
        f"the trial has ended, and {verdict}: weighted waiting was {cost.on:.3g} with dra and "
        f"{cost.off:.3g} {other}, a change of {cost.low:+.3g} to {cost.high:+.3g}"
    )
