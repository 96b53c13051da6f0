"""Where the fences should stand, and whether the idle class pays: the cheapest of the choices."""

import math

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Counts, Floats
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

_MOST_POSITIONS = 24
"""Of one fence at one look. On a larger host they are spread out, but for the nearest."""
_SPARE_OWED = 0.54
"""The lightest pools are promised half of the CPU that the others leave, and this has a margin."""
_SURCHARGE_RATE = 0.25
"""Per second. It settles in half a minute, and hardly follows a burst."""
_MOST_CREDIT = 0.4
"""What they got beyond their half while the host was quiet pays for a burst of a few seconds."""
_STANDING_PRICE = 2.0
_TRIAL_EVERY, _TRIAL_UNTIL, _TRIAL_RISK = 6, 0.85, 0.2
"""A fence that has stood for so many looks is tried one unit away for one look, until its rules
are this well learned, and only where that should cost under this share of the harm in doubt."""


class _Choices(Struct, frozen=True):
    """One row a choice. The first changes nothing."""

    held: Counts
    idle: Floats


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
        self._looks = self._still_looks = 0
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

        choices = _choices(market, layout, self._looks)
        costs = self._costs(layout, choices, prices) * seen.weights
        totals = costs.sum(axis=1)
        best = int((totals * seen.elapsed_s / (1 - DISCOUNT) + _tolls(market, choices)).argmin())
        note = f"this should save {max(totals[0] - totals[best], 0):.2f} of weighted waiting"
        self._still_looks = 0 if best else self._still_looks + 1
        if revealing.all() and (trial := self._trial(market, layout, choices, totals)):
            best, note = trial, "a trial of one look, to learn what it changes"
        gain, harm = _margins(market, choices, costs, 1)
        loss, relief = _margins(market, choices, -costs, -1)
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
        self._surcharge = min(max(self._surcharge + _SURCHARGE_RATE * step, -_MOST_CREDIT), most)

    def _costs(self, layout: Layout, choices: _Choices, prices: Floats) -> Floats:
        """Each pool's waiting under each choice, over the futures that may come."""
        telling = ~layout.lightest * layout.members.any(axis=1) / layout.units
        futures, chances = self._outlook.futures(telling)
        state = State(futures[:, None, :], choices.held.astype(float), choices.idle)
        value = self._values.of(layout, state)
        prices = np.maximum(prices, np.exp(self._surcharge * layout.lightest))
        priced = value.waiting + value.shortage * (prices - 1)
        costs: Floats = np.tensordot(chances, priced, 1)
        return costs

    def _trial(self, market: FenceMarket, layout: Layout, choices: _Choices, totals: Floats) -> int:
        """The choice to try, or 0."""
        if self._still_looks < _TRIAL_EVERY or not (self._setup.learning and self._lesson):
            return 0
        self._still_looks = 0
        value = self._values.of(layout, self._lesson[0])
        harmed = int((value.slope * ~layout.lightest).argmax())
        settled = self._values.rules.progress(value.strengths)[harmed] >= _TRIAL_UNTIL
        harm = value.slope[harmed] * market.weights[harmed]
        if settled or harm < 1:
            return 0
        steps = np.abs(choices.held - market.held)
        near = (steps.max(axis=1) == 1) & (choices.idle[:, 0] == choices.idle[0, 0])
        near &= ~steps[:, ~layout.lightest].any(axis=1) & (totals < totals[0] + _TRIAL_RISK * harm)
        options = np.flatnonzero(near)
        return int(options[self._looks % len(options)]) if len(options) else 0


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


def _choices(market: FenceMarket, layout: Layout, look: int) -> _Choices:
    """Every position of the lightest fence, in either class, and of one other fence in turn."""
    idle_now = bool(market.idle.any())
    *middle, last = np.unique(market.tiers[market.tiers > 0]).tolist()
    held, idle = [market.held[None], market.maximum[None]], [idle_now, idle_now]
    for kind in {idle_now, bool(market.can_idle.any()) and not idle_now}:
        held.append(_positions(market, last))
        idle += [kind] * len(held[-1])
    if middle:
        held.append(_positions(market, middle[look % len(middle)]))
        idle += [idle_now] * len(held[-1])
    return _Choices(np.concatenate(held), np.array(idle, float)[:, None])


def _positions(market: FenceMarket, tier: int) -> Counts:
    """A fence cannot open past a heavier one, and takes the lighter ones with it as it closes."""
    own, lighter = market.tiers == tier, market.tiers > tier
    heavier = market.held[(market.tiers >= 0) & (market.tiers < tier)]
    now, least = int(market.held[own][0]), int(market.minimum[own | lighter].max())
    most = int(heavier.min(initial=market.maximum[own][0]))
    stride = 1 + (most - least) // _MOST_POSITIONS
    places = {*range(most, least, -stride), least, max(now - 1, least), now, min(now + 1, most)}
    reach = np.array(sorted(places))[:, None]
    return np.where(own, reach, np.where(lighter, np.minimum(reach, market.held), market.held))


def _tolls(market: FenceMarket, choices: _Choices) -> Floats:
    """A unit that crosses a fence has two ends. A change of class counts as half the host."""
    per_unit = market.transfer_cost + market.transfer_cost[market.held > 0].min()
    tolls: Floats = (np.abs(choices.held - market.held) * per_unit).max(axis=1)
    tolls += (choices.idle[:, 0] != choices.idle[0, 0]) * per_unit.max() * 2
    # Opening fully is free, and wins a tie, so that no fence outlasts its reason.
    tolls[1] = -0.01 * per_unit.max() if (choices.held[1] != market.held).any() else np.inf
    return tolls


def _margins(
    market: FenceMarket, choices: _Choices, costs: Floats, step: int
) -> tuple[Floats, Floats]:
    """What each pool saves as its fence moves by `step`, and what that costs the others."""
    moved = (choices.held - market.held == step) & (choices.idle == choices.idle[0])
    alone = moved & (np.abs(choices.held - market.held).max(axis=1, keepdims=True) == 1)
    alone[:2] = False
    change = (costs - costs[0])[alone.argmax(axis=0)]
    together = market.tiers[:, None] == market.tiers
    own = (change * together).sum(axis=1)
    return -own, change.sum(axis=1) - own
