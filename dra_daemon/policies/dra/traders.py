"""The default policy, as one trader for each market. Each is imported only if it is needed."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from dra_daemon.policies.interface import (
    Decision,
    FenceProposal,
    Model,
    Observation,
    Policy,
    Proposal,
    Setup,
    Valuation,
)


class Trader(Protocol):
    """The estimator of one resource."""

    next_look_s: float
    wake_on_pressure: bool
    """Both as of the last `propose`."""

    def propose(self, seen: Observation) -> Proposal | None:
        """Learn from this look, value every pool's units, and run the exchange."""

    def explain(self) -> list[Valuation]: ...

    def export_model(self, row: int) -> Model: ...

    def import_model(self, row: int, model: Model) -> None: ...


class Traders(Policy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._traders: dict[str, Trader] = {}
        if setup.splits:
            from dra_daemon.policies.dra.splitting.trader import SplitTrader

            self._traders["cpu"] = SplitTrader(setup, "cpu")
            if setup.slots and setup.memory_units:  # Jobs queue for blocks as they do for CPUs.
                self._traders["memory"] = SplitTrader(setup, "memory")
        if setup.shares:
            from dra_daemon.policies.dra.sharing.trader import FenceTrader

            self._traders["fences"] = FenceTrader(setup)
        if setup.memory_units and not setup.slots:
            from dra_daemon.policies.dra.memory import MemoryTrader

            self._traders["memory"] = MemoryTrader(setup)
        self._dormant: dict[str, Model] = {}
        """What traders that this policy does not need had learned, by pool."""

    def decide(self, seen: Observation) -> Decision:
        traders = self._traders
        cpu = traders["cpu"].propose(_commons_as_one(seen)) if "cpu" in traders else None
        fences = traders["fences"].propose(seen) if "fences" in traders else None
        assert fences is None or isinstance(fences, FenceProposal)
        memory = traders["memory"].propose(seen) if seen.memory else None
        looks_s = [trader.next_look_s for trader in traders.values()]
        wake = "cpu" in traders and traders["cpu"].wake_on_pressure
        return Decision(min(looks_s, default=self.setup.interval_s), cpu, memory, wake, (), fences)

    def explain(self) -> list[Valuation]:
        """The commons has a value in the split too, which its pool's own replaces."""
        valuations = (one for trader in self._traders.values() for one in trader.explain())
        return list({(one.pool, one.resource): one for one in valuations}.values())

    def export_models(self) -> dict[str, Model]:
        return {
            pool: self._dormant.get(pool, {})
            | {kind: trader.export_model(row) for kind, trader in self._traders.items()}
            for row, pool in enumerate(self.setup.pools)
        }

    def import_models(self, models: Mapping[str, Model]) -> None:
        self._dormant = dict(models)
        for row, pool in enumerate(self.setup.pools):
            for resource, trader in self._traders.items():
                if resource in models.get(pool, {}):
                    trader.import_model(row, models[pool][resource])


def _commons_as_one(seen: Observation) -> Observation:
    """One more CPU for the commons goes mostly to its longest queue, and so has that weight.

    Squares keep a heavy pool's brief waits from swinging the price of a light pool's long queue.
    CPUs that a fence keeps empty are not spare, so waiting tasks count as filling them.
    """
    if seen.fences is None:
        return seen
    sharing = seen.fences.held > 0
    claims = seen.fences.waiting**2 * sharing
    if not claims.sum() > 0:
        return seen
    weight = claims @ seen.weights / claims.sum()
    cpu = seen.cpu
    filling = np.clip(cpu.held - cpu.busy, 0.0, cpu.waiting) * sharing
    cpu = replace(cpu, busy=cpu.busy + filling, waiting=cpu.waiting - filling)
    return replace(seen, weights=np.where(sharing, weight, seen.weights), cpu=cpu)
