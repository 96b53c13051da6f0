"""What each memory block is worth to each pool: stall saved as cache, or as room to grow."""

import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.policies.dra import cache, growth
from dra_daemon.policies.exchange import exchange_nearby
from dra_daemon.policies.interface import (
    FiredRule,
    MemoryMarket,
    Model,
    Observation,
    Proposal,
    Setup,
    Valuation,
)
from dra_daemon.policies.rows import export_row, import_row

_MODEL_VERSION = 2
"""Version 1 held the same, and also chances of growth."""
_LEAST_GAP_S = 0.9
_CALM_GAP_S = growth.HORIZON_S
_CALM_BLOCKS = 0.25
_CALM_TASKS = 0.002
_FULL_BLOCKS = 0.1
_VALUED_BLOCKS = 2048
_EXPLAINED_BLOCKS = 1024
_LONGEST_HORIZON_S = 300.0
_RECLAIM_RATIO = 0.2
_REFILL_RATIO = 0.4
"""The stall of making room in a hurry, and of losing idle cache, as shares of a refault's."""


class MemoryTrader:
    """Looks come faster than memory moves, so most of them only add to the means."""

    wake_on_pressure = False

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.next_look_s = setup.interval_s
        pools = len(setup.pools)
        self._block = 1 / setup.memory_units
        self._reach = min(max(_VALUED_BLOCKS // pools, 32), setup.memory_units)
        self._growth = growth.Growth(pools)
        self._cache = cache.Cache(pools, self._block, setup.learning)
        self._learned = {"slopes_per_s": self._cache.slopes_per_s, "trials": self._cache.trials}
        self._stall_s = self._refaults = self._zeros = np.zeros(pools)
        self._elapsed_s = self._latest_s = self._unmoved_s = 0.0
        self._valued: tuple[MemoryMarket, Floats, Proposal] | None = None
        self._still: MemoryMarket | None = None
        """The last market, if it was calm and free of stalls."""

    def propose(self, seen: Observation) -> Proposal | None:
        memory = seen.memory
        assert memory
        self._elapsed_s += seen.elapsed_s
        if memory is self._still and self._elapsed_s < _CALM_GAP_S:
            return None
        self._still = None
        self._latest_s += seen.elapsed_s
        if np.count_nonzero(memory.waiting):
            self._stall_s = self._stall_s + memory.waiting * seen.elapsed_s
            self._refaults = self._refaults + memory.refaults_per_s * seen.elapsed_s
        if self._valued and self._latest_s < min(_LEAST_GAP_S, self._setup.interval_s * 0.9):
            return None
        proposal = None
        if not self._is_calm(memory):
            self._observe(seen, memory)
            # A shortage that has lasted will last, so in time even a small gain pays for a move.
            self._unmoved_s = (self._unmoved_s + self._elapsed_s) * bool(self._cache.hurt.any())
            horizon_s = min(growth.HORIZON_S + self._unmoved_s, _LONGEST_HORIZON_S)
            prices = seen.weights[:, None] * (horizon_s / growth.HORIZON_S)
            proposal = self._trade(memory, prices)
            self._unmoved_s *= proposal.counts is memory.held
            self._valued, self._elapsed_s = (memory, prices, proposal), 0.0
        elif self._stall_s is self._zeros:
            self._still = memory
        self._stall_s = self._refaults = self._zeros
        self._latest_s = 0.0
        return proposal

    def explain(self) -> list[Valuation]:
        if self._valued is None:
            return []
        memory, prices, proposal = self._valued
        blocks = np.arange(min(self._setup.memory_units, _EXPLAINED_BLOCKS))
        curves = prices * self._stall_saved_s(memory, blocks)
        return [
            self._valuation(row, curve[: memory.maximum[row]], proposal)
            for row, curve in enumerate(curves)
        ]

    def export_model(self, row: int) -> Model:
        return export_row(self._learned, row, _MODEL_VERSION)

    def import_model(self, row: int, model: Model) -> None:
        import_row(self._learned, row, model, 1 if model.get("version") == 1 else _MODEL_VERSION)
        if any((array[row] < 0).any() for array in self._learned.values()):
            raise ValueError("the memory model is damaged: it holds negative numbers")

    def _is_calm(self, memory: MemoryMarket) -> bool:
        if self._valued is None or self._elapsed_s >= _CALM_GAP_S:
            return False
        before, _, proposal = self._valued
        return bool(
            memory.held.tolist() == proposal.counts.tolist()
            and (self._stall_s is self._zeros or self._stall_s.max() < _CALM_TASKS * self._latest_s)
            and not self._cache.hurt.any()
            and np.abs(memory.resident - before.resident).max() < _CALM_BLOCKS
        )

    def _observe(self, seen: Observation, memory: MemoryMarket) -> None:
        block = self._block
        heap = memory.unreclaimable * block
        reading = cache.Reading(
            np.maximum(memory.resident * block - heap, 0.0),
            np.maximum(memory.busy * block - heap, 0.0),
            self._refaults * (block / self._latest_s),
            self._stall_s / self._latest_s,
            # Memory that is being freed in the background does not hold the pool up.
            (memory.limit - memory.resident < _FULL_BLOCKS) & (memory.limit < memory.held + 0.5),
            seen.measured,
            self._elapsed_s,
        )
        self._cache.observe(reading)
        self._growth.observe(memory.busy * block, seen.measured, self._elapsed_s)

    def _trade(self, memory: MemoryMarket, prices: Floats) -> Proposal:
        """Only blocks near those held are valued: a host with many pools has many blocks."""
        reach = self._reach
        blocks = memory.held[:, None] + np.arange(-reach, reach)
        worth = prices * self._stall_saved_s(memory, blocks)
        change = exchange_nearby(worth, memory)
        if not change.any() and self._cache.hurt.any():
            change = exchange_nearby(worth, _of_empty_blocks(memory, self._cache.hurt))
        counts = memory.held + change if change.any() else memory.held
        return Proposal(counts, worth[:, reach], worth[:, reach - 1])

    def _stall_saved_s(self, memory: MemoryMarket, blocks: Counts) -> Floats:
        """By each pool's blocks with these numbers, over the horizon. Every row falls."""
        block, cached = self._block, self._cache
        as_cache = (blocks - memory.unreclaimable[:, None]) * block
        saved_s = cached.saving(as_cache) * (block * growth.HORIZON_S)
        ratio = np.where(as_cache < cached.size[:, None], _REFILL_RATIO, _RECLAIM_RATIO)
        chance = self._growth.chance(as_cache - cached.need[:, None])
        room_s = chance * ratio * (cached.refault_s * block)[:, None]
        # A pool that refaults or streams fills its headroom, so it is worth only what cache is.
        room_s[cached.streams] = 0.0
        room_s = np.where(cached.hurt[:, None], np.minimum(room_s, saved_s), room_s)
        in_use = np.clip((cached.defended[:, None] - as_cache) / block, 0.0, 1.0)
        return np.maximum(saved_s * in_use, room_s)

    def _valuation(self, row: int, curve: Floats, proposal: Proposal) -> Valuation:
        assert proposal.gain is not None and proposal.loss is not None
        cached = self._cache
        rules = zip(cache.RULES, cached.fired[row], cached.outputs_per_s[row], strict=True)
        progress = cached.fired[row] @ cached.trials[row] / cache.MOST_TRIALS
        note = ""
        if cached.streams[row]:
            note = "it stalls on reclaim but does not refault, so more cache would not help"
        elif cached.thrashes[row]:
            note = "it refaults, but hardly less when it has more memory"
        return Valuation(
            self._setup.pools[row],
            "memory",
            float(proposal.gain[row]),
            float(proposal.loss[row]),
            tuple(curve.tolist()),
            tuple(FiredRule(name, float(on), float(out)) for name, on, out in rules if on > 0),
            float(progress),
            note,
            can_use_more=not cached.streams[row],
        )


def _of_empty_blocks(memory: MemoryMarket, hurt: Flags) -> MemoryMarket:
    """No transfer cost keeps a pool refaulting at its limit beside memory that nobody uses."""
    filled = np.ceil(memory.resident).astype(np.int64)
    return replace(
        memory,
        minimum=np.where(hurt, memory.held, np.clip(filled, memory.minimum, memory.held)),
        maximum=np.where(hurt & (filled >= memory.held), memory.maximum, memory.held),
        transfer_cost=np.zeros_like(memory.transfer_cost),
    )
