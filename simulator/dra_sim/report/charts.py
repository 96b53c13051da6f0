"""The report's pictures, as SVG. No pool name is drawn, so none can be read as markup."""

import io
from datetime import datetime

import numpy as np
from matplotlib import dates, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dra_daemon.arrays import Floats
from dra_daemon.units import GIB
from dra_sim.report.story import Curve, Story

_BINS = 360
_USED, _WAITING, _GIVEN = "#7aa6d6", "#e0703a", "#1c2733"
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "legend.frameon": False,
}


class Charts:
    def __init__(self, story: Story) -> None:
        self._story = story
        start_s = float(
            (story.time_s - story.elapsed_s).min(initial=story.time_s.max(initial=1) - 1)
        )
        span_s = float(story.time_s.max(initial=1)) - start_s
        # Bins shorter than two rows would leave holes where dra was in fact running.
        longest_row_s = np.quantile(story.elapsed_s, 0.99) if len(story.elapsed_s) else 1.0
        bins = int(np.clip(span_s / (1.5 * longest_row_s + 1e-9), 1, _BINS))
        self._edges_s = np.linspace(start_s, start_s + span_s, bins + 1)
        middles_s = story.time_s - story.elapsed_s / 2
        self._bin = np.clip(self._edges_s.searchsorted(middles_s) - 1, 0, bins - 1)
        self._edges = self._edges_s / 60
        if story.dated:
            self._edges = dates.date2num([datetime.fromtimestamp(edge) for edge in self._edges_s])  # type: ignore[no-untyped-call]

    def pool(self, pool: int, curves: list[Curve]) -> str:
        """A row per resource: demand against allocation, and beside it the value function."""
        story = self._story
        has_memory = bool(np.isfinite(story.memory_limit_bytes[:, pool]).any())
        with rc_context(_STYLE):  # type: ignore[arg-type]
            figure, rows = _figure(1 + has_memory, (4, 1))
            busy, waiting = (
                self._means(story.cpu_busy[:, pool]),
                self._means(story.cpu_waiting[:, pool]),
            )
            if not story.exclusive[pool]:
                self._heavier_pools(rows[0][0], pool)
            self._demand(rows[0][0], "CPUs", busy, self._means(story.cpus[:, pool]), busy + waiting)
            if has_memory:
                used = self._means(story.memory_working_set_bytes[:, pool]) / GIB
                limit = self._means(story.memory_limit_bytes[:, pool]) / GIB
                stalled = self._means(story.memory_waiting[:, pool]) > 0.05
                self._demand(rows[1][0], "Memory, GiB", used, limit, np.where(stalled, limit, used))
            for (_, axes), resource in zip(rows, ("cpu", "memory"), strict=False):
                _draw_curve(axes, next((one for one in curves if one.resource == resource), None))
            return _svg(figure)

    def host(self) -> str:
        story = self._story
        waiting = np.nan_to_num(story.cpu_waiting) + np.nan_to_num(story.memory_waiting)
        moves, _ = np.histogram([move.time_s for move in story.moves], self._edges_s)
        series = {
            "Weighted waiting, tasks": (self._means(waiting @ story.weights), _WAITING),
            "Moves a minute": (moves / np.diff(self._edges_s) * 60, _GIVEN),
        }
        with rc_context(_STYLE):  # type: ignore[arg-type]
            figure, [row] = _figure(1, (1, 1))
            for axes, (title, (values, colour)) in zip(row, series.items(), strict=True):
                axes.stairs(values, self._edges, fill=True, color=colour)
                self._finish(axes, title)
            return _svg(figure)

    def _heavier_pools(self, axes: Axes, pool: int) -> None:
        """What they leave of the host, so that a fence shows how it follows them."""
        story = self._story
        heavier = (story.weights > story.weights[pool]) & ~np.array(story.exclusive)
        if heavier.any():
            left = story.host_cpus - self._means(np.nansum(story.cpu_busy[:, heavier], axis=1))
            middles = (self._edges[:-1] + self._edges[1:]) / 2
            axes.plot(middles, left, ":", color=_GIVEN, label="not used by heavier pools")

    def _demand(self, axes: Axes, title: str, used: Floats, given: Floats, wanted: Floats) -> None:
        axes.stairs(wanted, self._edges, fill=True, color=_WAITING, label="waiting")
        axes.stairs(used, self._edges, fill=True, color=_USED, label="in use")
        label = "would be allowed" if self._story.dry_run else "allowed"
        axes.stairs(given, self._edges, baseline=None, color=_GIVEN, label=label)
        axes.use_sticky_edges = False
        # A long queue would flatten everything else.
        axes.set_ylim(top=min(axes.get_ylim()[1], 3 * np.nanmax([*given, *used, 0.5])))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=4, borderpad=0)
        self._finish(axes, title)

    def _finish(self, axes: Axes, title: str) -> None:
        axes.set(xlim=(self._edges[0], self._edges[-1]), title=title)
        axes.set_ylim(bottom=0)
        if self._story.dated:
            locator = dates.AutoDateLocator(minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=False))  # type: ignore[no-untyped-call]
        else:
            axes.xaxis.set_major_formatter("{x:g} min")

    def _means(self, column: Floats) -> Floats:
        """Per bin; NaN where nothing was recorded."""
        bins, weights = len(self._edges) - 1, self._story.elapsed_s * np.isfinite(column)
        seconds = np.bincount(self._bin, weights, bins)
        sums = np.bincount(self._bin, np.nan_to_num(column) * weights, bins)
        means: Floats = np.divide(sums, seconds, out=np.full(bins, np.nan), where=seconds > 0)
        return means


def _draw_curve(axes: Axes, curve: Curve | None) -> None:
    if curve is None:
        axes.set_axis_off()
        return
    is_cpu = curve.resource == "cpu"
    edges = np.arange(len(curve.worth) + 1) * curve.unit_size / (1 if is_cpu else GIB)
    axes.stairs(np.nan_to_num(curve.worth), edges, fill=True, color=_USED)
    noun = "CPU" if is_cpu else "block"
    axes.set(title=f"Worth of each {noun} ({curve.learned_ratio:.0%} learned)", xlim=(0, edges[-1]))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=is_cpu))
    axes.yaxis.set_major_locator(MaxNLocator(3))


def _figure(rows: int, widths: tuple[int, int]) -> tuple[Figure, list[list[Axes]]]:
    height = 1.75 * rows
    figure = Figure(figsize=(11, height))
    margins = {"left": 0.045, "right": 0.97, "top": 1 - 0.3 / height, "bottom": 0.3 / height}
    spacing = {"width_ratios": widths, "wspace": 0.13, "hspace": 0.55}
    return figure, figure.subplots(rows, 2, squeeze=False, gridspec_kw=margins | spacing).tolist()


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
