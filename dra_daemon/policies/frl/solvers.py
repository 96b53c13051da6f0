"""Two ways to find the rule outputs at which the error of the paper's eq. 5 averages zero."""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Floats

_ALPHA_HALVES_AFTER_STEPS = 10_000
_FIRST_OUTPUTS_COUNT_AS_STEPS = 0.1


class Step(Struct, frozen=True):
    """One transition per pool. A pool that was not measured has no strength in `after`."""

    after: Floats
    """Each rule's strength just after the moves: φ of the after-state."""
    following: Floats
    """The same at the next look, times the discount."""
    penalty: Floats

    def error(self, outputs: Floats) -> Floats:
        error: Floats = self.penalty + ((self.following - self.after) * outputs).sum(axis=1)
        return error


class TemporalDifference:
    """TD(0), eq. 5. The step size falls as 1/t, as its convergence requires."""

    def __init__(self, first_outputs: Floats, alpha: float) -> None:
        self._alpha, self._outputs = alpha, first_outputs.copy()
        self._steps = np.zeros(len(first_outputs))
        self.arrays = {"outputs": self._outputs, "steps": self._steps}

    def learn(self, step: Step) -> None:
        alpha = self._alpha / (1 + self._steps / _ALPHA_HALVES_AFTER_STEPS)
        self._outputs += (alpha * step.error(self._outputs))[:, None] * step.after
        self._steps += step.after.sum(axis=1)

    def outputs(self) -> Floats:
        return self._outputs.copy()


class LeastSquares:
    """Least-squares TD: sums eq. 5's terms over all steps, and solves for their zero."""

    def __init__(self, first_outputs: Floats, sharing: float) -> None:
        pools, rules = first_outputs.shape
        self._first_outputs = first_outputs.copy()
        self._matrix, self._vector = np.zeros((pools, rules, rules)), np.zeros((pools, rules))
        self._share = sharing / max(pools - 1, 1)
        self.arrays = {"first": self._first_outputs, "matrix": self._matrix, "vector": self._vector}

    def learn(self, step: Step) -> None:
        self._matrix += step.after[:, :, None] * (step.after - step.following)[:, None, :]
        self._vector += step.after * step.penalty[:, None]

    def outputs(self) -> Floats:
        # Rules that never fired keep their first outputs.
        anchor = _FIRST_OUTPUTS_COUNT_AS_STEPS
        matrix = self._shared(self._matrix) + anchor * np.eye(self._vector.shape[1])
        vector = self._shared(self._vector) + anchor * self._first_outputs
        return np.asarray(np.linalg.solve(matrix, vector[:, :, None])[:, :, 0], float)

    def _shared(self, sums: Floats) -> Floats:
        """Overload is rare. Alone, a pool that was spared it would see no harm in being starved."""
        shared: Floats = sums + self._share * (sums.sum(axis=0) - sums)
        return shared
