"""A value curve set by hand: what the default policy must beat to justify learning."""

import math

import numpy as np
from msgspec.structs import replace

from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.interface import Decision, Observation, Policy, Setup

PERIOD_S = 0.1
LEAST_GAIN = 0.3
_DEVIATIONS = np.linspace(-8.0, 8.0, 3201)
_NORMAL_TAIL = np.array([math.erfc(z / math.sqrt(2)) / 2 for z in _DEVIATIONS])


class Curve(Policy):
    """A CPU is worth the chance that normally distributed need reaches it, times urgency."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._use = np.zeros(len(setup.pools))
        self._midpoints = np.arange(setup.cpu_units + 1) + 0.5
        self._half_gain = np.full(len(setup.pools), LEAST_GAIN / 2)

    def decide(self, seen: Observation) -> Decision:
        cpu = seen.cpu
        self._use += 0.3 * (cpu.busy - self._use)
        need = self._use + np.minimum(cpu.waiting / 4, self.setup.cpu_units / 2)
        deviation = 0.5 * np.sqrt(self._use + 0.2) + 0.2
        urgency = seen.weights * (1 + np.minimum(cpu.waiting, 8) / 2)
        above = (self._midpoints - need[:, None]) / deviation[:, None]
        worth = urgency[:, None] * np.interp(above, _DEVIATIONS, _NORMAL_TAIL)
        return Decision(PERIOD_S, exchange(worth, replace(cpu, transfer_cost=self._half_gain)))
