"""The default policy: a learned marginal value per pool and resource, and one exchange."""

from collections.abc import Mapping

from dra_daemon.events import Resource
from dra_daemon.policies.dra.trader import Trader
from dra_daemon.policies.interface import Decision, Model, Observation, Policy, Setup, Valuation


class Dra(Policy):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._traders = _traders(setup)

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


def _traders(setup: Setup) -> dict[Resource, Trader]:
    if setup.slots:
        from dra_daemon.policies.dra.slots import SlotTrader

        return {"cpu": SlotTrader(setup, "cpu"), "memory": SlotTrader(setup, "memory")}

    from dra_daemon.policies.dra.cpu import CpuTrader

    if not setup.memory_units:
        return {"cpu": CpuTrader(setup)}

    from dra_daemon.policies.dra.memory import MemoryTrader

    return {"cpu": CpuTrader(setup), "memory": MemoryTrader(setup)}
