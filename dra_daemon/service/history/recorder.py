"""Collect a row per second on the loop's thread, and hand a chunk per minute to the saver."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Flags, Floats
from dra_daemon.backends.interface import Holdings
from dra_daemon.config.schema import History
from dra_daemon.control.look import Look
from dra_daemon.service.history.files import SegmentFiles
from dra_daemon.service.history.format import (
    FOLDER,
    TIME_TYPE,
    VALUE_TYPE,
    Chunk,
    Setting,
    encode_frame,
)
from dra_daemon.service.protocol import (
    Explanation,
    FenceReport,
    MarketReport,
    ObjectiveReport,
    TimedEvent,
)
from dra_daemon.service.tally import Tally
from dra_daemon.service.threads import Saver

CHUNK_S = 60
CURVES_EVERY_S = 900
_FRESH_CURVES_S = 10
_MAX_ROWS = 64
_MAX_EVENTS = 4096
_MAX_UNWRITTEN_CHUNKS = 64
_RULES_KEPT = 3

_Report = TypeVar("_Report", MarketReport, FenceReport)


class Recorder:
    def __init__(
        self, state_dir: Path, saver: Saver, explain: Callable[[bool], Explanation]
    ) -> None:
        self.limits = History()
        self._files = SegmentFiles(state_dir / FOLDER)
        self._saver = saver
        self._explain = explain
        self._unwritten: deque[tuple[Chunk, float, float]] = deque(maxlen=_MAX_UNWRITTEN_CHUNKS)
        self._setting: Setting | None = None
        self._times: list[tuple[float, float]] = []
        self._events: deque[TimedEvent] = deque(maxlen=_MAX_EVENTS)
        self._explanations: list[Explanation] = []
        self._explained_s = self._curves_s = -math.inf
        self._rows: list[tuple[Floats | Flags, ...]] = []
        """The looks' own arrays, in the order of `COLUMNS`. They are copied once, at the flush."""
        self._unknown = np.zeros(0)
        self._meant, self._live = _Shown(), _Shown()

    def describe(self, setting: Setting) -> None:
        """Say what the rows that follow are about."""
        if setting != self._setting:
            self.flush()
            self._setting = setting
            self._unknown = np.full(len(setting.pools), np.nan)

    def add_event(self, event: TimedEvent) -> None:
        self._events.append(event)

    def add_row(
        self, look: Look, tally: Tally, weights: Floats, objectives: Mapping[str, ObjectiveReport]
    ) -> None:
        sample, memory = look.sample, tally.memory
        cpus, limits, kernel_weights = self._meant.columns(look.allocation)
        live_cpus, live_limits, _ = self._live.columns(sample.holdings)
        row = (*tally.means, sample.measured, weights, cpus, live_cpus)
        use = (self._unknown,) * 3
        if memory:
            use = memory.used_bytes, memory.working_set_bytes, memory.waiting
        latencies = [self._unknown] * 2
        if objectives:
            own = [objectives.get(pool) for pool in look.pools]
            pairs = [(one.latency_s, one.under_s) if one else (None, None) for one in own]
            latencies = list(np.array(pairs, float).T)
        self._rows.append((*row, limits, live_limits, *use, kernel_weights, *latencies))
        self._times.append((sample.wall_time_s, tally.elapsed_s))
        if abs(sample.wall_time_s - self._explained_s) >= CHUNK_S:
            self._add_explanation(abs(sample.wall_time_s - self._curves_s) >= CURVES_EVERY_S)
        if len(self._times) == _MAX_ROWS or abs(sample.wall_time_s - self._times[0][0]) >= CHUNK_S:
            self.flush()

    def add_final_explanation(self) -> None:
        """Before a flush, so that readers get the latest curves; at most once per 10 s of rows."""
        if self._times and abs(self._times[-1][0] - self._curves_s) >= _FRESH_CURVES_S:
            self._add_explanation(with_curves=True)

    def flush(self) -> None:
        moments_s = [time_s for time_s, _ in self._times]
        moments_s += [timed.time_s for timed in self._events]
        moments_s += [explanation.time_s for explanation in self._explanations]
        if self._setting and moments_s:
            self._unwritten.append(
                (self._take_chunk(self._setting), min(moments_s), max(moments_s))
            )
        if self._unwritten:
            self._saver.save("history", self._write)

    def _take_chunk(self, setting: Setting) -> Chunk:
        chunk = Chunk(
            setting,
            np.array(self._times, TIME_TYPE).tobytes(),
            np.moveaxis(np.array(self._rows, VALUE_TYPE), 0, -1).tobytes(),
            list(self._events),
            self._explanations,
        )
        self._times, self._rows, self._explanations = [], [], []
        self._events.clear()
        return chunk

    def _add_explanation(self, with_curves: bool) -> None:
        explanation = self._explain(with_curves)
        self._explained_s = explanation.time_s
        if with_curves:
            self._curves_s = explanation.time_s
        self._explanations.append(_abridged(explanation))

    def _write(self) -> None:
        while self._unwritten:
            chunk, first_s, last_s = self._unwritten.popleft()
            try:
                self._files.append(encode_frame(chunk, first_s, last_s), last_s, self.limits)
            except OSError:
                self._unwritten.appendleft((chunk, first_s, last_s))
                raise


class _Shown:
    """Holdings as rows of CPU counts, limits and weights, made again only when they change."""

    def __init__(self) -> None:
        self._last: tuple[Holdings, tuple[Floats, ...]] | None = None

    def columns(self, holdings: Holdings) -> tuple[Floats, ...]:
        if not self._last or holdings is not self._last[0]:
            cpus = np.array([len(own) for own in holdings.cpus], float)
            limits = np.array([limit or np.nan for limit in holdings.memory_limit_bytes], float)
            weights = np.array([holdings.weight(row) for row in range(len(cpus))], float)
            self._last = holdings, (cpus, limits, weights)
        return self._last[1]


def _abridged(explanation: Explanation) -> Explanation:
    markets = tuple(map(_with_strongest_rules, explanation.markets))
    fences = explanation.fences and _with_strongest_rules(explanation.fences)
    return replace(explanation, markets=markets, moves=(), fences=fences)


def _with_strongest_rules(report: _Report) -> _Report:
    pools = tuple(replace(worth, rules=worth.rules[:_RULES_KEPT]) for worth in report.pools)
    return replace(report, pools=pools)
