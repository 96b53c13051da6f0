"""What each CPU is worth to each pool: the learned chance that it is needed, times a price.

A look reads the queues, updates the estimate of demand, fires the rules, prices the pools and
trades. docs/learning.md explains each step.
"""

import math
import operator

import numpy as np
from msgspec.structs import astuple

from dra_daemon.arrays import Counts, Floats
from dra_daemon.policies.dra import cpu_model
from dra_daemon.policies.dra.cpu_curves import LEVELS, Curves
from dra_daemon.policies.dra.cpu_demand import PRIOR_JOB_S, Demand, Step
from dra_daemon.policies.dra.cpu_detectors import EXACT, STEP_S
from dra_daemon.policies.dra.cpu_peaks import Peaks
from dra_daemon.policies.dra.cpu_prices import Prices, Pricing
from dra_daemon.policies.dra.cpu_queues import Queues, Reading
from dra_daemon.policies.dra.cpu_rhythm import Rhythm
from dra_daemon.policies.dra.cpu_ties import Ties
from dra_daemon.policies.exchange import exchange_nearby
from dra_daemon.policies.interface import (
    FiredRule,
    Market,
    Model,
    Observation,
    Proposal,
    Setup,
    Valuation,
)

_ALERT_S = 2.0
"""Looks stay quick for this long after the last sign that a move could help."""
_SETTLED_S = 10.0
"""A queue that has been out of sight this long shows nothing new at a quick look."""
_UNCHANGED_TASKS = 0.2
_REVALUE_AFTER_S = 30.0
_LESSON_LOOKS, _LESSON_S = round(_ALERT_S / STEP_S), 60.0
"""A lesson fits in one alert, so that a burst is known to its rhythm before the next is due."""
_GOING_RATE_MEMORY_S = 0.25
_NEEDED_FROM = 0.5
"""A unit counts as needed once half of it would be used."""


class CpuTrader:
    def __init__(self, setup: Setup) -> None:
        pools = len(setup.pools)
        self.next_look_s = setup.interval_s
        self.wake_on_pressure = True
        self._setup = setup
        self._queues = Queues(pools)
        self._demand = Demand(pools, setup.cpu_units, setup.learning)
        self._curves = Curves(pools)
        self._peaks, self._ties = Peaks(pools), Ties(pools)
        self._rhythms = [Rhythm() for _ in range(pools)]
        self._first_beat_s = math.inf
        self._lesson: list[tuple[float, float, Floats, Step]] = []
        self._pricing: tuple[bytes, Pricing] | None = None
        self._going_rate = 0.0
        """What a CPU has lately been worth at the margin, per second."""
        self._alert_until_s = -math.inf
        self._has_been_short = False
        self._last: tuple[Observation, Reading, Prices] | None = None

    def propose(self, seen: Observation) -> Proposal | None:
        if seen.woken and seen.elapsed_s < 0.4 * STEP_S:
            # Waits are booked when they end, so a mean over an instant says nothing.
            self._alert_until_s = seen.time_s + STEP_S
            self._plan_next_look(seen.time_s)
            return None
        if self._is_unchanged(seen):
            self._plan_next_look(seen.time_s)
            return None
        cpu, demand, time_s = seen.cpu, self._demand, seen.time_s
        unknown = ~seen.measured
        busy, waiting = cpu.busy, cpu.waiting
        if np.count_nonzero(unknown):
            busy = np.where(unknown, np.minimum(demand.level, 0.99 * cpu.held), busy)
            waiting = np.where(unknown, 0.0, waiting)
        now = self._queues.read(seen, busy, waiting, demand.job_s)
        step = demand.follow(now, cpu.held, seen.elapsed_s, unknown)
        if self._setup.learning and self._last:
            self._learn(time_s, max(time_s - self._last[0].time_s, 1e-3), step)
        burst_is_due = time_s >= self._first_beat_s
        level = demand.level + demand.forecast.shift
        if burst_is_due:
            self._anticipate(time_s, level)
        pricing = self._current_pricing(seen, now)
        self._curves.fire(level, pricing.spread_ratio)
        priced = pricing.prices(cpu, now, demand, level, self._going_rate)
        cover = self._peaks.follow(time_s, now, cpu)
        proposal = self._trade(priced, cpu, seen.elapsed_s, cover)
        if self._setup.learning and proposal.counts is cpu.held:
            counts = self._ties.trial(cpu, now, priced.per_s, demand.job_evidence)
            proposal = Proposal(counts, proposal.gain, proposal.loss)
        if not self._has_been_short:
            # The split that dra found stays until it has failed a pool.
            self._has_been_short = bool(np.count_nonzero(now.pressed | (busy > cpu.held)))
            if not self._has_been_short:
                proposal = Proposal(cpu.held, proposal.gain, proposal.loss)

        if burst_is_due or proposal.counts is not cpu.held or self._could_help(cpu, now):
            self._alert_until_s = time_s + _ALERT_S
        elif seen.woken and self._queues.may_be_starting(seen, now):
            # The trigger now rests for half a second, so it cannot confirm this.
            self._alert_until_s = time_s + STEP_S
        self._last = seen, now, priced
        self._plan_next_look(time_s)
        return proposal

    def _could_help(self, cpu: Market, now: Reading) -> bool:
        if not np.count_nonzero(now.pressed):
            return False
        unsettled = self._demand.hidden_s < _SETTLED_S
        return bool(np.count_nonzero(now.pressed & unsettled & (cpu.held < cpu.maximum)))

    def _is_unchanged(self, seen: Observation) -> bool:
        """Most looks at a calm host end here."""
        if self._last is None or seen.woken or not self.wake_on_pressure:
            return False
        before = self._last[0]
        if seen.time_s >= min(before.time_s + _REVALUE_AFTER_S, self._first_beat_s):
            return False
        # In plain Python, as numpy's code is cold after a second's sleep.
        busy = seen.cpu.busy.tolist()
        if any(
            0 < held < use + EXACT for held, use in zip(seen.cpu.held.tolist(), busy, strict=True)
        ):
            # However small the step to a full pool, any amount of work may be behind it.
            return False
        tasks = map(operator.add, busy, seen.cpu.waiting.tolist())
        change = max(map(abs, map(operator.sub, tasks, self._queues.tasks.tolist())))
        return change <= _UNCHANGED_TASKS and all(
            new is old or new.tobytes() == old.tobytes()
            for new, old in zip(_terms(seen), _terms(before), strict=True)
        )

    def _current_pricing(self, seen: Observation, now: Reading) -> Pricing:
        job_s = self._demand.job_s
        if np.count_nonzero(now.standing):
            # Busy threads have no job length, so they rank by weight alone.
            job_s = np.where(now.standing, PRIOR_JOB_S, job_s)
        inputs = seen.weights, seen.cpu.transfer_cost, job_s
        key = b"".join(map(np.ndarray.tobytes, inputs))
        if self._pricing is None or self._pricing[0] != key:
            self._pricing = key, Pricing(*inputs)
        return self._pricing[1]

    def _plan_next_look(self, time_s: float) -> None:
        self.wake_on_pressure = time_s >= self._alert_until_s
        wanted_s = self._first_beat_s - time_s if self.wake_on_pressure else STEP_S
        self.next_look_s = min(max(wanted_s, STEP_S), self._setup.interval_s)

    def _rates(self, priced: Prices, units: Counts) -> Floats:
        """What each of these units, counted from 1, saves its pool per second."""
        margins = units - (priced.need + _NEEDED_FROM)[:, None]
        chances = self._curves.chance(margins)
        if priced.certain is not None:
            chances = np.where(priced.certain[:, None], margins < 0.0, chances)
        return priced.per_s[:, None] * chances

    def _trade(
        self, priced: Prices, cpu: Market, elapsed_s: float, cover: Counts | None
    ) -> Proposal:
        reach, most_saved = 8, priced.most_saved[:, None]
        while True:
            units = cpu.held[:, None] + np.arange(1 - reach, 1 + reach)
            rates = self._rates(priced, units)
            advantage = rates - self._going_rate
            later = advantage * priced.horizon_s[:, None]
            worth = advantage * STEP_S + later * most_saved / (np.abs(later) + most_saved)
            if cover is not None:
                # These units outbid all others, so that each peak finds them in place.
                worth[units <= cover[:, None]] = np.abs(worth).max() + 3.0 * most_saved.max()
            change = exchange_nearby(worth, cpu)
            moved = np.count_nonzero(change)
            if not moved or not np.count_nonzero(np.abs(change) == reach):
                break
            reach *= 4
        gain, loss = rates[:, reach], rates[:, reach - 1]
        bid = max(gain[cpu.held < cpu.maximum].tolist(), default=0.0)
        ask = min(loss[cpu.held > cpu.minimum].tolist(), default=0.0)
        margin = 0.54 * bid + 0.36 * ask
        self._going_rate += (margin - self._going_rate) * min(elapsed_s / _GOING_RATE_MEMORY_S, 1)
        return Proposal(cpu.held + change if moved else cpu.held, gain, loss)

    def _learn(self, time_s: float, since_s: float, step: Step) -> None:
        """In batches, which costs a fraction of learning at every look."""
        self._lesson.append((time_s, since_s, self._demand.level, step))
        if len(self._lesson) < _LESSON_LOOKS and time_s - self._lesson[0][0] < _LESSON_S:
            return
        times_s, gaps_s, levels, taken = zip(*self._lesson, strict=True)
        self._lesson = []
        steps = Step(*map(np.array, zip(*map(astuple, taken), strict=True)))
        self._demand.learn(steps)
        # A look stands for all the time since the last, but a burst only for its own step.
        gaps = np.minimum(gaps_s, _REVALUE_AFTER_S)[:, None]
        weights = np.where(steps.span_s > 1.5 * STEP_S, gaps, steps.span_s) / STEP_S
        self._curves.learn(*steps.missed_by(), weights * ~steps.misleading)
        arrivals = steps.arrivals.T.tolist()
        for rhythm, its_levels, its_arrivals in zip(
            self._rhythms, np.array(levels).T.tolist(), arrivals, strict=True
        ):
            rhythm.follow(zip(times_s, gaps_s, its_levels, its_arrivals, strict=True))
        self._find_first_beat()

    def _anticipate(self, time_s: float, level: Floats) -> None:
        """Raise the level of each pool whose burst is due within the next step."""
        for row, rhythm in enumerate(self._rhythms):
            if rhythm.beat and time_s > rhythm.beat.latest_s + 1.5 * STEP_S:
                rhythm.beat = None
            elif rhythm.beat and time_s >= rhythm.beat.earliest_s - 1.5 * STEP_S:
                level[row] = max(level[row], 0.85 * rhythm.height)
        self._find_first_beat()

    def _find_first_beat(self) -> None:
        beats_s = [rhythm.beat.earliest_s for rhythm in self._rhythms if rhythm.beat]
        self._first_beat_s = min(beats_s, default=math.inf) - 2.5 * STEP_S

    def explain(self) -> list[Valuation]:
        if self._last is None:
            return []
        seen, now, priced = self._last
        rates = self._rates(priced, np.arange(1, self._setup.cpu_units + 2)[None, :])
        progress = np.where(now.standing, 1.0, self._curves.progress())
        return [
            Valuation(
                pool,
                "cpu",
                gain=float(rates[row, held]),
                loss=float(rates[row, max(held - 1, 0)]),
                curve=tuple(rates[row, :-1].tolist()),
                rules=self._fired_rules(row, held, priced),
                progress=float(progress[row]),
                note=self._note(row, seen.cpu, now),
                can_use_more=not self._waits_beside_idle_cpus(row, seen.cpu),
            )
            for row, (pool, held) in enumerate(zip(self._setup.pools, seen.cpu.held, strict=True))
            if seen.cpu.maximum[row]
        ]

    def _fired_rules(self, row: int, held: int, priced: Prices) -> tuple[FiredRule, ...]:
        """Their outputs, weighted by strength, add up to the gain."""
        if priced.certain is not None and priced.certain[row]:
            gain = float(priced.per_s[row] * (priced.need[row] > held))
            return (FiredRule(f"{priced.need[row]:.0f} threads are always busy", 1.0, gain),)
        chances = self._curves.rule_chances(row, held + 1 - _NEEDED_FROM - priced.need[row])
        return tuple(
            FiredRule(f"demand is about {level}", float(strength), float(output))
            for level, strength, output in zip(
                LEVELS, self._curves.fired[row], chances * priced.per_s[row], strict=True
            )
            if strength > 0
        )

    def _waits_beside_idle_cpus(self, row: int, cpu: Market) -> bool:
        return math.isfinite(self._queues.ceilings.use[row]) and bool(cpu.waiting[row] > 0.1)

    def _note(self, row: int, cpu: Market, now: Reading) -> str:
        if self._waits_beside_idle_cpus(row, cpu):
            return (
                "waits while its CPUs are idle, so more would not help: "
                "look for pinned threads, or a backlog that is not CPU-bound"
            )
        if now.standing[row]:
            return "runs a steady number of busy threads, so a CPU for each is worth its weight"
        notes = []
        if now.hiding[row]:
            notes.append("every thread is in use, so the queue may be longer than it looks")
        if self._demand.job_evidence[row] >= 1:
            notes.append(f"a waiting task is about {self._demand.job_s[row]:.3f} s of work")
        if beat := self._rhythms[row].beat:
            notes.append(f"bursts every {beat.period_s:.0f} s")
        return "; ".join(notes)

    def export_model(self, row: int) -> Model:
        return cpu_model.export_model(row, self._demand, self._curves)

    def import_model(self, row: int, model: Model) -> None:
        cpu_model.import_model(row, model, self._demand, self._curves)


def _terms(seen: Observation) -> tuple[Counts | Floats, ...]:
    """Everything but load that a trade depends on."""
    cpu = seen.cpu
    return cpu.held, cpu.minimum, cpu.maximum, cpu.transfer_cost, seen.weights
