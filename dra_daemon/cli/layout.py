"""Plain aligned text. rich would add a third to the time that `dra status` takes."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click

from dra_daemon.config.wording import printable
from dra_daemon.service.protocol import TimedEvent
from dra_daemon.service.text import format_clock

_WIDEST_PARAGRAPH = 110


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """A heading that starts with `>` aligns its column right. Empty columns are left out."""
    cells = [[printable(cell) for cell in row] for row in rows]
    columns = []
    for heading, *column in zip(headings, *cells, strict=True):
        if any(column):
            texts = [heading.lstrip(">"), *(cell or "-" for cell in column)]
            align = str.rjust if heading.startswith(">") else str.ljust
            width = max(map(len, texts))
            columns.append([align(text, width) for text in texts])
    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    if sys.stdout.isatty():  # A wrapped row would wreck the columns.
        edge = shutil.get_terminal_size().columns
        lines = [line if len(line) <= edge else f"{line[: edge - 3]}..." for line in lines]
    return [*map(heading_line, lines[:1]), *lines[1:]]


def heading_line(text: str) -> str:
    return click.style(printable(text), bold=True)


def paragraph(label: str, text: str, colour: str | None = None) -> list[str]:
    """`text`, wrapped at the terminal's edge, hanging from `label`. Pipes get one line."""
    label = printable(label)
    width = min(shutil.get_terminal_size().columns, _WIDEST_PARAGRAPH) - len(label)
    lines = [printable(" ".join(text.splitlines()))]
    if sys.stdout.isatty():
        lines = textwrap.wrap(lines[0], max(width, 30), break_on_hyphens=False)
    return [
        (" " * len(label) if number else label) + (click.style(line, colour) if colour else line)
        for number, line in enumerate(lines)
    ]


def event_lines(events: Iterable[TimedEvent], now_s: float) -> list[str]:
    lines = []
    for timed in events:
        clock = format_clock(timed.time_s, with_date=abs(now_s - timed.time_s) > 12 * 3600)
        lines += paragraph(f"  {clock}  ", timed.event.message)
    return lines


def percent(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.0%}"


def sections(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)
