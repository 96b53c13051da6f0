"""The default policy on hosts whose pools queue for CPUs and stall on memory."""

from collections.abc import Mapping
from typing import Protocol

from dra_daemon.events import Resource
from dra_daemon.policies.dra.cpu import CpuTrader
from dra_daemon.policies.interface import (
    Decision,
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
        self._traders: dict[Resource, Trader] = {"cpu": CpuTrader(setup)}
        if setup.memory_units:
            from dra_daemon.policies.dra.memory import MemoryTrader

            self._traders["memory"] = MemoryTrader(setup)

    def decide(self, seen: Observation) -> Decision:
        cpu = self._traders["cpu"].propose(seen)
        memory = self._traders["memory"].propose(seen) if seen.memory else None
        next_look_s = min(trader.next_look_s for trader in self._traders.values())
        return Decision(next_look_s, cpu, memory, self._traders["cpu"].wake_on_pressure)

    def explain(self) -> list[Valuation]:
        return [valuation for trader in self._traders.values() for valuation in trader.explain()]

    def export_models(self) -> dict[str, Model]:
        return {
            pool: {resource: trader.export_model(row) for resource, trader in self._traders.items()}
            for row, pool in enumerate(self.setup.pools)
        }

    def import_models(self, models: Mapping[str, Model]) -> None:
        for row, pool in enumerate(self.setup.pools):
            for resource, trader in self._traders.items():
                if resource in models.get(pool, {}):
                    trader.import_model(row, models[pool][resource])
