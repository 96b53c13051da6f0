"""A memory rule in the style of senpai."""

import numpy as np

from dra_daemon.policies.interface import Decision, Observation, Policy, Setup
from dra_sim.rules.targets import claim, rounded_up

TARGET_STALL_S = 0.01
QUIET_STEPS = 6


class Senpai(Policy):
    """Lowers each limit until its pool stalls a little. Blocks move only when claimed.

    senpai knows nothing of shortage, so it is run both ways: a claim that was refused
    either stands, or is forgotten.
    """

    def __init__(self, setup: Setup, claims_stand: bool) -> None:
        super().__init__(setup)
        self._claims_stand = claims_stand
        self._limits = np.full(len(setup.pools), np.nan)
        self._stall_s = self._steps = np.zeros(len(setup.pools))

    def decide(self, seen: Observation) -> Decision:
        if not (memory := seen.memory):
            return Decision(1.0)
        limits = np.where(np.isnan(self._limits), memory.resident, self._limits)
        if not self._claims_stand:
            limits = np.minimum(limits, memory.held)
        stall_s, steps = self._stall_s + memory.waiting * seen.elapsed_s, self._steps + 1
        pressed, quiet = stall_s > TARGET_STALL_S, steps >= QUIET_STEPS
        rise = np.minimum(1, (stall_s / (20 * TARGET_STALL_S)) ** 2)
        fall = 0.01 * np.minimum(1, (TARGET_STALL_S / (10 * stall_s + 1e-12)) ** 2)
        # A pool that holds unclaimed blocks and still stalls needs more than those.
        raised = np.maximum(limits, np.minimum(memory.resident, memory.held)) * (1 + rise)
        limits = np.where(pressed, raised, limits * (1 - fall * quiet))
        self._limits = np.clip(limits, memory.minimum, memory.maximum)
        self._stall_s, self._steps = stall_s * ~(pressed | quiet), steps * ~(pressed | quiet)
        return Decision(1.0, memory=claim(rounded_up(self._limits), seen.weights, memory))
