"""A scenario made of this host's recorded history, to try a policy file on real load."""

import math
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Floats
from dra_daemon.config.load import load, locating
from dra_daemon.config.patterns import expanded
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.config.simulation import STEP_S, Simulation
from dra_daemon.errors import DraError
from dra_daemon.service.client import flush_history
from dra_daemon.service.history.format import (
    FOLDER,
    TIME_TYPE,
    UnknownFormatError,
    read_chunks,
    segments,
)
from dra_daemon.service.history.reader import Recording, read_history
from dra_daemon.service.text import format_clock, format_duration
from dra_sim.demand import ReadAhead, Series
from dra_sim.layout import Layout
from dra_sim.runnable import Runnable, best_fixed_split, row_steps
from dra_sim.scenario import Scenario
from dra_sim.workload import (
    Bounds,
    Grant,
    Prices,
    Split,
    Stretch,
    Watch,
    WorkloadModel,
)

DAY_S = 86400.0


def latest_history(state_dir: Path, runtime_dir: Path, span_s: float) -> Recording:
    """The last `span_s` that was recorded, however long ago that was."""
    flush_history(runtime_dir)
    return read_history(state_dir, since_s=_end_s(state_dir) - span_s)


def _end_s(state_dir: Path) -> float:
    for path in reversed(segments(state_dir / FOLDER)):
        with suppress(UnknownFormatError, FileNotFoundError):
            if times := [c.times for c in read_chunks(path, -math.inf, math.inf) if c.times]:
                return float(np.frombuffer(times[-1], TIME_TYPE)[-2])
    return -math.inf


def recorded_scenario(config_path: Path, seed: int, span_s: float = DAY_S) -> Scenario:
    policy_file = load(config_path)
    config = policy_file.config
    recording = latest_history(config.state_dir, config.runtime_dir, span_s)
    # A pattern's pools were recorded under their units' names.
    config = expanded(config, dict.fromkeys(recording.pools, ()))
    known = [name for name in config.pools if name in recording.pools]
    if not known:
        raise DraError(
            f"{config_path} names none of the recorded pools ({', '.join(recording.pools)}); "
            "keep their names in the policy that you try"
        )
    optional = {name for name, pool in config.pools.items() if pool.optional} - set(known)
    setting = recording.spans[-1].setting
    per_core = setting.cpus_per_unit if setting.host_cpus % setting.cpus_per_unit == 0 else 1
    config = replace(
        config,
        pools={name: pool for name, pool in config.pools.items() if name not in optional},
        simulation=config.simulation or Simulation(setting.host_cpus, threads_per_core=per_core),
    )
    recorded = _RecordedLoad(config, recording, seed)
    with locating(policy_file):
        Layout(config, Replay(recorded))
    note = _note(config, recording, recorded.steps * STEP_S)
    model = partial(Replay, recorded)
    return Scenario("recorded", config, model, note=note, sources=policy_file.files, seed=seed)


class _RecordedLoad:
    """Runnable tasks per step. Pools that the policy no longer lists fall into `other`."""

    def __init__(self, config: Config, recording: Recording, seed: int) -> None:
        self.pools = tuple(dict.fromkeys([*config.pools, *{OTHER} & {*recording.pools}]))
        self.wall_start_s = float(recording.time_s[0] - recording.elapsed_s[0])
        lengths = row_steps(recording)
        # Time when dra was down passes idle, so that schedules apply at the right hours.
        gaps_s = np.diff(recording.time_s, prepend=self.wall_start_s) - recording.elapsed_s
        gaps = np.round(np.where(gaps_s > 5, np.minimum(gaps_s, DAY_S), 0) / STEP_S)
        ends = (lengths + gaps.astype(np.int64)).cumsum()
        self.steps = int(ends[-1])

        runnable, rng = Runnable.of(recording), np.random.default_rng(seed)
        steps, tasks = [], []
        for column in range(len(recording.pools)):
            burst = np.round(runnable.burst_ratio[:, column] * lengths).astype(np.int64)
            burst_start = ends - lengths + rng.integers(0, lengths - burst + 1)
            lull, peak = runnable.lull_tasks[:, column], runnable.burst_tasks[:, column]
            changes = (ends - lengths, burst_start, burst_start + burst, ends)
            steps.append(np.column_stack(changes).ravel())
            tasks.append(np.column_stack((lull, peak, lull, lull * 0)).ravel())
        self._tasks = Series(steps, tasks)
        self._other_waiting = Series(
            [np.column_stack((ends - lengths, ends)).ravel()] * len(steps),
            [np.column_stack((own, own * 0)).ravel() for own in runnable.other_waiting.T],
        )
        homes = [name if name in self.pools else OTHER for name in recording.pools]
        merge = [[home == name for name in self.pools] for home in homes]
        self._merge: Floats = np.array(merge, float)

    def tasks(self, start: int, stop: int) -> Floats:
        return self._tasks.window(start, stop) @ self._merge

    def other_waiting(self, start: int, stop: int) -> Floats:
        """Waiting that no allocation removes."""
        return self._other_waiting.window(start, stop) @ self._merge


class Replay(WorkloadModel):
    def __init__(self, recorded: _RecordedLoad) -> None:
        self.pools, self.steps = recorded.pools, recorded.steps
        self.wall_start_s = recorded.wall_start_s
        self._recorded, self._step = recorded, 0
        self._tasks = ReadAhead(recorded.tasks)
        self._other_waiting = ReadAhead(recorded.other_waiting)

    def advance(self, steps: int, grant: Grant, watch: Watch) -> Stretch:
        tasks = self._tasks.rows(self._step, steps)
        busy = np.minimum(tasks, grant.cpus)
        if grant.kernel:
            # Load changes about once a second, so most steps repeat the one before.
            changes = np.diff(busy, axis=0, prepend=-1).any(axis=1)
            available = np.array([grant.kernel.available(row) for row in busy[changes].tolist()])
            busy = np.minimum(busy, available[changes.cumsum() - 1])
            waiting = np.where(tasks > busy, tasks - busy, grant.kernel.wakeup_waiting(busy))
        else:
            waiting = tasks - busy + self._other_waiting.rows(self._step, steps)
        ran = watch.steps_until_pressed(waiting)
        self._step += ran
        return Stretch(waiting[:ran], busy[:ran], waiting[:ran])

    def best_split(self, cpu: Bounds, memory: Bounds | None, prices: Prices) -> Split:
        tasks, weights = self._recorded.tasks(0, self.steps), prices.at(np.arange(self.steps))
        return Split(best_fixed_split(list(tasks.T), list(weights.T), cpu))


def _note(config: Config, recording: Recording, duration_s: float) -> str:
    weights = [
        config.pool(name if name in config.pools else OTHER).weight for name in recording.pools
    ]
    measured = recording.elapsed_s @ np.nan_to_num(recording.cpu_waiting) @ weights / duration_s
    new = [name for name in config.pools if name not in recording.pools]
    return (
        f"These are estimates, for CPUs only, from {format_duration(duration_s)} recorded up to "
        f"{format_clock(recording.time_s[-1], with_date=True)}. They are no verdict on dra: they "
        f"have not been checked against a real kernel, and understate a lasting shortage. "
        f"As recorded, weighted waiting was {measured:.3g}."
        + (f" Nothing is recorded for {', '.join(new)}, taken as idle." if new else "")
    )
