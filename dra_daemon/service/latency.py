"""A pool's latency, from the Prometheus histogram, summary or gauge that it publishes."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from dra_daemon.config.schema import Latency
from dra_daemon.service.sources import only_number, read_source

WINDOW_S = 10.0
"""An objective is met or missed over this long."""
_RECENT_S = 3.0
_MISSES_AIMED_AT = 0.3
"""Of those that the objective allows. They come in bursts, and nearly every window must be met."""
_MARGIN = 1.25
"""Stands in for that where the source gives only the quantile."""
_LONGEST_LATENCY_S = 1e6

_Counts: TypeAlias = Mapping[float, float]
"""Requests so far that took at most each bound."""


class LatencyReading(NamedTuple):
    """Latencies are the objective's quantile, and None while there are no requests."""

    window_s: float | None
    recent_s: float | None
    cautious_s: float | None
    """The recent latency with a margin. dra steers this to the objective."""
    requests_per_s: float | None = None
    """None where the source does not count them."""


class LatencyReader:
    """Histograms count from the application's start, so it keeps the last few to subtract."""

    def __init__(self) -> None:
        self._past: deque[tuple[float, _Counts]] = deque()

    def __call__(self, source: Latency) -> tuple[LatencyReading, float]:
        """The reading and its age in seconds."""
        content, age_s = read_source(source)
        return self.interpret(source, content, time.monotonic() - age_s), age_s

    def interpret(self, source: Latency, content: bytes, written_s: float) -> LatencyReading:
        if not source.metric:
            return _of_quantile(_checked(only_number(content)))
        from dra_daemon.service.scrape import series

        counts: defaultdict[float, float] = defaultdict(float)
        for bucket in series(content, source.metric, "_bucket"):
            counts[_label(bucket.labels, "le")] += bucket.value
        if counts:
            self._remember(counts, written_s)
            (window, _), (recent, rate) = self._last(WINDOW_S), self._last(_RECENT_S)
            if max(counts.keys() - {math.inf}, default=0) < source.under:
                raise ValueError("its buckets end below `under`, so cannot show that it is met")
            share, stricter = source.quantile, 1 - _MISSES_AIMED_AT * (1 - source.quantile)
            return LatencyReading(
                _quantile(window, share),
                _quantile(recent, share),
                _quantile(recent, stricter),
                rate,
            )
        found = series(content, source.metric)
        values = [
            one.value
            for one in found
            if "quantile" not in one.labels or _label(one.labels, "quantile") == source.quantile
        ]
        if not values:
            which = f" for the quantile {source.quantile:g}" if found else ""
            raise ValueError(f"the page has no {source.metric}{which}")
        # Quantiles do not add up, so the slowest series counts. One without requests is NaN.
        seconds = max((_checked(value) for value in values if not math.isnan(value)), default=None)
        if totals := series(content, source.metric, "_count"):
            self._remember({math.inf: sum(one.value for one in totals)}, written_s)
            return _of_quantile(seconds, self._last(_RECENT_S)[1])
        return _of_quantile(seconds)

    def _remember(self, counts: _Counts, written_s: float) -> None:
        if math.inf not in counts or not all(0 <= count < math.inf for count in counts.values()):
            raise ValueError("its counts must be finite, and a histogram needs the bucket +Inf")
        past = self._past
        if past and (
            past[-1][1].keys() != counts.keys() or past[-1][1][math.inf] > counts[math.inf]
        ):
            past.clear()  # The application has restarted.
        # A file that has not been written again says nothing new.
        if not past or written_s > past[-1][0] + 0.01:
            past.append((written_s, counts))
        while len(past) > 2 and past[1][0] <= written_s - WINDOW_S:
            past.popleft()

    def _last(self, span_s: float) -> tuple[_Counts, float | None]:
        """The requests of about that span, and their rate."""
        *earlier, (end_s, end) = self._past
        if not earlier:
            return {}, None
        start_s, start = min(earlier, key=lambda entry: abs(end_s - entry[0] - span_s))
        counts = {bound: end[bound] - start[bound] for bound in end}
        return counts, counts[math.inf] / (end_s - start_s)


def _of_quantile(seconds: float | None, requests_per_s: float | None = None) -> LatencyReading:
    return LatencyReading(seconds, seconds, seconds and _MARGIN * seconds, requests_per_s)


def _quantile(counts: _Counts, quantile: float) -> float | None:
    """Linear within a bucket. Beyond the last bound, it is taken as twice that."""
    if not counts:
        return None
    rank, lower, below = quantile * counts[math.inf], 0.0, 0.0
    for bound, count in sorted(counts.items()):
        if count >= rank > 0:
            share = (rank - below) / (count - below)
            return 2 * lower if bound == math.inf else lower + (bound - lower) * share
        lower, below = max(bound, 0), count
    return None


def _label(labels: Mapping[str, str], name: str) -> float:
    try:
        return float(labels[name])
    except (KeyError, ValueError):
        raise ValueError(f"a series has no number in its label `{name}`") from None


def _checked(seconds: float) -> float:
    if not 0 <= seconds <= _LONGEST_LATENCY_S:
        raise ValueError(f"a latency must be from 0 to {_LONGEST_LATENCY_S:,.0f} seconds")
    return seconds
