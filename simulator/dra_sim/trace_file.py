"""Trace CSVs, as spreadsheets and monitoring systems export them."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.config.schema import OTHER
from dra_daemon.config.simulation import STEP_S
from dra_daemon.config.values import parse_size
from dra_daemon.errors import InputError
from dra_daemon.units import MIB
from dra_sim.demand import Series, Trace
from dra_sim.workload import MONDAY_S, UNCONFINED_CPUS

MAX_DAYS = 366
HEADER_LINES = 50
BATCH_ROWS = 4096
REQUIRED = ("time", "pool", "cpu")
SYNONYMS = {"timestamp": "time", "cpus": "cpu"}
# Larger times are dates: Unix time in seconds, or in a unit smaller by powers of 1000.
EPOCH_FROM_S = 1e8
_EPOCH = datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=UTC)
_MAY_BE_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# A spreadsheet's #N/A, #REF! or ### is a broken value, not a comment.
_COMMENT = re.compile(r"#(?!(n/a|##+|\S+[!?])$)")
_YEAR_FIRST = re.compile(r"^(\d{4})[-/.](\d\d?)[-/.](\d\d?)\b")
_SHORT_HOUR = re.compile(r"(?<= )(?=\d:)")
# How monitoring systems and spreadsheets write a missing sample.
_GAPS = ("", "null", "nan", "none", "na", "n/a")
_SUSPECT_SILENCE_DAYS = 20
_SPREADSHEET_DAYS = range(36526, 73051)  # The years 2000 to 2099.
_AMBIGUOUS = "is ambiguous; write decimals with a point and no thousands separator, as in 1234.5"
_UNCLOSED = "runs on; look for a quote that is never closed"
_NUMBER, _LOCAL, _ZONED = "a number", "a date with no time zone", "a date with a time zone"


def read_trace(path: Path, pools: Sequence[str], with_memory: bool = False) -> Trace:
    """`pools` are the policy's; a trace may also hold `other`. Raises InputError."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            return _Reader(path, pools, with_memory).read(file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check simulation.trace") from error


class _Reader:
    def __init__(self, path: Path, pools: Sequence[str], with_memory: bool) -> None:
        self._path, self._listed = path, len(pools)
        self._pools = tuple(dict.fromkeys([*pools, OTHER]))
        self._rows_by_name = {_folded(name): row for row, name in enumerate(self._pools)}
        self._rows_by_name |= {name: row for row, name in enumerate(self._pools)}
        self._wanted = (*REQUIRED, "memory") if with_memory else REQUIRED
        self._delimiter = ","
        self._time_form = ""
        self._decimal_comma = False

    def read(self, file: TextIO) -> Trace:
        header_line, names = self._find_header(file)
        batches = [
            self._convert(lines, dict(zip(names, zip(*rows, strict=True), strict=True)))
            for lines, rows in self._batches(file, header_line, names)
        ]
        if not batches:
            raise self._error(header_line, "no rows follow the header; add some, such as 0,web,2")
        lines, pools, times, cpu, *memory = map(np.concatenate, zip(*batches, strict=True))
        del batches
        steps, offsets_us, wall_start_s = self._steps(times, lines)
        names_used = self._pools if pools.max() >= self._listed else self._pools[: self._listed]
        order = np.lexsort((offsets_us, pools))
        by_pool = np.split(order, pools[order].searchsorted(range(1, len(names_used))))

        def series(values: Floats) -> Series:
            kept = [rows[~np.isnan(values[rows])] for rows in by_pool]
            for rows in kept:
                self._refuse_conflicts(offsets_us[rows], values[rows], lines[rows])
            return Series([steps[rows] for rows in kept], [values[rows] for rows in kept])

        if memory and 0 < (largest := np.nan_to_num(memory[0])).max() < MIB:
            problem = "memory is in bytes, and no value reaches 1MiB; add the unit, as in 2GiB"
            raise self._error(lines[largest.argmax()], problem)
        wanted = series(memory[0]) if memory else None
        remarks = self._long_silence(offsets_us, lines)
        return Trace(names_used, series(cpu), wanted, int(steps.max()), wall_start_s, remarks)

    def _long_silence(self, offsets_us: Counts, lines: Counts) -> tuple[str, ...]:
        order = offsets_us.argsort(kind="stable")
        days = np.diff(offsets_us[order]) / 86400e6
        if days.max() < _SUSPECT_SILENCE_DAYS:
            return ()
        before, after = lines[order[days.argmax() :][:2]]
        return (
            f"{self._path}, line {after}: this time is {days.max():.0f} days after that of line "
            f"{before}, with none between. If a year or month is mistyped, correct it.",
        )

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self._path}, line {line}: {problem}")

    def _find_header(self, file: TextIO) -> tuple[int, list[str]]:
        """Titles may stand above it. Its separator is the file's."""
        nearest_line, missing = 1, list(REQUIRED)
        for line, text in enumerate(
            islice(iter(lambda: file.readline(2**16), ""), HEADER_LINES), 1
        ):
            for delimiter in ",;\t|":
                cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
                names = [SYNONYMS.get(name := cell.strip().casefold(), name) for cell in cells]
                absent = [name for name in REQUIRED if name not in names]
                if not absent:
                    if twice := [name for name in self._wanted if names.count(name) > 1]:
                        raise self._error(line, f"two columns hold {twice[0]}; keep one")
                    self._delimiter = delimiter
                    return line, names
                if len(absent) < len(missing):
                    nearest_line, missing = line, absent
        raise self._error(
            nearest_line,
            f"no column is named {' or '.join(missing)}; "
            "save the trace as UTF-8 CSV with the header time,pool,cpu",
        )

    def _batches(
        self, file: TextIO, header_line: int, names: list[str]
    ) -> Iterator[tuple[list[int], list[list[str]]]]:
        reader = csv.reader(file, delimiter=self._delimiter, skipinitialspace=True)
        width, cpu_column = len(names), names.index("cpu")
        lines: list[int] = []
        rows: list[list[str]] = []
        next_line = header_line + 1
        try:
            for row in reader:
                line, next_line = next_line, header_line + reader.line_num + 1
                usual = len(row) == width and row[cpu_column][:1].isdigit() and row[0][:1] != "#"
                if not (usual or self._mend(line, row, names)):
                    continue
                lines.append(line)
                rows.append(row)
                if len(rows) == BATCH_ROWS:
                    yield lines, rows
                    lines, rows = [], []
        except csv.Error as error:
            raise self._error(next_line, f"this row {_UNCLOSED} ({error})") from error
        if rows:
            yield lines, rows

    def _mend(self, line: int, row: list[str], names: list[str]) -> bool:
        """Bring an unusual row to the header's width. False if it holds no data."""
        cells = [cell.strip().casefold() for cell in row]
        if not any(cells) or _COMMENT.match(cells[0]):
            return False
        if [SYNONYMS.get(cell, cell) for cell in cells] == names:  # Exports joined end to end.
            return False
        if any(cells[len(names) :]):
            problem = f"{len(row)} values under {len(names)} columns; write decimals as 1.5"
            raise self._error(line, problem)
        row[:] = (row + [""] * len(names))[: len(names)]
        return True

    def _convert(
        self, lines: list[int], columns: Mapping[str, Sequence[str]]
    ) -> tuple[Counts | Floats, ...]:
        def each(name: str, parse: Callable[[str], float]) -> Floats:
            values = {}
            for text in dict.fromkeys(columns[name]):
                try:
                    values[text] = parse(text.strip())
                except ValueError as error:
                    line = lines[columns[name].index(text)]
                    problem = _UNCLOSED if "\n" in text else error
                    raise self._error(line, f"{name} {text[:60]!r} {problem}") from error
            return np.fromiter(map(values.__getitem__, columns[name]), float)

        def numbers(name: str, parse: Callable[[str], float], most: float) -> Floats:
            """Plain numbers in range need no closer look."""
            with suppress(ValueError):
                values = np.fromiter(map(float, columns[name]), float)
                if values.min() >= 0 and values.max() < most:
                    return values
            return each(name, parse)

        plain_times = self._time_form == _NUMBER
        converted = [
            np.array(lines),
            each("pool", self._pool).astype(np.int32),
            numbers("time", self._time, np.inf) if plain_times else each("time", self._time),
            numbers("cpu", self._cpu, UNCONFINED_CPUS),
        ]
        if "memory" in self._wanted and "memory" in columns:
            converted.append(numbers("memory", self._memory, np.inf))
        if self._decimal_comma:
            each("time", _refuse_grouping_point)
        return tuple(converted)

    def _pool(self, text: str) -> int:
        row = self._rows_by_name.get(text, self._rows_by_name.get(_folded(text)))
        if not text:
            raise ValueError("is empty; name a pool, or remove the row if it holds totals or units")
        if row is None:
            listed = ", ".join(self._pools[: self._listed])
            raise ValueError(f"is not in the policy; add it there, or use one of {listed}")
        return row

    def _number(self, text: str) -> float:
        if "," in text:
            if self._delimiter != ";" and _MAY_BE_GROUPED.fullmatch(text):
                raise ValueError(_AMBIGUOUS)
            self._decimal_comma = True
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise ValueError("is not a number; write it as 1234.5")
        return value

    def _cpu(self, text: str) -> float:
        """NaN leaves the earlier value in force."""
        if text.casefold() in _GAPS:
            return math.nan
        if not 0 <= (cpus := self._number(text)) < UNCONFINED_CPUS:
            raise ValueError("is out of range; give CPUs' worth of work, 0 or more, such as 2.5")
        return cpus

    def _memory(self, text: str) -> float:
        if text.casefold() in _GAPS:
            return math.nan
        try:
            size = parse_size(text) if text[-1].isalpha() else self._number(text)
        except ValueError:
            size = -1
        if size < 0:
            raise ValueError("is not a size; give bytes, or a unit as in 2GiB")
        return size

    def _time(self, text: str) -> float:
        try:
            if "-" in text[1:] or ":" in text or _YEAR_FIRST.match(text):
                moment = _moment(text.removesuffix(" UTC"))
                form = _ZONED if moment.tzinfo else _LOCAL
                seconds = (moment - (_UTC_EPOCH if moment.tzinfo else _EPOCH)).total_seconds()
            else:
                form, seconds = _NUMBER, self._number(text)
        except ValueError as error:
            if str(error) == _AMBIGUOUS:
                raise
            raise ValueError("is neither seconds nor ISO 8601, as in 2026-03-01T09:30:00") from None
        self._time_form = self._time_form or form
        if form != self._time_form:
            raise ValueError(f"is {form}, but the first is {self._time_form}; use one form")
        return seconds

    def _steps(self, times: Floats, lines: Counts) -> tuple[Counts, Counts, float]:
        """Each row's step and microsecond from the first time, and that time on the wall clock."""
        first, per_second = float(times.min()), 1.0
        while self._time_form == _NUMBER and first / per_second >= 1000 * EPOCH_FROM_S:
            per_second *= 1000
        offsets_s = (times - first) / per_second
        if self._time_form == _NUMBER and int(first) in _SPREADSHEET_DAYS:
            gaps = np.diff(np.unique(times))
            if len(gaps) and np.median(gaps) < STEP_S / 2:
                problem = "times look like a spreadsheet's day numbers; export them as ISO 8601"
                raise self._error(lines[0], problem)
        if offsets_s.max() > MAX_DAYS * 86400:
            raise self._error(
                lines[times.argmax()],
                f"this time is over {MAX_DAYS} days after that of line {lines[times.argmin()]}; "
                "correct one of them, or shorten the trace",
            )
        # Through whole microseconds, so that dates round to the same steps as seconds do.
        offsets_us = np.rint(offsets_s * 1e6).astype(np.int64)
        steps = np.rint(offsets_us / round(STEP_S * 1e6)).astype(np.int64)
        if not steps.max():
            raise self._error(lines[-1], "the trace lasts no time; add a row at the time it ends")
        start_s = first / per_second
        if not EPOCH_FROM_S <= start_s < 1000 * EPOCH_FROM_S:
            start_s = MONDAY_S + start_s % (7 * 86400)
        elif self._time_form == _LOCAL:
            start_s = (_EPOCH + timedelta(seconds=start_s)).timestamp()
        return steps, offsets_us, start_s

    def _refuse_conflicts(self, offsets_us: Counts, values: Floats, lines: Counts) -> None:
        for row in np.flatnonzero((np.diff(offsets_us) == 0) & (np.diff(values) != 0))[:1]:
            problem = f"line {lines[row]} gives this pool another value at this time; keep one"
            raise self._error(lines[row + 1], problem)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


def _moment(text: str) -> datetime:
    """ISO 8601, or another date that starts with its year and so is not ambiguous."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        text = _YEAR_FIRST.sub(lambda date: "{}-{:0>2}-{:0>2}".format(*date.groups()), text)
        return datetime.fromisoformat(_SHORT_HOUR.sub("0", text))


def _refuse_grouping_point(text: str) -> float:
    """Beside decimal commas, 1.200 may mean twelve hundred."""
    if "." in text and _MAY_BE_GROUPED.fullmatch(text):
        raise ValueError(_AMBIGUOUS)
    return 0.0
