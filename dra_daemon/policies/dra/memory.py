"""What each memory block is worth to each pool: stall saved as cache, or as room to grow."""

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.policies.dra import cache, growth
from dra_daemon.policies.exchange import exchange
from dra_daemon.policies.interface import Model, Observation, Proposal, Setup, Valuation

_CACHE_HORIZON_S = 30.0
_NO_ROOM_S = 1.0


class MemoryTrader:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.next_look_s = setup.interval_s
        self.wake_on_pressure = False
        self._block = 1 / setup.memory_units
        self._starts = np.arange(setup.memory_units + 1) * self._block
        self._growth = growth.Growth(len(setup.pools))
        self._cache = cache.Cache(len(setup.pools), self._block)
        self._valued: tuple[Floats, Proposal] | None = None

    def propose(self, seen: Observation) -> Proposal | None:
        memory, block, learning = seen.memory, self._block, self._setup.learning
        assert memory
        fixed = memory.unreclaimable * block
        self._growth.observe(fixed, seen.measured, seen.elapsed_s, learning)
        self._cache.observe(
            np.maximum(memory.resident * block - fixed, 0.0),
            np.maximum(memory.busy * block - fixed, 0.0),
            memory.refaults_per_s * block,
            memory.waiting,
            seen.measured,
            seen.elapsed_s,
            learning,
        )
        as_cache = self._starts - fixed[:, None]
        beyond = as_cache - self._cache.need[:, None]
        needed = np.clip(-beyond / block, 0.0, 1.0)
        saved_s = self._cache.saving(as_cache) * needed * (block * _CACHE_HORIZON_S)
        worth = seen.weights[:, None] * (saved_s + self._growth.chance(beyond) * _NO_ROOM_S)
        proposal = exchange(worth, memory)
        self._valued = worth, proposal
        return proposal

    def explain(self) -> list[Valuation]:
        if self._valued is None:
            return []
        worth, proposal = self._valued
        assert proposal.gain is not None and proposal.loss is not None
        return [
            Valuation(pool, "memory", float(gain), float(loss), tuple(curve[:-1].tolist()))
            for pool, gain, loss, curve in zip(
                self._setup.pools, proposal.gain, proposal.loss, worth, strict=True
            )
        ]

    def export_model(self, row: int) -> Model:
        return {}

    def import_model(self, row: int, model: Model) -> None:
        """Nothing is stored yet."""
