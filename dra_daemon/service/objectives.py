"""Latency objectives: each pool's weight is multiplied by an urgency that follows its latency."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from dra_daemon.config.schema import Latency
from dra_daemon.control.loop import Loop
from dra_daemon.events import Event
from dra_daemon.service.latency import LatencyReading
from dra_daemon.service.protocol import ObjectiveReport, ObjectiveState
from dra_daemon.service.tally import Tally
from dra_daemon.service.text import describe_objective

_LEAST_URGENCY, _MOST_URGENCY = 0.01, 1000.0
_RISE_GAIN, _FASTEST_RISE = 3.0, 2.0
_FALL_GAIN, _FASTEST_FALL = 0.08, 0.8
"""Each second, urgency is multiplied by (latency / objective) ** gain, within these bounds."""
_TAIL_TO_MEAN = 30.0
"""The slowest requests are taken to wait at most this many times as long as the mean."""
_WAITING_TASKS = _IN_USE = 0.1


def is_waiting_the_cause(
    excess_s: float, reading: LatencyReading, busy: float, waiting: float
) -> bool:
    """Whether the pool waits enough for CPUs and memory to explain so much latency."""
    if reading.requests_per_s:
        mean_wait_s = waiting / reading.requests_per_s  # Little's law
    else:
        # With no count of requests, assume the worst: that they never sleep.
        mean_wait_s = (reading.recent_s or 0) * waiting / max(busy + waiting, 1e-9)
    return _TAIL_TO_MEAN * mean_wait_s >= excess_s


def next_urgency(urgency: float, strain: float, is_cause: bool, holds_back: bool) -> float:
    """After one second. `strain` is the cautious latency over the objective."""
    if strain > 1 and is_cause:
        return min(urgency * min(strain**_RISE_GAIN, _FASTEST_RISE), _MOST_URGENCY)
    if strain > 1:
        return max(urgency * _FASTEST_FALL, min(urgency, 1))
    # Below 1, it falls only while that frees something: it must climb back when load returns.
    least = _LEAST_URGENCY if holds_back else min(urgency, 1)
    return max(urgency * max(strain**_FALL_GAIN, _FASTEST_FALL), least)


@dataclass
class _Objective:
    goal: Latency
    state: ObjectiveState = "no source"
    latency_s: float | None = None
    urgency: float = 1.0
    waiting: float = 0.0
    judged_s: float = 0.0
    met_s: float = 0.0


class Objectives:
    """For the loop's thread."""

    def __init__(self, readings: Callable[[], Mapping[str, LatencyReading]]) -> None:
        self._readings = readings
        self._objectives: dict[str, _Objective] = {}
        self.latencies_s: dict[str, float] = {}
        """Over the last few seconds."""

    def follow(self, loop: Loop, tally: Tally) -> list[Event]:
        """Once a second."""
        old, pools = self._objectives, loop.config.pools
        goals = {
            name: goal for name in tally.pools if name in pools and (goal := pools[name].latency)
        }
        if not (old or goals):
            return []
        self._objectives = {
            name: old[name] if name in old and old[name].goal == goal else _Objective(goal)
            for name, goal in goals.items()
        }
        readings, events = self._readings(), []
        for name, objective in self._objectives.items():
            before = objective.state
            _update(objective, readings.get(name), tally.pools.index(name), loop, tally)
            if event := _news(name, before, _report(objective)):
                events.append(event)
        loop.urgency = {name: objective.urgency for name, objective in self._objectives.items()}
        self.latencies_s = {name: one.recent_s for name, one in readings.items() if one.recent_s}
        return events

    def reports(self) -> dict[str, ObjectiveReport]:
        return {name: _report(objective) for name, objective in self._objectives.items()}


def _update(
    objective: _Objective, reading: LatencyReading | None, row: int, loop: Loop, tally: Tally
) -> None:
    busy, waiting = (float(means[row]) for means in tally.means)
    waiting += float(tally.memory.waiting[row]) if tally.memory else 0
    # Smoothed to about the span of the latency that it is held against.
    objective.waiting += (waiting - objective.waiting) / 3
    objective.latency_s = reading.window_s if reading else None
    if reading is None or reading.window_s is None:
        objective.state, objective.urgency = "no requests" if reading else "no source", 1.0
        return
    under_s, recent_s = objective.goal.under, reading.recent_s or 0
    cautious_s = reading.cautious_s or 0
    is_cause = is_waiting_the_cause(
        cautious_s - under_s, reading, busy, max(waiting, objective.waiting)
    )
    # Where dra changes nothing, as in a dry run, latency does not answer and urgency would run off.
    if not (loop.config.dry_run or loop.overrides.weights_only or loop.overrides.all_paused):
        holds_back = _holds_a_pool_back(row, loop, tally)
        urgency = next_urgency(objective.urgency, cautious_s / under_s, is_cause, holds_back)
        # What it gained while there was nothing left to take would only have to be unlearned.
        if urgency < objective.urgency or _can_gain(row, loop):
            objective.urgency = urgency
    objective.judged_s += tally.elapsed_s
    if reading.window_s <= under_s:
        objective.state = "met"
        objective.met_s += tally.elapsed_s
    elif recent_s > under_s or not objective.state.startswith("missed"):
        objective.state = "missed" if is_cause else "missed elsewhere"


def _can_gain(row: int, loop: Loop) -> bool:
    """Whether another pool uses something that it could still be made to give up."""
    assert loop.last
    seen = loop.last.seen
    others = np.arange(len(seen.weights)) != row
    return any(
        (others & (market.held > market.minimum) & (market.busy > _IN_USE)).any()
        for market in (seen.cpu, seen.fences, seen.memory)
        if market
    )


def _holds_a_pool_back(row: int, loop: Loop, tally: Tally) -> bool:
    """Whether another pool waits while it is kept off some of this one's CPUs."""
    assert loop.last
    cpus, waiting = loop.last.allocation.cpus, tally.means[1]
    return any(
        waiting[other] > _WAITING_TASKS and cpus[row] - own for other, own in enumerate(cpus)
    )


def _report(objective: _Objective) -> ObjectiveReport:
    return ObjectiveReport(
        objective.goal.quantile,
        float(objective.goal.under),
        objective.state,
        objective.latency_s,
        objective.urgency,
        objective.judged_s,
        objective.met_s,
    )


def _news(pool: str, before: ObjectiveState, report: ObjectiveReport) -> Event | None:
    message = f"{pool}: {describe_objective(report)}"
    if report.state != before and report.state.startswith("missed"):
        return Event("objective_missed", message, {"pool": pool, "state": report.state}, "warning")
    if report.state == "met" and before.startswith("missed"):
        return Event("objective_met", message, {"pool": pool})
    return None
