"""A report's story from recorded history. Whole-array estimates stand in for a replay."""

import socket
from collections.abc import Mapping
from itertools import compress
from pathlib import Path

import numpy as np

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.backends.interface import Cpu, Host, PoolFacts
from dra_daemon.config.load import load
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.control.limits import Limits
from dra_daemon.service.history.reader import Recording, Table
from dra_sim.recorded import latest_history
from dra_sim.report.story import Curve, Move, Outcome, Story
from dra_sim.runnable import Runnable, at_start, best_fixed_split, is_live, per_row
from dra_sim.workload import Bounds

_NOTE = (
    "Costs count waiting for CPUs and moving them. Estimates take each second's runnable tasks as "
    "given, so they understate a lasting shortage and know nothing of caches."
)


def story_of_history(config_path: Path, span_s: float) -> Story:
    config = load(config_path).config
    recording = latest_history(config.state_dir, config.runtime_dir, span_s)
    runnable, live = Runnable.of(recording), is_live(recording)[:, None]
    waiting, cpus = _filled(recording.cpu_waiting), _filled(recording.cpus)
    shares = recording.elapsed_s / recording.elapsed_s.sum()
    prices = _filled(recording.weight) * (cpus > 0) * shares[:, None]

    def cost(table: Floats) -> float:
        return float((table * prices).sum())

    def basis(measured: Flags) -> str:
        return (
            "measured" if measured.all() else "partly measured" if measured.any() else "estimated"
        )

    # A move falls somewhere inside its second, so half of it is charged to each allocation.
    would_wait = (runnable.waiting_on(cpus) + runnable.waiting_on(at_start(cpus))) / 2
    moves = [timed for timed in recording.events if timed.event.name == "move"]
    transfers = sum(_transfer_cost(config, timed.event.fields) for timed in moves)
    transfers /= recording.spans[-1].setting.cpus_per_unit * float(recording.elapsed_s.sum())
    present_name, without_dra = _without_dra(recording, runnable)
    fixed_cpus = _best_split(config, recording, runnable, prices)
    return Story(
        title=socket.gethostname(),
        note=_NOTE,
        dated=True,
        dry_run=not live[-1, 0],
        host_cpus=recording.spans[-1].setting.host_cpus,
        pools=recording.pools,
        weights=_filled(recording.weight)[-1],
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
        dra=Outcome("dra", cost(np.where(live, waiting, would_wait)) + transfers, basis(live)),
        present=Outcome(present_name, cost(np.where(live, without_dra, waiting)), basis(~live)),
        fixed=Outcome(
            "the best fixed split", cost(runnable.waiting_on(fixed_cpus.astype(float))), "estimated"
        ),
        fixed_cpus=tuple(fixed_cpus.tolist()),
    )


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


def _without_dra(recording: Recording, runnable: Runnable) -> tuple[str, Floats]:
    """The set-up last seen while dra was not live, and the waiting that it would give."""
    host_cpus = per_row(recording, [span.setting.host_cpus for span in recording.spans])
    watched = np.flatnonzero(~is_live(recording))
    if not len(watched):
        return "no split at all", runnable.waiting_unsplit(host_cpus)
    name = "the present set-up" if watched[-1] == len(host_cpus) - 1 else "the set-up before dra"
    allowed = _filled(recording.live_cpus)[watched[-1]]
    confined = (allowed > 0) & (allowed < host_cpus[watched[-1]])
    return name, np.where(
        confined, runnable.waiting_on(allowed), runnable.waiting_unsplit(host_cpus)
    )


def _best_split(config: Config, recording: Recording, runnable: Runnable, prices: Floats) -> Counts:
    """Within the policy's limits, over the pools that it still lists."""
    setting = recording.spans[-1].setting
    listed = [name in config.pools or name == OTHER for name in recording.pools]
    host = Host(
        tuple(Cpu(cpu, cpu // setting.cpus_per_unit) for cpu in range(setting.host_cpus)),
        0,
        tuple(PoolFacts(name) for name in compress(recording.pools, listed)),
    )
    limits = Limits.resolve(config, host).cpu
    per_unit = limits.placer.cpus_per_unit
    minimum, maximum = (
        np.ones(len(listed), np.int64),
        np.full(len(listed), len(limits.placer.units)),
    )
    minimum[listed], maximum[listed] = limits.minimum, limits.maximum
    ratio = runnable.burst_ratio
    tasks = np.concatenate((runnable.burst_tasks, runnable.lull_tasks))
    task_prices = np.concatenate((prices * ratio, prices * (1 - ratio)))
    bounds = Bounds(len(limits.placer.units), minimum, maximum, per_unit)
    return best_fixed_split(list(tasks.T), list(task_prices.T), bounds) * per_unit


def _latest_curves(recording: Recording) -> list[Curve]:
    for explanation in reversed(recording.explanations):
        curves = [
            Curve(worth.pool, market.resource, market.unit_size, worth.curve, worth.learned or 0.0)
            for market in explanation.markets
            for worth in market.pools
            if worth.curve
        ]
        if curves:
            return curves
    return []
