"""Recorded load as runnable tasks, so that it can be tried on other allocations.

History holds means, and no job lengths. So a second in which a nearly full pool waited is taken
as a burst of more tasks than CPUs, then a lull, sized to give back the recorded means. On any
allocation, the tasks beyond it wait. Waiting work does not pile up, as it would behind an open
queue, so every estimate understates a lasting shortage.

Where pools overlapped, the load is taken as steady. A pool's waiting tasks are then demand only if
it was fenced, or the host was full without the lighter pools. Otherwise they waited at wake-up,
which the model of the kernel adds back.
"""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.config.simulation import STEP_S
from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.interface import Market
from dra_daemon.service.history.reader import Recording, Table
from dra_sim.layout import even_split
from dra_sim.workload import Bounds

FULL_RATIO = 0.85


class Runnable(Struct, frozen=True):
    """Rows × pools, as in the recording."""

    burst_ratio: Floats
    """The share of the row that the burst takes, in whole steps."""
    burst_tasks: Floats
    lull_tasks: Floats
    other_waiting: Floats
    """Waiting beside idle CPUs, which no allocation would have removed."""

    @classmethod
    def of(cls, recording: Recording) -> "Runnable":
        busy, waiting, allowed = (
            np.nan_to_num(table).astype(float)
            for table in (recording.cpu_busy, recording.cpu_waiting, recording.live_cpus)
        )
        host_cpus = per_row(recording, [span.setting.host_cpus for span in recording.spans])
        idle = np.maximum(host_cpus - busy.sum(axis=1), 0.0)[:, None]
        # A pool that grew within a row did its waiting on the CPUs that it had before.
        reach = np.maximum(np.minimum(np.minimum(allowed, at_start(allowed)), busy + idle), busy)
        fullness = np.divide(busy, reach, out=np.zeros_like(busy), where=reach > 0)
        steps = row_steps(recording)[:, None]
        longest = np.minimum(np.round(fullness**2 * steps), np.floor(fullness * steps + 0.01))
        ratio = np.minimum(longest, np.round(waiting * steps)) / steps
        excess = np.divide(waiting, ratio, out=np.zeros_like(busy), where=ratio > 0)
        lull = np.divide(busy - ratio * reach, 1 - ratio, out=np.zeros_like(busy), where=ratio < 1)
        # Where dra was moving CPUs, this may be its own lag, which the alternatives do not share.
        other_waiting = np.where((ratio > 0) | is_live(recording)[:, None], 0.0, waiting)
        was_short = (allowed < allowed.max(axis=1, keepdims=True)) | (
            _busy_at_or_above(recording.weight, busy) > FULL_RATIO * host_cpus[:, None]
        )
        overlap = (allowed.sum(axis=1) > host_cpus)[:, None]
        return cls(
            ratio * ~overlap,
            reach + excess,
            np.where(overlap, busy + waiting * was_short, np.maximum(lull, 0.0)),
            other_waiting * ~overlap,
        )


def _busy_at_or_above(weights: Table, busy: Floats) -> Floats:
    """For each pool, the CPUs used by those of its weight or more."""
    return np.column_stack([(busy * (weights >= own[:, None])).sum(axis=1) for own in weights.T])


def best_fixed_split(tasks: list[Floats], prices: list[Floats], bounds: Bounds) -> Counts:
    """Per pool, `prices` is what one task waiting costs while `tasks` are runnable."""
    worth = []
    for own_tasks, own_prices in zip(tasks, prices, strict=True):
        units = np.minimum(own_tasks / bounds.unit_size, bounds.total)
        whole = units.astype(np.int64)
        fully = np.bincount(whole, own_prices, bounds.total + 2)[::-1].cumsum()[::-1][1:]
        worth.append(fully + np.bincount(whole, own_prices * (units - whole), bounds.total + 1))
    free = np.zeros(len(worth))
    market = Market(even_split(bounds), bounds.minimum, bounds.maximum, free, free, free)
    return exchange(np.array(worth), market).counts


def per_row(recording: Recording, by_span: list[int] | list[bool]) -> Floats:
    lengths = [span.rows.stop - span.rows.start for span in recording.spans]
    return np.repeat(np.array(by_span, dtype=float), lengths)


def is_live(recording: Recording) -> Flags:
    """The rows in which dra's split was in force. A pause keeps it so, unless it is a dry run."""
    live, paused = (
        per_row(recording, [span.setting.mode == mode for span in recording.spans]) > 0
        for mode in ("live", "paused")
    )
    differs = (recording.cpus > 0) & (recording.cpus != recording.live_cpus)
    in_force: Flags = live | (paused & ~differs.any(axis=1))
    return in_force


def at_start(at_end: Floats) -> Floats:
    """What held when each row began, from what held when it ended."""
    return np.concatenate((at_end[:1], at_end[:-1]))


def row_steps(recording: Recording) -> Counts:
    return np.maximum(np.round(recording.elapsed_s / STEP_S), 1).astype(np.int64)
