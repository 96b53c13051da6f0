"""Wording shared by logs and commands."""

import time
from collections.abc import Sequence

from dra_daemon.service.protocol import ObjectiveReport


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def listed(names: Sequence[str], most: int = 4) -> str:
    """Such as `a, b and c`."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def format_duration(seconds: float) -> str:
    """The two largest units, such as `3h 5m`."""
    whole = max(0, round(seconds))
    for large, large_s, small, small_s in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        if whole >= large_s:
            rest = whole % large_s // small_s
            return f"{whole // large_s}{large}" + (f" {rest}{small}" if rest else "")
    return f"{whole}s"


def format_clock(wall_time_s: float, *, with_date: bool = False) -> str:
    return time.strftime(
        "%Y-%m-%d %H:%M:%S" if with_date else "%H:%M:%S", time.localtime(wall_time_s)
    )


def describe_objective(report: ObjectiveReport) -> str:
    goal = f"p{100 * report.quantile:g} under {1000 * report.under_s:g} ms"
    if report.latency_s is None:
        return f"{goal} cannot be judged: {report.state}"
    outcome = f"{goal} is {report.state.split()[0]}, at {1000 * report.latency_s:,.1f} ms"
    if report.state == "missed elsewhere":
        return f"{outcome}; CPUs and memory are not the cause, so its weight is not raised for it"
    return f"{outcome}; its weight counts {report.urgency:.3g} times"
