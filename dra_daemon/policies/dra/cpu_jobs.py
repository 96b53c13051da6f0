"""A first job length from a few looks, for a queue that may soon grow out of sight.

While arrivals hold steady, busy CPUs = arrivals - job length × the queue's growth. That is a
straight line, and its slope needs no estimate of the arrivals.
"""

from statistics import correlation, linear_regression

from dra_daemon.arrays import Flags, Floats

_LOOKS = 40
_WINDOWS = (24, 12, 6, 4, 3)
"""The shorter ones serve after a change of load."""
_CHANCE = 0.0002
"""That unrelated points lie as close to a line as those accepted."""
_ERROR = 0.15
"""The largest standard error accepted, as a share of the job length."""


class FirstQueues:
    def __init__(self, pools: int) -> None:
        self._points: dict[int, list[tuple[float, float]]] = {row: [] for row in range(pools)}

    def follow(self, rows: Flags, busy: Floats, growth: Floats) -> dict[int, float]:
        """The job lengths that this look settles, by row."""
        found = {}
        for row in self._points.keys() & rows.nonzero()[0].tolist():
            points = self._points[row]
            points.append((float(busy[row]), float(growth[row])))
            fits = (_job_s(points[-size:]) for size in _WINDOWS if size <= len(points))
            if job_s := next(filter(None, fits), None):
                found[row] = job_s
            if job_s or len(points) == _LOOKS:
                del self._points[row]
        return found


def _job_s(points: list[tuple[float, float]]) -> float | None:
    busy, growth = zip(*points, strict=True)
    # Any two points lie on a line, and whole jobs can repeat one by chance.
    repeats_only = len(points) < 6 and len({round(cpus) for cpus in busy}) < 3
    if repeats_only or max(busy) - min(busy) < 0.5 or max(growth) == min(growth):
        return None
    freedom, fit = len(points) - 2, correlation(busy, growth)
    if fit >= 0.0 or 1.0 / fit**2 - 1.0 > min(_CHANCE ** (2 / freedom), _ERROR**2 * freedom):
        return None
    return -1.0 / linear_regression(busy, growth).slope
