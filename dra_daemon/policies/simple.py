"""Rules that learn nothing."""

import numpy as np

from dra_daemon.arrays import Flags
from dra_daemon.policies.interface import Decision, Market, Observation, Policy, Proposal

BUSY_RATIO = 0.75
NO_BACKLOG_TASKS = 0.5


class Static(Policy):
    """Keeps the first split."""

    def decide(self, seen: Observation) -> Decision:
        return Decision(self.setup.interval_s)


class Reactive(Policy):
    """The paper's baseline: the longest weighted backlog takes a unit of what it is short of."""

    def decide(self, seen: Observation) -> Decision:
        backlog = seen.cpu.waiting + seen.memory.waiting if seen.memory else seen.cpu.waiting
        calm = backlog <= NO_BACKLOG_TASKS
        if calm.all():
            return Decision(self.setup.interval_s)
        needy = int(np.where(calm, -1.0, seen.weights * backlog).argmax())
        return Decision(
            self.setup.interval_s,
            _take_one(seen.cpu, needy, calm),
            _take_one(seen.memory, needy, calm) if seen.memory else None,
        )


def _take_one(market: Market, needy: int, calm: Flags) -> Proposal | None:
    utilisation = market.busy / np.maximum(market.held, 1)
    donors = calm & (market.held > market.minimum)
    can_grow = market.held[needy] < market.maximum[needy]
    if not (utilisation[needy] > BUSY_RATIO and can_grow and donors.any()):
        return None
    counts = market.held.copy()
    counts[needy] += 1
    counts[np.where(donors, utilisation, np.inf).argmin()] -= 1
    return Proposal(counts)
