"""Read history back as whole arrays."""

import math
from itertools import groupby
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dra_daemon.arrays import Floats
from dra_daemon.errors import DraError
from dra_daemon.service.history.format import (
    COLUMNS,
    FOLDER,
    TIME_TYPE,
    VALUE_TYPE,
    Chunk,
    Setting,
    UnknownFormatError,
    read_chunks,
    segments,
)
from dra_daemon.service.protocol import Explanation, TimedEvent
from dra_daemon.service.text import format_clock

Table = NDArray[np.float32]
"""Rows × pools. NaN where the pool did not exist, or has no such value."""


class Span(Struct, frozen=True):
    rows: slice
    setting: Setting


class Recording(Struct, frozen=True):
    """Rows are in the order recorded, with gaps where dra was not running."""

    pools: tuple[str, ...]
    """Every pool that appears, the newest policy's first."""
    time_s: Floats
    """Wall time at each row's end."""
    elapsed_s: Floats
    spans: tuple[Span, ...]
    events: list[TimedEvent]
    explanations: list[Explanation]
    unreadable: tuple[Path, ...]
    """Files in a format that this version does not know."""
    cpu_busy: Table
    cpu_waiting: Table
    """Both are means over the row. The rest are as of its end."""
    measured: Table
    weight: Table
    cpus: Table
    """What dra meant the pool to have; in a dry run, what it would have had."""
    live_cpus: Table
    memory_limit_bytes: Table
    live_memory_limit_bytes: Table
    memory_used_bytes: Table
    memory_working_set_bytes: Table
    memory_waiting: Table
    kernel_weight: Table
    """What dra meant the pool to have, with 0 for the idle class."""
    latency_s: Table
    """The objective's quantile over the ten seconds before."""
    latency_objective_s: Table


def read_history(
    state_dir: Path, since_s: float = -math.inf, until_s: float = math.inf
) -> Recording:
    """Raises DraError if nothing was recorded in the span."""
    spans, blocks, times = [], [], []
    events: list[TimedEvent] = []
    explanations: list[Explanation] = []
    unreadable: list[Path] = []
    rows = 0
    chunks = (
        chunk
        for path in segments(state_dir / FOLDER)
        for chunk in _chunks_of(path, since_s, until_s, unreadable)
    )
    for setting, run in groupby(chunks, key=lambda chunk: chunk.setting):
        first_row = rows
        for chunk in run:
            events += [timed for timed in chunk.events if since_s <= timed.time_s <= until_s]
            explanations += [one for one in chunk.explanations if since_s <= one.time_s <= until_s]
            moments = np.frombuffer(chunk.times, TIME_TYPE).reshape(-1, 2)
            block = np.frombuffer(chunk.values, VALUE_TYPE)
            columns = block.size // max(len(setting.pools) * len(moments), 1)
            block = block.reshape(columns, len(setting.pools), len(moments))
            wanted = (moments[:, 0] >= since_s) & (moments[:, 0] <= until_s)
            if not wanted.all():
                moments, block = moments[wanted], block[:, :, wanted]
            times.append(moments)
            blocks.append((setting.pools, rows, block))
            rows += len(moments)
        if rows > first_row:
            spans.append(Span(slice(first_row, rows), setting))
    if not rows:
        raise DraError(_why_empty(state_dir / FOLDER, until_s, unreadable))

    pools = tuple(dict.fromkeys(pool for span in reversed(spans) for pool in span.setting.pools))
    column_of = {pool: column for column, pool in enumerate(pools)}
    values = np.full((len(COLUMNS), len(pools), rows), np.nan, np.float32)
    for names, first_row, block in blocks:
        if block.size:
            places = [column_of[name] for name in names]
            values[: len(block), places, first_row : first_row + block.shape[2]] = block
    time_s, elapsed_s = np.concatenate(times).T
    tables = {name: table.T for name, table in zip(COLUMNS, values, strict=True)}
    return Recording(
        pools, time_s, elapsed_s, tuple(spans), events, explanations, tuple(unreadable), **tables
    )


def _chunks_of(path: Path, since_s: float, until_s: float, unreadable: list[Path]) -> list[Chunk]:
    try:
        return list(read_chunks(path, since_s, until_s))
    except FileNotFoundError:  # The daemon has just pruned it.
        return []
    except UnknownFormatError:
        unreadable.append(path)
        return []


def _why_empty(folder: Path, until_s: float, unreadable: list[Path]) -> str:
    if unreadable:
        return f"{unreadable[0]} is damaged or from a newer dra; read it with that version"
    if files := segments(folder):
        first = next((c for c in _chunks_of(files[0], -math.inf, math.inf, []) if c.times), None)
        if first and until_s < (start_s := float(np.frombuffer(first.times, TIME_TYPE)[0])):
            start = format_clock(start_s, with_date=True)
            return f"dra was not recording then; the history in {folder} starts at {start}"
        end = format_clock(files[-1].stat().st_mtime, with_date=True)
        return f"dra was not recording then; the history in {folder} ends at {end}"
    return (
        f"there is no history in {folder} yet. dra records it while it runs, also in dry-run, "
        "unless history.enabled is false."
    )
