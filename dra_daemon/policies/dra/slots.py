"""The default policy where each job holds one unit from start to finish, as in the paper."""

from collections.abc import Mapping

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.events import Resource
from dra_daemon.policies.dra.slot_rules import SlotRules
from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.interface import (
    Decision,
    Market,
    Model,
    Observation,
    Policy,
    Setup,
    Valuation,
)
from dra_daemon.policies.rows import export_row, import_row

_MODEL_VERSION = 1
_RESOURCES: tuple[Resource, ...] = ("cpu", "memory")
_PAYBACK = 10.0
"""The horizon is so long that a unit needed throughout earns this many transfer costs."""


class SlotDra(Policy):
    """The rules' rows are every pool's CPUs, then every pool's memory."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        host_units = np.repeat([setup.cpu_units, setup.memory_units], len(setup.pools))
        self._rules = SlotRules(host_units, setup.learning)
        self._markets: tuple[Market, ...] = ()
        self._worth: Floats

    def decide(self, seen: Observation) -> Decision:
        look_s, pools = self.setup.interval_s, len(seen.weights)
        # Unmanaged memory keeps its rows, and learns nothing.
        cpu, memory = seen.cpu, seen.memory or seen.cpu
        horizons_s = np.array(
            [
                look_s + _PAYBACK * max((market.transfer_cost / seen.weights).tolist())
                for market in (cpu, memory)
            ]
        )
        self._rules.follow(
            np.concatenate((cpu.busy, memory.busy)),
            np.concatenate((cpu.waiting, memory.waiting)),
            np.concatenate((seen.measured, seen.measured & (memory is not cpu))),
            (look_s / horizons_s).repeat(pools),
        )
        units = np.arange(1, max(*cpu.maximum.tolist(), *memory.maximum.tolist()) + 2)
        chances = self._rules.chances(units).reshape(len(_RESOURCES), pools, -1)
        self._worth = (horizons_s[:, None] * seen.weights)[:, :, None] * chances
        self._markets = (cpu,) if memory is cpu else (cpu, memory)
        for_memory = None if memory is cpu else exchange(self._worth[1], memory)
        return Decision(look_s, exchange(self._worth[0], cpu), for_memory)

    def explain(self) -> list[Valuation]:
        valuations = []
        for index, market in enumerate(self._markets):
            for column, pool in enumerate(self.setup.pools):
                row, held = self._row(_RESOURCES[index], pool), market.held[column]
                worth = self._worth[index, column]
                valuations.append(
                    Valuation(
                        pool,
                        _RESOURCES[index],
                        float(worth[held]),
                        float(worth[max(held - 1, 0)]),
                        tuple(worth[: market.maximum[column]].tolist()),
                        self._rules.fired(row, held + 1),
                        self._rules.progress(row),
                    )
                )
        return valuations

    def export_models(self) -> dict[str, Model]:
        return {
            pool: {
                resource: export_row(self._rules.arrays, self._row(resource, pool), _MODEL_VERSION)
                for resource in _RESOURCES
            }
            for pool in self.setup.pools
        }

    def import_models(self, models: Mapping[str, Model]) -> None:
        for pool in self.setup.pools:
            for resource in _RESOURCES:
                if (model := models.get(pool, {}).get(resource)) is not None:
                    import_row(self._rules.arrays, self._row(resource, pool), model, _MODEL_VERSION)

    def _row(self, resource: Resource, pool: str) -> int:
        pools = self.setup.pools
        return _RESOURCES.index(resource) * len(pools) + pools.index(pool)
