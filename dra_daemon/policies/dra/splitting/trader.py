"""What each unit is worth to each pool: its price, times the chance that it is needed."""

import math

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.events import Resource
from dra_daemon.policies.dra.splitting.demand import QUEUE_TASKS, STILL, Demand
from dra_daemon.policies.dra.splitting.values import CONDITIONS, Need, Values, logistic
from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.interface import (
    FiredRule,
    Market,
    Model,
    Observation,
    Proposal,
    Setup,
    Valuation,
)

_QUICK_S, _ALERT_S = 0.1, 2.0
"""Looks are this quick, for this long after the last sign that a move could help."""
_NOTICEABLE_TASKS = 0.1
_ROOMY_RATIO = 0.5
"""While no pool waits or is busier than this, a move could gain nothing."""
_PAYBACK = 4.0
"""Worth is counted over so long that a waiting task of the lightest pool earns this many transfer
costs. A move takes two, so a lasting shortage is met at any transfer cost."""
_FELT_SPREAD = 0.6
"""The value is that of leaving the units be, but later looks will answer part of any surprise."""
_RELAPSE_CHANCE, _RELAPSE_S = 0.06, 15.0
"""That need jumps back to a level of about the last so many seconds. This places spare units."""
_LINGERING, _DRAINING_UNITS = 0.5, 1.25
"""Work added to a queue waits until it has drained. That should take this share of its age, but
no longer than these units would need."""


class SplitTrader:
    def __init__(self, setup: Setup, resource: Resource) -> None:
        self.next_look_s, self.wake_on_pressure = setup.interval_s, not setup.slots
        self._setup, self._resource = setup, resource
        self._step_s = setup.interval_s if setup.slots else min(_QUICK_S, setup.interval_s)
        units = setup.cpu_units if resource == "cpu" else setup.memory_units
        self._midpoints = np.arange(units + 1) + 0.5
        self._values = Values(len(setup.pools))
        self._needed_lately = np.zeros((len(setup.pools), units + 1))
        self._demand: Demand
        self._last: tuple[Market, Floats] | None = None
        self._lesson: tuple[Need, Counts] | None = None
        self._alert_until_s = self._valued_s = -math.inf

    def propose(self, seen: Observation) -> Proposal | None:
        market = seen.cpu if self._resource == "cpu" else seen.memory
        assert market
        if seen.woken and seen.elapsed_s < self._step_s / 2:
            # Waits are booked when they end, so a mean over an instant says nothing.
            self.next_look_s, self.wake_on_pressure = self._step_s, False
            return None
        self._follow(seen, market)
        demand, proposal = self._demand, None
        # Waiting that woke the loop is recent, and a mean over a long look dilutes it.
        dilution = max(seen.elapsed_s / self._step_s, 1.0) if seen.woken else 1.0
        pressed = demand.state.queue * dilution > _NOTICEABLE_TASKS
        if pressed.any() or (demand.state.tasks > _ROOMY_RATIO * market.held).any():
            need = self._learn(seen, market)
            share = min((seen.time_s - self._valued_s) / _RELAPSE_S, 1.0)
            proposal, self._valued_s = exchange(self._worth(need, share), market), seen.time_s
        else:
            self._lesson = None
        moved = proposal is not None and proposal.counts is not market.held
        if moved or (pressed & (demand.stillness < STILL) & (market.held < market.maximum)).any():
            self._alert_until_s = seen.time_s + _ALERT_S
        alert = seen.time_s < self._alert_until_s
        self.wake_on_pressure = not (alert or self._setup.slots)
        self.next_look_s = self._step_s if alert else self._setup.interval_s
        return proposal

    def explain(self) -> list[Valuation]:
        if self._last is None:
            return []
        market, values = self._last[0], self._values
        need = values.need(self._demand)
        worth, progress, valuations = self._worth(need), values.progress(need), []
        for row in np.flatnonzero(market.maximum).tolist():
            curve, held = worth[row].tolist(), int(market.held[row])
            outputs = np.exp(values.rules.outputs[row, :-1]).tolist()
            rules = map(FiredRule, CONDITIONS, need.strengths[row].tolist(), outputs)
            futile = bool(self._demand.futile[row] > self._demand.state.queue[row] + QUEUE_TASKS)
            valuations.append(
                Valuation(
                    self._setup.pools[row],
                    self._resource,
                    gain=curve[held],
                    loss=curve[max(held - 1, 0)],
                    curve=tuple(curve[:-1]),
                    rules=tuple(
                        sorted((r for r in rules if r.strength), key=lambda r: -r.strength)
                    ),
                    progress=float(progress[row]),
                    note=_FUTILE if futile else self._note(row, need),
                    can_use_more=not futile,
                )
            )
        return valuations

    def export_model(self, row: int) -> Model:
        return self._values.rules.export_model(row)

    def import_model(self, row: int, model: Model) -> None:
        self._values.import_model(row, model)

    def _follow(self, seen: Observation, market: Market) -> None:
        """A pool that was not measured is taken to be half as busy as before."""
        earlier = self._demand.state.use if self._last else 0.0
        busy = np.where(seen.measured, market.busy, earlier / 2)
        waiting = np.where(seen.measured, market.waiting, 0.0)
        if self._last is None:
            self._demand, self._valued_s = Demand(busy, waiting), seen.time_s
        self._demand.follow(busy, waiting, market.held, self._values.job_s, seen.elapsed_s)
        self._last = market, seen.weights

    def _learn(self, seen: Observation, market: Market) -> Need:
        demand, state = self._demand, self._demand.state
        need = self._values.need(demand)
        if self._setup.learning and self._lesson:
            # Moves take about a look to land, so what was held before the last one was in force.
            before, units = self._lesson
            rows = seen.measured & (demand.stillness < STILL) & (demand.futile < QUEUE_TASKS)
            self._values.learn(before, need, units.astype(float), state.queue, rows)
        self._lesson = (need, market.held) if seen.measured[market.maximum > 0].all() else None
        return need

    def _worth(self, need: Need, remembered: float = 0.0) -> Floats:
        """Of each pool's first unit, its second, and so on."""
        assert self._last
        margins = need.mean[:, None] - self._midpoints
        chances = logistic(margins / (_FELT_SPREAD * need.spread[:, None]))
        self._needed_lately += (chances - self._needed_lately) * remembered
        chances += _RELAPSE_CHANCE * (self._needed_lately - chances)
        # Whatever was learned, a unit that a waiting task would take at once saves that wait.
        state, weights = self._demand.state, self._last[1]
        taken = self._midpoints < (state.tasks - state.queue + 1)[:, None]
        least = (weights * (state.queue > QUEUE_TASKS))[:, None] * taken
        worth: Floats = np.maximum(self._prices(need)[:, None] * chances, least)
        return worth * self._payback_s()

    def _prices(self, need: Need) -> Floats:
        """The cost per second of each unit that a pool lacks."""
        assert self._last
        demand, weights = self._demand, self._last[1]
        ended = _LINGERING * demand.age_s / self._values.job_s
        tasks = need.pile_up + np.minimum(ended, demand.piled_up / _DRAINING_UNITS)
        if (still := demand.stillness > STILL).any():
            # A still queue does not show how urgent it is, so it yields to no lighter queue.
            rivals = (weights[:, None] >= weights) & (demand.state.queue > QUEUE_TASKS)
            tasks = np.where(still, (rivals * tasks).max(axis=1), tasks)
        prices: Floats = weights * tasks
        return prices

    def _payback_s(self) -> float:
        assert self._last
        market, weights = self._last
        trading = (market.maximum > 0) & (weights > 0)
        slowest_s = (market.transfer_cost[trading] / weights[trading]).max(initial=0.0)
        return self._step_s + _PAYBACK * float(slowest_s)

    def _note(self, row: int, need: Need) -> str:
        assert self._last
        weight, price = self._last[1][row], self._prices(need)[row]
        return (
            f"needs {max(need.mean[row], 0):.1f} ± {need.spread[row]:.1f} units; each that it "
            f"lacks costs weight {weight:.3g} × {price / (weight or 1):.1f} waiting tasks × "
            f"{self._payback_s():.2g} s"
        )


_FUTILE = (
    "waits while its CPUs are idle, so more would not help: "
    "look for pinned threads, or a backlog that is not CPU-bound"
)
