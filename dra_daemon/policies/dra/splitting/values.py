"""Each pool's fuzzy value function: the waiting to expect with so many units, learned by TD.

    waiting = pile-up × the expected excess of need over units

Need has a logistic distribution. Six rules correct its spread, and a seventh output corrects the
job length, on which the pile-up depends. Threads that never end pile up nothing, so the same
formula serves them, queues of short jobs, and the paper's slots.
"""

import math
from itertools import product

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.dra.rulebase import Rulebase
from dra_daemon.policies.dra.splitting.demand import HORIZON_S, Demand
from dra_daemon.policies.fuzzy import firing, triangles
from dra_daemon.policies.interface import Model

_DISCOUNT = 0.6
"""For each look. Units can move at every look, so the far future hardly depends on this one."""
_SURGES, _QUEUES = ("below", "at", "above"), ("short", "long")
CONDITIONS = tuple(
    f"use is {surge} its usual level, and the queue is {queue}"
    for surge, queue in product(_SURGES, _QUEUES)
)
_LONG_QUEUE = 2.5
"""In deviations of the running tasks."""
_PRIOR_JOB_S, _PRIOR_SPREAD = 0.1, 1.1
"""The middle of the lengths that can be told apart, 2 ms to 5 s; and wide, as too much headroom
costs less than too little."""
_SHARED_DOUBT, _RULE_DOUBT, _JOB_DOUBT = 0.2, 0.1, 0.9
"""Variances of the logarithms. What one rule learns holds largely for the others."""
_FAINT_TASKS = 0.03
"""Less waiting than this teaches little."""
_MODEL_VERSION = 3


class Need(Struct, frozen=True):
    """By pool, in units."""

    mean: Floats
    spread: Floats
    pile_up: Floats
    """The tasks that wait, over the horizon, for each unit that is lacking."""
    surplus: Floats
    """Tasks beyond the use, now and to come within the horizon."""
    strengths: Floats

    def waiting(self, units: Floats) -> Floats:
        excess: Floats = self.spread * np.logaddexp(0.0, (self.mean - units) / self.spread)
        return self.pile_up * excess


def logistic(values: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(values / 2)


class Values:
    def __init__(self, pools: int) -> None:
        doubt = np.diag([_RULE_DOUBT] * len(CONDITIONS) + [_JOB_DOUBT])
        doubt[:-1, :-1] += _SHARED_DOUBT
        self.rules = Rulebase(pools, doubt, _MODEL_VERSION)

    @property
    def job_s(self) -> Floats:
        return _PRIOR_JOB_S * np.exp(-self.rules.outputs[:, -1])

    def progress(self, need: Need) -> Floats:
        return self.rules.progress(np.pad(need.strengths, ((0, 0), (0, 1))))

    def need(self, demand: Demand) -> Need:
        state = demand.state
        surge = (state.use - state.usual_use) / np.sqrt(state.usual_use + 1)
        queue = state.queue / (_LONG_QUEUE * np.sqrt(state.tasks - state.queue + 1))
        strengths = firing((triangles(surge + 1, len(_SURGES)), triangles(queue, len(_QUEUES))))
        output = (strengths * self.rules.outputs[:, :-1]).sum(axis=1)
        spread = _PRIOR_SPREAD * state.scatter * np.exp(output)
        # A queue of jobs seldom keeps its length. Threads that never end do, and pile up nothing.
        pile_up = 1 + HORIZON_S / self.job_s * (1 - demand.stillness) ** 2
        surplus = state.tasks - state.use + HORIZON_S * state.growth
        return Need(state.use + surplus / pile_up, spread, pile_up, surplus, strengths)

    def learn(self, before: Need, after: Need, units: Floats, waited: Floats, rows: Flags) -> None:
        """One step of TD, for the value of leaving the units be."""
        value = before.waiting(units)
        error = (1 - _DISCOUNT) * waited + _DISCOUNT * after.waiting(units) - value
        lack = before.mean - units
        chance = logistic(lack / before.spread)
        by_spread = value - before.pile_up * lack * chance
        by_job = (1 - 1 / before.pile_up) * (value - chance * before.surplus)
        # Waiting scatters in proportion to itself, and to what the outputs could make of it.
        scale = np.sqrt(value**2 + (by_spread**2 + by_job**2) / 4 + _FAINT_TASKS**2)
        slopes = np.column_stack((before.strengths * by_spread[:, None], by_job))
        self.rules.learn(slopes * (rows / scale)[:, None], scale, error)

    def import_model(self, row: int, model: Model) -> None:
        """Of dra 0.1.0's versions, only the job length still has a meaning."""
        if model.get("version") not in (1, 2):
            self.rules.import_model(row, model)
            return
        job_s = model.get("job_s", _PRIOR_JOB_S)
        if not (isinstance(job_s, int | float) and 0 < job_s < math.inf):
            raise ValueError("the model's job_s is damaged")
        if model.get("job_evidence"):
            self.rules.outputs[row, -1] = math.log(_PRIOR_JOB_S / job_s)
