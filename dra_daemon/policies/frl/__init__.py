"""DRA-FRL, from Vengerov's "A Reinforcement Learning Approach to Dynamic Resource Allocation".

Each pool learns how much waiting follows from its utilisation, at first under another policy.
Units then go where they lower the sum of those values by more than moving them costs.
"""

from collections.abc import Mapping

import msgspec
import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Counts, Floats
from dra_daemon.events import Event, Resource
from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.frl.iteration import PolicyIteration, shortage_task_s
from dra_daemon.policies.frl.rulebase import Rulebase
from dra_daemon.policies.interface import (
    Decision,
    FiredRule,
    Market,
    Model,
    Observation,
    Policy,
    Proposal,
    Setup,
    Valuation,
)
from dra_daemon.policies.registry import policy_named
from dra_daemon.policies.rows import export_row, import_row

_MODEL_VERSION = 1
_RESOURCES: tuple[Resource, ...] = ("cpu", "memory")
_OTHERS_COLUMN = 2
_USUAL_VALUE_SPAN_S = 600.0
_ROLES = {
    "take-over": "frl decides the moves",
    "override": "frl adds to and overrides the moves of {}",
    "add": "frl adds to the moves of {}",
    "observe": "frl observes {}",
}


class Frl(Policy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._settings = settings = setup.frl
        self._iteration = PolicyIteration(settings, setup.pools)
        inside = settings.observe not in ("host", "none")
        self._observed = policy_named(settings.observe if inside else "static")(setup)
        self._last: Observation | None = None
        self._others = np.full(len(setup.pools), settings.membership.mid)
        self._usual_value = 0.0
        self._take_role()

    def decide(self, seen: Observation) -> Decision:
        events = self._learn(seen) if self._learning else ()
        self._last = seen
        if self._settings.others_input:
            self._watch_others(seen)
        decision = (
            Decision(self.setup.interval_s)
            if self._role == "take-over"
            else self._observed.decide(seen)
        )
        # What was seen while following is no basis for a move: the loop takes charge first.
        if self._role != "observe" and not events:
            decision = self._trade(seen, decision)
        return replace(decision, events=decision.events + events) if events else decision

    def explain(self) -> list[Valuation]:
        if (seen := self._last) is None:
            return []
        rules, state = self._rules(), self._state(seen, seen)
        fired = [
            sorted(
                map(FiredRule, rules.conditions(), strengths, outputs), key=lambda r: -r.strength
            )
            for strengths, outputs in zip(
                rules.strengths(state[:, None])[:, 0].tolist(), rules.outputs.tolist(), strict=True
            )
        ]
        valuations = []
        for column, market in enumerate(_markets(seen)):
            worth = seen.weights[:, None] * self._savings(rules, state, column, market)
            valuations += [
                Valuation(
                    pool,
                    _RESOURCES[column],
                    float(worth[row, market.held[row]]),
                    float(worth[row, max(market.held[row] - 1, 0)]),
                    tuple(worth[row, : market.maximum[row]].tolist()),
                    tuple(fired[row]),
                    self._iteration.progress,
                    self._note(),
                )
                for row, pool in enumerate(self.setup.pools)
                if market.maximum[row]
            ]
        return valuations

    def export_models(self) -> dict[str, Model]:
        observed = self._observed.export_models()
        return {
            pool: {
                **export_row(self._iteration.arrays, row, _MODEL_VERSION),
                "basis": self._basis(pool),
                "observed": {self._settings.observe: observed.get(pool, {})},
            }
            for row, pool in enumerate(self.setup.pools)
        }

    def import_models(self, models: Mapping[str, Model]) -> None:
        observed = {}
        for row, pool in enumerate(self.setup.pools):
            if pool not in models:
                continue
            model = models[pool]
            if model["basis"] == self._basis(pool):
                import_row(self._iteration.arrays, row, model, _MODEL_VERSION)
            if inner := model["observed"].get(self._settings.observe):
                observed[pool] = inner
        self._observed.import_models(observed)
        self._take_role()

    def _basis(self, pool: str) -> str:
        """The settings that give a model its meaning. When one changes, the pool starts afresh."""
        s = self._settings
        basis = s.inputs, s.membership, s.solver, s.gamma, s.rules.get(pool)
        return msgspec.json.encode(basis).decode()

    def _take_role(self) -> None:
        settings = self._settings
        ready = self._iteration.rounds_done or settings.observe == "none"
        self._role = settings.then if ready else "observe"
        self._learning = self.setup.learning and self._iteration.unfinished
        self.follows_host = self._role == "observe" and settings.observe == "host"

    def _describe_role(self) -> str:
        observe = self._settings.observe
        return _ROLES[self._role].format("the host's own manager" if observe == "host" else observe)

    def _note(self) -> str:
        note, iteration = self._describe_role(), self._iteration
        if not self._learning:
            return f"{note}; its rules are fixed"
        if self._settings.always_greedy and self._role != "observe":
            return f"{note}; its rules change at every look"
        note = f"{note}; round {iteration.rounds_done + 1} of {self._settings.rounds}"
        return f"{note} needs to see more waiting" if iteration.lacks_waiting else note

    def _rules(self) -> Rulebase:
        fresh = self._role == "observe" or self._settings.always_greedy
        return self._iteration.learned() if fresh and self._learning else self._iteration.adopted

    def _state(self, use: Observation, holdings: Observation) -> Floats:
        """The rules' inputs. A resource that is not managed counts as medium."""
        state = np.full(
            (len(self._others), len(self._settings.inputs)), self._settings.membership.mid
        )
        for column, (used, market) in enumerate(
            zip(_markets(use), _markets(holdings), strict=False)
        ):
            np.divide(used.busy, market.held, out=state[:, column], where=market.held > 0)
        if self._settings.others_input:
            state[:, _OTHERS_COLUMN] = self._others
        return state

    def _learn(self, seen: Observation) -> tuple[Event, ...]:
        if (last := self._last) is None:
            return ()
        # The after-state comes from what is held now, so it is right whoever made or refused moves.
        states = np.empty((len(self._others), 2, len(self._settings.inputs)))
        states[:, 0], states[:, 1] = self._state(last, seen), self._state(seen, seen)
        waiting = moved = np.zeros(len(states))
        for before, now in zip(_markets(last), _markets(seen), strict=False):
            waiting = waiting + now.waiting
            moved = moved + np.abs(now.held - before.held) * now.transfer_cost
        self._iteration.learn(
            states,
            waiting * seen.elapsed_s,
            moved / seen.weights,
            seen.elapsed_s,
            last.measured & seen.measured,
        )
        if (reason := self._iteration.end_round()) is None:
            return ()
        self._take_role()
        done = self._iteration.rounds_done
        message = f"round {done} is over: {reason}; {self._describe_role()}"
        return (Event("frl_phase", message, {"round": done, "role": self._role}),)

    def _watch_others(self, seen: Observation) -> None:
        """The other pools' mean value, on a scale where its usual level is medium."""
        values = seen.weights * self._rules().values(self._state(seen, seen)[:, None])[:, 0]
        values = np.maximum(values, 0.0)
        rate = min(seen.elapsed_s / _USUAL_VALUE_SPAN_S, 1.0) if self._usual_value else 1.0
        self._usual_value += rate * (float(values.mean()) - self._usual_value)
        if self._usual_value:
            others = (values.sum() - values) / max(len(values) - 1, 1)
            self._others = self._settings.membership.mid * others / self._usual_value

    def _trade(self, seen: Observation, decision: Decision) -> Decision:
        """CPUs first, then memory given the CPUs' new utilisation."""
        rules, state = self._rules(), self._state(seen, seen)
        proposals = [decision.cpu, decision.memory]
        for column, market in enumerate(_markets(seen)):
            worth = seen.weights[:, None] * self._savings(rules, state, column, market)
            proposal = exchange(worth, market)
            if suggested := proposals[column]:
                amended = exchange(worth, self._after(suggested.counts, market))
                proposal = Proposal(amended.counts, proposal.gain, proposal.loss)
            proposals[column] = proposal
            np.divide(market.busy, proposal.counts, out=state[:, column], where=proposal.counts > 0)
        return replace(decision, cpu=proposals[0], memory=proposals[1])

    def _savings(self, rules: Rulebase, state: Floats, column: int, market: Market) -> Floats:
        """The waiting that each further unit of one resource saves, by the after-states' values."""
        counts = np.arange(max(market.maximum.tolist()) + 2.0)
        states = state[:, None].repeat(len(counts), axis=1)
        # No pool is left with no unit, but its first needs a finite worth.
        states[:, :, column] = market.busy[:, None] / np.maximum(counts, 0.5)
        values = rules.values(states)
        savings: Floats = values[:, :-1] - values[:, 1:]
        if self.setup.slots:
            return savings
        # Here busy units can be taken too. The rules never see a utilisation above 1, and may
        # find that harmless, so a unit that is needed now has a least worth.
        needed = (market.busy + np.minimum(market.waiting, 1.0))[:, None] - counts[:-1]
        least: Floats = shortage_task_s(self._settings) * needed.clip(0.0, 1.0)
        return np.maximum(savings, least)

    def _after(self, counts: Counts, market: Market) -> Market:
        """The market once the observed policy has moved. Only `override` may undo its moves."""
        if self._role == "override":
            return replace(market, held=counts)
        return replace(
            market,
            held=counts,
            minimum=np.where(counts > market.held, counts, market.minimum),
            maximum=np.where(counts < market.held, counts, market.maximum),
        )


def _markets(seen: Observation) -> tuple[Market, ...]:
    return (seen.cpu, seen.memory) if seen.memory else (seen.cpu,)
