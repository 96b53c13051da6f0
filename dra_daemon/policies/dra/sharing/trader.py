"""Where the fences should stand, and whether the idle class pays: the cheapest of the choices."""

import math

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.policies.dra.sharing.choices import Choices, choices_in, margins, tolls
from dra_daemon.policies.dra.sharing.outlook import Outlook
from dra_daemon.policies.dra.sharing.prior import Layout
from dra_daemon.policies.dra.sharing.shortage import Shortage
from dra_daemon.policies.dra.sharing.values import CONDITIONS, DISCOUNT, State, Values
from dra_daemon.policies.interface import (
    FenceMarket,
    FenceProposal,
    FiredRule,
    Model,
    Observation,
    Setup,
    Valuation,
)

_SPARE_OWED = 0.54
"""The lightest pools are promised half of the CPU that the others leave, and this has a margin."""
_SURCHARGE_RATE = 0.25
"""Per second. It takes tens of seconds to settle, and so hardly follows a burst."""
_STANDING_PRICE = 2.0
_OPTIMISM = 0.8
"""Harm is priced this many standard deviations below its estimate, so that a setting which is
little known, and looks nearly as good, gets tried."""


class FenceTrader:
    wake_on_pressure = False

    def __init__(self, setup: Setup) -> None:
        self._setup, self.next_look_s = setup, setup.interval_s
        self._values = Values(len(setup.pools))
        self._outlook = Outlook(len(setup.pools), setup.learning)
        self._shortage = Shortage()
        self._lesson: tuple[State, Floats] | None = None
        self._surcharge = 0.0
        """The logarithm of what the lightest pools' waiting is priced at, over their weight."""
        self._looks = 0
        self._seen: Observation | None = None

    def propose(self, seen: Observation) -> FenceProposal | None:
        market, self._seen = seen.fences, seen
        if market is None or market.tiers.max() < 1 or _is_calm(market, seen.weights):
            self._lesson = None
            return None
        layout = _layout(market)
        now = _state(market, layout)
        self._looks += 1
        self._outlook.add(now.demand)
        prices = self._shortage.prices(market.busy, market.waiting)
        # Only threads that always run show all the capacity that a fence leaves them.
        revealing = ~layout.lightest | (prices < _STANDING_PRICE)
        if self._setup.learning and self._lesson:
            self._values.learn(layout, *self._lesson, now.demand, seen.measured & revealing)
        self._lesson = (now, market.waiting) if market.in_force and seen.measured.all() else None
        if market.in_force:
            self._follow_spare(market, layout, seen)

        choices = choices_in(market, self._looks)
        costs = self._costs(layout, choices, prices, seen.weights)
        totals = costs.sum(axis=1)
        best = int((totals * seen.elapsed_s / (1 - DISCOUNT) + tolls(market, choices)).argmin())
        note = f"this should save {max(totals[0] - totals[best], 0):.2f} of weighted waiting"
        gain, harm = margins(market, choices, costs, 1)
        loss, relief = margins(market, choices, -costs, -1)
        return FenceProposal(
            choices.held[best],
            gain,
            loss,
            idle=market.can_idle & bool(choices.idle[best, 0]),
            harm=harm,
            relief=relief,
            note=note,
        )

    def explain(self) -> list[Valuation]:
        if self._seen is None or (market := self._seen.fences) is None:
            return []
        weights = self._seen.weights
        layout = _layout(market)
        now = _state(market, layout)
        value = self._values.of(layout, now)
        # Each row has the lightest pools' fence leave them one unit fewer.
        reaches = np.arange(market.units, -1, -1)[:, None]
        held = np.where(layout.lightest, reaches, now.held)
        waiting = self._values.of(layout, State(now.demand, held, now.idle)).waiting
        worth = -np.diff(waiting, axis=0) * weights
        worth = np.where(layout.lightest, -worth[::-1], worth)
        clear = market.units - int(market.held[layout.lightest].max(initial=0))
        progress = self._values.rules.progress(value.strengths)
        valuations = []
        for row in np.flatnonzero(market.held).tolist():
            own = min(int(market.held[row]) if layout.lightest[row] else clear, market.units)
            curve = worth[:, row].tolist()
            rules = zip(
                CONDITIONS, value.strengths.tolist(), self._values.rules.outputs[row], strict=True
            )
            valuations.append(
                Valuation(
                    self._setup.pools[row],
                    "cpu",
                    gain=curve[own] if own < market.units else 0.0,
                    loss=curve[own - 1] if own else 0.0,
                    curve=tuple(curve),
                    rules=tuple(FiredRule(c, s, math.exp(out)) for c, s, out in rules if s > 0),
                    progress=float(progress[row]) if market.tiers.max() > 0 else 1.0,
                    note=self._note(row, layout),
                )
            )
        return valuations

    def export_model(self, row: int) -> Model:
        return self._values.rules.export_model(row)

    def import_model(self, row: int, model: Model) -> None:
        self._values.rules.import_model(row, model)

    def _note(self, row: int, layout: Layout) -> str:
        if not layout.lightest[row] or self._surcharge < 0.05:
            return ""
        return (
            f"its waiting counts {math.exp(self._surcharge):.1f}× its weight, so that it gets half "
            "of the spare CPU"
        )

    def _follow_spare(self, market: FenceMarket, layout: Layout, seen: Observation) -> None:
        received = market.busy[layout.lightest].sum()
        spare = market.units - market.busy[market.held > 0].sum() + received
        wanted = np.minimum(market.busy + market.waiting, market.usable)[layout.lightest].sum()
        owed = min(_SPARE_OWED * spare, wanted)
        if (market.held == market.maximum)[layout.lightest].all():  # No price could get them more.
            owed = min(owed, received)
        step = (owed - received) / max(market.units / 2, 1) * min(seen.elapsed_s, 2.0)
        most = math.log(market.weights.max() / market.weights[layout.lightest].max())
        self._surcharge = min(max(self._surcharge + _SURCHARGE_RATE * step, 0.0), most)

    def _costs(self, layout: Layout, choices: Choices, prices: Floats, weights: Floats) -> Floats:
        """Each pool's weighted waiting under each choice, over the futures that may come."""
        telling = ~layout.lightest * layout.members.any(axis=1) / layout.units
        futures, chances = self._outlook.futures(telling)
        state = State(futures[:, None, :], choices.held.astype(float), choices.idle)
        value = self._values.of(layout, state)
        prices = np.maximum(prices, np.exp(self._surcharge * layout.lightest))
        crowding = value.waiting - value.shortage
        if self._setup.learning:
            harmed = int((crowding[0, 0] * weights * ~layout.lightest).argmax())
            doubt = self._values.rules.deviation(harmed, value.strengths)
            crowding *= np.exp(-_OPTIMISM * doubt[..., None] * ~layout.lightest)
        priced = (crowding + value.shortage * prices) * weights
        costs: Floats = np.tensordot(chances, priced, 1)
        return costs


def _is_calm(market: FenceMarket, weights: Floats) -> bool:
    """No fence is closed, and all the waiting there is would not pay for moving one."""
    opened = market.held.tolist() == market.maximum.tolist()
    return opened and bool(market.waiting @ weights < min(market.transfer_cost.tolist()))


def _layout(market: FenceMarket) -> Layout:
    weights = market.weights
    sharing = np.flatnonzero(market.held).tolist()
    keys = [(-weights[row], market.tiers[row], -market.held[row]) for row in sharing]
    columns = {key: column for column, key in enumerate(sorted(set(keys)))}
    members = np.zeros((len(weights), len(columns)))
    members[sharing, [columns[key] for key in keys]] = 1.0
    lightest = market.tiers == max(market.tiers.max(), 1)
    return Layout(market.units, members, market.usable.astype(float), lightest)


def _state(market: FenceMarket, layout: Layout) -> State:
    """Waiting shows unmet demand only in a pool that is held back. Elsewhere it is crowding."""
    held_back = layout.lightest | (market.held < market.maximum)
    demand = (market.busy + market.waiting * held_back) * (market.held > 0)
    return State(demand, market.held.astype(float), np.array([float(market.idle.any())]))
