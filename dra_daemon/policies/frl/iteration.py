"""Policy iteration: evaluate the policy in force until the rules settle, then adopt them."""

import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Flags, Floats
from dra_daemon.config.frl import FrlSettings
from dra_daemon.policies.frl.rulebase import Categories, Rulebase
from dra_daemon.policies.frl.solvers import LeastSquares, Step, TemporalDifference

CHECK_EVERY_S = 600.0
CALM_CHECKS = 3
LEAST_WAITING_TASK_S = 60.0
"""Rules learned from less would say that no unit is worth anything."""

_SIGMOID_BOUNDS = np.array([1.0, 1.0]), np.array([1000.0, 100.0])
_LARGEST_TUNING_STEP = 0.01


class PolicyIteration:
    def __init__(self, settings: FrlSettings, pools: tuple[str, ...]) -> None:
        self._settings = settings
        self.adopted = _first_rules(settings, pools)
        self._sigmoids = self.adopted.sigmoids.copy()
        self._rounds_done = np.zeros(len(pools))
        self._begin_round(self.adopted.outputs)

    @property
    def arrays(self) -> dict[str, Floats]:
        """All that has been learned, one row per pool. Writing to them restores it."""
        return {
            "rules": self.adopted.outputs,
            "sigmoids": self.adopted.sigmoids,
            "tuned_sigmoids": self._sigmoids,
            "rounds_done": self._rounds_done,
            "round_s": self._round_s,
            "waited_task_s": self._waited_task_s,
            "visits": self._visits,
            **self._solver.arrays,
        }

    @property
    def rounds_done(self) -> int:
        """A new pool takes everyone back to the first round, with what they know as the start."""
        return int(self._rounds_done.min())

    @property
    def unfinished(self) -> bool:
        return self._settings.always_greedy or self.rounds_done < self._settings.rounds

    @property
    def lacks_waiting(self) -> bool:
        return bool(self._waited_task_s.sum() < LEAST_WAITING_TASK_S)

    @property
    def progress(self) -> float:
        if self.rounds_done:
            return 1.0
        timed = self._round_s.min() / max(self._settings.min_round, 1.0)
        waited = self._waited_task_s.sum() / LEAST_WAITING_TASK_S
        return float(min(timed, waited, (1 + self._calm_checks) / (1 + CALM_CHECKS), 0.99))

    def learned(self) -> Rulebase:
        rules = replace(
            self.adopted, sigmoids=self._sigmoids.copy(), outputs=self._solver.outputs()
        )
        return rules.monotone() if self._settings.monotone else rules

    def learn(
        self, states: Floats, waited_task_s: Floats, moved: Floats, elapsed_s: float, valid: Flags
    ) -> None:
        """`states` holds each pool's after-state and its next. Eq. 9 adds the two penalties."""
        rules = replace(self.adopted, sigmoids=self._sigmoids)
        strengths = rules.strengths(states)
        discount = self._settings.gamma**elapsed_s
        after = strengths[:, 0] * valid[:, None]
        step = Step(after, discount * strengths[:, 1], waited_task_s + moved)
        if self._settings.membership.tuning_rate:
            self._tune(replace(rules, outputs=self._solver.outputs()), states[:, :1], step, valid)
        self._solver.learn(step)
        self._visits += after
        self._waited_task_s += waited_task_s * valid
        self._round_s += elapsed_s
        self._unchecked_s += elapsed_s

    def end_round(self) -> str | None:
        """Adopt the learned rules if their time has come, and say why."""
        settings = self._settings
        if settings.always_greedy and self.rounds_done:
            return None
        if self._unchecked_s >= CHECK_EVERY_S:
            self._check()
        round_s, settled = self._round_s.min(), self._calm_checks >= CALM_CHECKS
        if round_s < (settings.min_round if settled else settings.max_round) or self.lacks_waiting:
            return None
        self.adopted = self.learned()
        self._rounds_done[:] = self.rounds_done + 1
        if not settings.always_greedy:
            self._begin_round(self.adopted.outputs)
        return f"the rules {'settled' if settled else 'still changed'} after {round_s:.0f} s"

    def _begin_round(self, outputs: Floats) -> None:
        settings = self._settings
        self._solver: TemporalDifference | LeastSquares = (
            TemporalDifference(outputs, settings.alpha)
            if settings.solver == "td"
            else LeastSquares(outputs, settings.sharing)
        )
        self._round_s, self._waited_task_s = np.zeros(len(outputs)), np.zeros(len(outputs))
        self._visits = np.zeros_like(outputs)
        self._checked, self._unchecked_s, self._calm_checks = outputs, 0.0, 0

    def _check(self) -> None:
        """Each rule counts as much as it has fired."""
        outputs = self._solver.outputs()
        change = (self._visits * np.abs(outputs - self._checked)).sum()
        calm = change <= self._settings.tolerance * (self._visits * np.abs(outputs)).sum()
        self._calm_checks = self._calm_checks + 1 if calm else 0
        self._checked, self._unchecked_s = outputs, 0.0

    def _tune(self, rules: Rulebase, after_states: Floats, step: Step, valid: Flags) -> None:
        """Eq. 5 for log a and log b, scaled so that the size of the values does not matter."""
        spread = np.ptp(rules.outputs, axis=1) + 1.0
        pull = self._settings.membership.tuning_rate * valid * step.error(rules.outputs) / spread**2
        change = pull[:, None] * rules.sigmoid_gradient(after_states)[:, 0]
        factor = np.exp(change.clip(-_LARGEST_TUNING_STEP, _LARGEST_TUNING_STEP))
        self._sigmoids[:] = (self._sigmoids * factor).clip(*_SIGMOID_BOUNDS)


def shortage_task_s(settings: FrlSettings) -> float:
    """A guess at the value of being short of a unit: half a task waits, for the whole horizon."""
    return 0.5 / (1 - settings.gamma)


def _first_rules(settings: FrlSettings, pools: tuple[str, ...]) -> Rulebase:
    """Unless the policy file knows better, each resource whose use is large makes tasks wait."""
    membership = settings.membership
    categories = Categories(membership)
    cpu, memory, *_ = np.meshgrid(
        *[np.maximum(categories.places, 0.0)] * len(settings.inputs), indexing="ij"
    )
    guess = (cpu + memory).ravel() * shortage_task_s(settings)
    return Rulebase(
        categories,
        settings.inputs,
        np.tile(np.array([membership.a, membership.b], float), (len(pools), 1)),
        np.array([settings.rules.get(pool, guess) for pool in pools], float),
    )
