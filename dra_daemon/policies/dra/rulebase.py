"""The outputs of each pool's fuzzy rules, learned by recursive least-squares TD.

The rules correct a prior. Their output is a logarithm: 0 leaves the prior as it is.
"""

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.policies.interface import Model
from dra_daemon.policies.rows import export_row, import_row

_NOISE, _FAINT_TASKS = 0.45, 0.01
"""A look's waiting scatters by this share of itself, and says little below this level."""
_SURPRISE = -1.5, 2.5
"""One stall must not undo what many looks have taught."""
_MEMORY_LOOKS = 2000
_LARGEST_OUTPUT = 4.0


class Rulebase:
    """`strengths` has a column for each rule, and a row for each pool or one for them all."""

    def __init__(self, pools: int, doubt: Floats, version: int) -> None:
        """`doubt` is the covariance of the outputs before anything is learned."""
        self._first_doubt, self._version = doubt, version
        self._doubt = np.tile(doubt, (pools, 1, 1))
        self.outputs = np.zeros((pools, len(doubt)))

    def learn(self, strengths: Floats, slope: Floats, error: Floats) -> None:
        """`error` is each pool's TD error, and `slope` its value's derivative by the output."""
        scale = np.hypot(slope, _FAINT_TASKS)
        surprise = np.clip(error / scale, *_SURPRISE)
        features = strengths * (slope / scale)[:, None]
        leverage = (self._doubt @ features[:, :, None])[:, :, 0]
        gain = leverage / ((leverage * features).sum(axis=1) + _NOISE**2)[:, None]
        self._doubt -= gain[:, :, None] * leverage[:, None, :]
        self._doubt += (self._first_doubt - self._doubt) / _MEMORY_LOOKS
        self.outputs += gain * surprise[:, None]
        self.outputs.clip(-_LARGEST_OUTPUT, _LARGEST_OUTPUT, out=self.outputs)

    def deviation(self, row: int, strengths: Floats) -> Floats:
        """The standard deviation of one pool's output, for any number of states."""
        deviation: Floats = np.sqrt(np.abs((strengths @ self._doubt[row] * strengths).sum(axis=-1)))
        return deviation

    def progress(self, strengths: Floats) -> Floats:
        """How much of the first doubt is gone where these rules fire."""
        pairs = strengths[..., :, None] * strengths[..., None, :]
        left = (self._doubt * pairs).sum(axis=(-2, -1)) / (self._first_doubt * pairs).sum(
            axis=(-2, -1)
        )
        progress: Floats = 1 - np.sqrt(left.clip(0.0, 1.0))
        return progress

    def export_model(self, row: int) -> Model:
        return export_row(self._learned(), row, self._version)

    def import_model(self, row: int, model: Model) -> None:
        import_row(self._learned(), row, model, self._version)

    def _learned(self) -> dict[str, Floats]:
        return {"outputs": self.outputs, "doubt": self._doubt}
