"""A backend on a virtual clock, so that the real loop, guard and policies run in simulation."""

import math
import time
from bisect import insort
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Flags, Floats
from dra_daemon.backends.interface import (
    DEFAULT_WEIGHT,
    IDLE,
    Change,
    Holdings,
    Host,
    MemorySample,
    Sample,
    Wake,
    Write,
)
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.errors import PolicyKeyError
from dra_sim.kernel import Kernel
from dra_sim.layout import Layout, host_of, simulation_of
from dra_sim.ledger import Ledger
from dra_sim.scenario import Scenario, scenario_of
from dra_sim.settings import Fault, Faults, Kind, Settings
from dra_sim.workload import PRESSURE_TASKS, UNCONFINED_CPUS, Grant, Stretch, Watch

__all__ = ["Fault", "SimulatedBackend"]

PRESSURE_PAUSE_S = 0.5
_UNWATCHED = Watch()


class SimulatedBackend:
    """Without `scenario`, the first policy attached describes it. `state_dir` is never used.

    `faults` is asked about every write, and `on_write` sees the holdings after each.
    """

    def __init__(
        self,
        state_dir: Path | None = None,
        scenario: Scenario | None = None,
        *,
        first_sample_s: float = 0.0,
        faults: Faults | None = None,
        on_write: Callable[[Holdings], None] | None = None,
    ) -> None:
        self.step, self._first_sample_s = 0, first_sample_s
        self._scenario, self._faults, self._on_write = scenario, faults, on_write
        # Under `dra run` nobody reads a timeline, and the daemon's memory must stay flat.
        self._keeps_timeline = scenario is not None
        self._started = self._interrupted = self._host_changed = False
        self._agenda: list[tuple[float, Callable[[], object]]] = []
        self._stretches: list[Stretch] = []
        self._sampled_step = 0
        self._holdings: Holdings | None = None
        self._grant: Grant | None = None
        self._means: _Means

    def inspect(self, config: Config) -> Host:
        if not self._started:
            self._scenario = self._scenario or scenario_of("simulated", config)
            return host_of(config, self._scenario.model())
        for name, pool in config.pools.items():
            if name not in self.model.pools and not pool.optional:
                problem = "the running simulation has no such pool; restart dra to add it"
                raise PolicyKeyError(("pools", name), problem)
        return self._host(config)

    def attach(self, config: Config) -> Host:
        if not self._started:
            self._start(config)
        host = self._host(config)
        self._rows = [self._settings.rows[pool.name] for pool in host.pools]
        # A slice takes no copy, which matters at ten looks a second.
        everyone = self._rows == list(range(len(self.model.pools)))
        self._columns = slice(None) if everyone else self._rows
        self._measure_pools([pool.name for pool in host.pools])
        self._host_changed = False

        def forbidden(name: str, kind: Kind) -> bool:
            if name not in config.pools and name != OTHER:
                return True
            pool = config.pool(name)
            managed = {"cpus": pool.cpus, "weight": config.shares(name), "memory": pool.memory}
            return not (config.writes_to(name) and managed[kind])

        self._settings.restore(forbidden)
        self._changed()
        return host

    def now_s(self) -> float:
        return self.step / self._steps_per_s if self.step else 0.0

    @property
    def holdings(self) -> Holdings:
        if self._holdings is None:
            settings, rows = self._settings, self._rows
            self._holdings = Holdings(
                tuple([settings.cpus[row] for row in rows]),
                tuple([settings.memory_limit_bytes[row] for row in rows]),
                tuple([settings.weights[row] for row in rows]),
            )
        return self._holdings

    def sample(self) -> Sample:
        settings, columns, now_s = self._settings, self._columns, self.now_s()
        elapsed_steps, self._sampled_step = self.step - self._sampled_step, self.step
        if elapsed_steps:
            self._means = _means(self._stretches)
            self._stretches = []
            self.ledger.looks += self.step > self.ledger.first_step
        busy, waiting, stalled, refaults = self._means
        memory = None
        if levels := self.model.memory_levels():
            memory = MemorySample(
                levels.used_bytes[columns],
                levels.working_set_bytes[columns],
                levels.unreclaimable_bytes[columns],
                (self._zeros if refaults is None else refaults)[columns],
                (self._zeros if stalled is None else stalled)[columns],
            )
        busy, waiting = busy[columns], waiting[columns]
        if self._simulation.noise:
            busy, waiting = self._noisy(busy), self._noisy(waiting)
        if settings.gone:
            busy, waiting = busy * self._measured, waiting * self._measured
        failures, settings.failures, settings.has_news = tuple(settings.failures), [], False
        return Sample(
            now_s,
            self.model.wall_start_s + now_s,
            elapsed_steps / self._steps_per_s,
            self._measured,
            busy,
            waiting,
            self.holdings,
            memory,
            bool(settings.writes),
            frozenset(settings.shrinks),
            failures,
            (),
            self._host_changed,
        )

    def submit(self, change: Change) -> None:
        if self.step >= self.ledger.first_step:
            self.ledger.writes += len(change.writes) + len(change.shrinks)
        self._settings.submit(change, self.step)

    def wait(self, deadline_s: float, on_cpu_pressure: bool, on_memory_pressure: bool) -> Wake:
        settings, last_step = self._settings, self.model.steps
        due_step = max(self.step + 1, math.ceil(min(deadline_s * self._steps_per_s, 2**62) - 1e-6))
        while True:
            if self._interrupted:
                self._interrupted = False
                return Wake.INTERRUPT
            if self.step >= last_step:
                return Wake.END
            if settings.has_news or self._host_changed:
                return Wake.CHANGE
            steps, watch = min(due_step, last_step) - self.step, _UNWATCHED
            if (on_cpu_pressure or on_memory_pressure) and due_step > self.step + 1:
                # A trigger that is resting may fire on the step that ends its pause.
                rests = self._armed_from_step - (self.step + 1)
                armed = rests <= 0
                if not armed.all():
                    steps = min(steps, int(rests[~armed].min()))
                watch = Watch(
                    armed if on_cpu_pressure else None, armed if on_memory_pressure else None
                )
            stretch = self._advance(steps, watch)
            if self.step >= due_step:
                return Wake.TIMER
            if watch is not _UNWATCHED and (pressed := _pressed(stretch, watch)).any():
                pause_steps = round(PRESSURE_PAUSE_S * self._steps_per_s)
                self._armed_from_step[pressed] = self.step + pause_steps
                return Wake.PRESSURE

    def retake(self) -> None:
        """Nobody else writes to a simulated host."""

    def interrupt(self) -> None:
        self._interrupted = True

    def restore(self, keep_cpus: bool = False) -> None:
        def unsafe_unattended(pool: str, kind: Kind) -> bool:
            weight = self._settings.weights[self._settings.rows[pool]]
            return kind == "memory" or (kind == "weight" and weight == IDLE)

        if self._started:
            self._settings.restore(unsafe_unattended if keep_cpus else lambda *_: True)
            self._changed()

    def close(self) -> None:
        """There is nothing to release."""

    def at(self, time_s: float, action: Callable[[], object]) -> None:
        """Call `action` when the virtual clock reaches `time_s`."""
        insort(self._agenda, (time_s, action), key=lambda entry: entry[0])

    def vanish(self, pool: str) -> None:
        """Stop a pool. Its settings and its work are lost."""
        self._settings.gone.add(pool)
        self._reset(pool, frozenset())

    def reappear(self, pool: str) -> None:
        """Start it again, free to run anywhere, as a new cgroup is."""
        self._settings.gone.discard(pool)
        self._reset(pool, frozenset(cpu.id for cpu in self._layout.host.cpus))

    def overwrite(self, write: Write) -> None:
        """Change a setting behind dra's back."""
        self._settings.apply(write)

    def _start(self, config: Config) -> None:
        self._scenario = self._scenario or scenario_of("simulated", config)
        self.model = model = self._scenario.model()
        self._simulation = simulation = simulation_of(config)
        self._layout = layout = Layout(config, model)
        self.ledger = Ledger(
            config, model, layout.cpu.unit_size, layout.block_bytes, self._keeps_timeline
        )
        hindsight = config.policy == "static" or model.slots
        first = layout.first_holdings(self.ledger.prices if hindsight else None)
        self._settings = Settings(model, first, simulation.move_delay, self._faults, self._wrote)
        self._steps_per_s = 1 / model.step_s
        self._zeros = np.zeros(len(model.pools))
        self._means = self._zeros, self._zeros, None, None
        self._armed_from_step = np.zeros(len(model.pools), np.int64)
        self._settled_cpus = list(first.cpus)
        self._rng = Random(self._scenario.seed)
        self._started = True

    def _noisy(self, readings: Floats) -> Floats:
        errors = [self._rng.gauss(1, self._simulation.noise) for _ in readings]
        return readings * np.maximum(errors, 0.0)

    def _host(self, config: Config) -> Host:
        facts = {pool.name: pool for pool in self._layout.host.pools}
        names = dict.fromkeys([*config.pools, OTHER])
        present = tuple(facts[n] for n in names if n in facts and n not in self._settings.gone)
        first_sample_s = max(self._first_sample_s, self.model.step_s)
        return replace(self._layout.host, pools=present, first_sample_s=first_sample_s)

    def _measure_pools(self, names: list[str]) -> None:
        self._measured: Flags = np.array([name not in self._settings.gone for name in names], bool)

    def _reset(self, pool: str, cpus: frozenset[int]) -> None:
        self._settings.memory_limit_bytes[self._settings.rows[pool]] = None
        self._settings.cpus[self._settings.rows[pool]] = cpus
        self._settings.weights[self._settings.rows[pool]] = DEFAULT_WEIGHT
        self._measure_pools([self.model.pools[row] for row in self._rows])
        self._host_changed = True
        self._changed()

    def _changed(self) -> None:
        self._holdings = self._grant = None

    def _wrote(self, write: Write) -> None:
        self._changed()
        if self._on_write:
            self._on_write(self.holdings)

    def _settle(self) -> Grant:
        """Put the writes since the last step into effect. Only their net change counts."""
        settings = self._settings
        lists, limits = settings.cpus, settings.memory_limit_bytes
        self.ledger.allocate(self.step, lists, tuple([n or 0 for n in limits]))
        overlap = sum(map(len, lists)) > len(frozenset().union(*lists))
        self._grant = grant = Grant(
            np.array([len(cpus) or UNCONFINED_CPUS for cpus in lists], float),
            np.array([math.inf if limit is None else limit for limit in limits], float),
            kernel=Kernel(lists, settings.weights, self._rng) if overlap else None,
        )
        if self._simulation.cold_cache:
            pairs = zip(settings.cpus, self._settled_cpus, strict=True)
            arrived = np.minimum([len(now - before) for now, before in pairs], grant.cpus)
            self._settled_cpus = list(settings.cpus)
            lost_ratio = self._simulation.cold_cache / self.model.step_s
            return replace(grant, lost_cpus=arrived * lost_ratio)
        return grant

    def _advance(self, steps: int, watch: Watch) -> Stretch:
        settings, grant = self._settings, self._grant or self._settle()
        if settings.shrinks:
            grant = replace(grant, reclaim_to_bytes=settings.reclaim_to_bytes(self.step))
        if self._simulation.speed:
            time.sleep(self.model.step_s / self._simulation.speed)
        if settings.writes or settings.shrinks or self._simulation.speed:
            steps = 1
        if grant.lost_cpus is not None:
            steps = 1
        if self._agenda:
            steps = max(1, min(steps, round(self._agenda[0][0] * self._steps_per_s) - self.step))
        stretch = self.model.advance(steps, grant, watch)
        self.step += len(stretch.waiting)
        self._stretches.append(stretch)
        self.ledger.add_waiting(stretch.waiting)
        if settings.writes or settings.shrinks:
            settings.land(self.step)
        while self._agenda and round(self._agenda[0][0] * self._steps_per_s) <= self.step:
            self._agenda.pop(0)[1]()
        return stretch


_Means = tuple[Floats, Floats, Floats | None, Floats | None]


def _means(stretches: list[Stretch]) -> _Means:
    def mean(parts: list[Floats]) -> Floats:
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        result: Floats = rows[0] if len(rows) == 1 else np.add.reduce(rows) / len(rows)
        return result

    stalls = [s.memory_waiting for s in stretches if s.memory_waiting is not None]
    refaults = [s.refault_bytes_per_s for s in stretches if s.refault_bytes_per_s is not None]
    return (
        mean([stretch.cpu_busy for stretch in stretches]),
        mean([stretch.cpu_waiting for stretch in stretches]),
        mean(stalls) if stalls else None,
        mean(refaults) if refaults else None,
    )


def _pressed(stretch: Stretch, watch: Watch) -> Flags:
    pressed: Flags = stretch.cpu_waiting[-1] > PRESSURE_TASKS
    pressed &= False if watch.cpu is None else watch.cpu
    if watch.memory is not None and stretch.memory_waiting is not None:
        pressed |= (stretch.memory_waiting[-1] > PRESSURE_TASKS) & watch.memory
    return pressed
