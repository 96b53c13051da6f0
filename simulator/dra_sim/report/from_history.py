"""A report's story from recorded history. It holds what was measured, and no estimate."""

import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from dra_daemon.arrays import Flags, Floats
from dra_daemon.config.load import load
from dra_daemon.config.schema import Config
from dra_daemon.service.history.reader import Recording, Table
from dra_daemon.service.protocol import MarketReport, TimedEvent
from dra_sim.recorded import latest_history
from dra_sim.report.story import Curve, Move, Objective, Outcome, Story
from dra_sim.runnable import is_live

_NOTE = "Here moves of memory are not charged. Different hours had different loads."


def story_of_history(config_path: Path, span_s: float) -> Story:
    config = load(config_path).config
    recording = latest_history(config.state_dir, config.runtime_dir, span_s)
    live = is_live(recording)
    moves = [timed for timed in recording.events if timed.event.name == "move"]
    sharing = recording.spans[-1].setting.shared
    return Story(
        title=socket.gethostname(),
        note=_NOTE,
        dated=True,
        dry_run=not live[-1],
        host_cpus=recording.spans[-1].setting.host_cpus,
        pools=recording.pools,
        weights=_filled(recording.weight)[-1],
        exclusive=tuple(name not in sharing for name in recording.pools),
        time_s=recording.time_s,
        elapsed_s=recording.elapsed_s,
        cpu_busy=recording.cpu_busy.astype(float),
        cpu_waiting=recording.cpu_waiting.astype(float),
        cpus=recording.cpus.astype(float),
        memory_limit_bytes=recording.memory_limit_bytes.astype(float),
        memory_working_set_bytes=recording.memory_working_set_bytes.astype(float),
        memory_waiting=recording.memory_waiting.astype(float),
        moves=[Move(timed.time_s, timed.event.message) for timed in moves],
        curves=_latest_curves(recording),
        outcomes=tuple(_measured(config, recording, live, moves)),
        objectives=tuple(_objectives(recording)),
    )


def _measured(
    config: Config, recording: Recording, live: Flags, moves: list[TimedEvent]
) -> Iterator[Outcome]:
    waiting = _filled(recording.cpu_waiting) + _filled(recording.memory_waiting)
    costs = (waiting * _filled(recording.weight)).sum(axis=1) * recording.elapsed_s
    rows = recording.time_s.searchsorted([timed.time_s for timed in moves]).clip(max=len(live) - 1)
    transfers = np.array([_transfer_cost(config, timed.event.fields) for timed in moves])
    np.add.at(costs, rows, transfers * live[rows] / recording.spans[-1].setting.cpus_per_unit)
    for name, when in (("dra", live), ("the host without dra", ~live)):
        if duration_s := float(recording.elapsed_s[when].sum()):
            yield Outcome(name, float(costs[when].sum()) / duration_s, "measured", duration_s)


def _objectives(recording: Recording) -> Iterator[Objective]:
    for column, pool in enumerate(recording.pools):
        known = np.isfinite(latency_s := recording.latency_s[:, column])
        if known.any():
            under_s = recording.latency_objective_s[known, column]
            met = np.average(latency_s[known] <= under_s, weights=recording.elapsed_s[known])
            yield Objective(pool, float(under_s[-1]), float(met))


def _filled(table: Table) -> Floats:
    return np.nan_to_num(table).astype(float)


def _transfer_cost(config: Config, move: Mapping[str, object]) -> float:
    if move["resource"] != "cpu":
        return 0.0
    ends = [config.pools.get(str(move[side])) for side in ("from", "to")]
    own = [pool.transfer_cost.cpu if pool else None for pool in ends]
    return sum(config.transfer_cost.cpu if cost is None else cost for cost in own) * int(
        str(move["units"])
    )


def _latest_curves(recording: Recording) -> list[Curve]:
    for explanation in reversed(recording.explanations):
        markets, fences = list(explanation.markets), explanation.fences
        if fences:
            markets.append(MarketReport("cpu", fences.unit_size, fences.pools))
        curves = [
            Curve(worth.pool, market.resource, market.unit_size, worth.curve, worth.learned or 0.0)
            for market in markets
            for worth in market.pools
            if worth.curve
        ]
        if curves:
            return curves
    return []
