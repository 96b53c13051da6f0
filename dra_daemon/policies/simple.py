"""Rules that learn nothing."""

import numpy as np

from dra_daemon.arrays import Flags, Floats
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
        need = np.where(calm, 0.0, seen.weights * backlog)
        if self.setup.slots:
            # The paper's rule serves the longest backlog or nobody, and its results rest on that.
            need = need * (np.arange(len(need)) == need.argmax())
        return Decision(
            self.setup.interval_s,
            _take_one(seen.cpu, need, calm),
            _take_one(seen.memory, need, calm) if seen.memory else None,
        )


def _take_one(market: Market, need: Floats, calm: Flags) -> Proposal | None:
    """For the neediest pool that is short of this resource and may have more."""
    utilisation = market.busy / np.maximum(market.held, 1)
    takers = (need > 0) & (utilisation > BUSY_RATIO) & (market.held < market.maximum)
    donors = calm & (market.held > market.minimum)
    if not (takers.any() and donors.any()):
        return None
    counts = market.held.copy()
    counts[(need * takers).argmax()] += 1
    counts[np.where(donors, utilisation, np.inf).argmin()] -= 1
    return Proposal(counts)
