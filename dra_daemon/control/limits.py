"""The operator's limits, the platform's and any pins, as numbers for this host."""

import math
from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.backends.interface import Host, PoolFacts
from dra_daemon.config.rules import check_limit_order
from dra_daemon.config.schedule import variants
from dra_daemon.config.schema import OTHER, Config, Pool
from dra_daemon.control.look import Look
from dra_daemon.control.overrides import Overrides, Pin
from dra_daemon.control.placement import Placer
from dra_daemon.control.sharing import Sharer, least_reaches, tiers_of
from dra_daemon.errors import DraError, PolicyKeyError
from dra_daemon.units import MIB, format_size

_LEAST_BLOCKS = 64
_LEAST_BLOCKS_PER_POOL = 16
_MOST_BLOCKS = 65536


class CpuBounds(Struct, frozen=True):
    """In units. Both bounds are 0 where a pool's CPUs are not managed."""

    placer: Placer
    minimum: Counts
    maximum: Counts
    transfer_cost: Floats
    min_hold_s: Floats
    weights: Floats
    sharers: tuple[Sharer, ...]
    commons_row: int | None
    """In the split, this row stands for all of `sharers`, and their own bounds there are 0."""

    def reach(self) -> tuple[Counts, Counts]:
        """Each pool's own minimum, and the most that the others' minimums let it have."""
        least, spare = self.minimum.copy(), len(self.placer.units) - int(self.minimum.sum())
        most = np.minimum(self.maximum, self.minimum + max(spare, 0))
        if self.commons_row is not None:
            commons = most[self.commons_row]
            for tier in tiers_of(list(self.sharers)):
                for pool in tier.pools:
                    least[pool.row], most[pool.row] = (
                        pool.kept_clear,
                        max(min(pool.most, commons), 1),
                    )
                commons -= tier.kept_clear
        return least, most


class MemoryBounds(Struct, frozen=True):
    managed: Flags
    minimum_bytes: Floats
    maximum_bytes: Floats
    transfer_cost: Floats
    block_bytes: int
    host_bytes: int
    reserve_bytes: int
    blocks: int
    """The most that there can ever be to share out; 0 if no pool's memory is managed."""


class Limits(Struct, frozen=True):
    weights: Floats
    cpu: CpuBounds
    memory: MemoryBounds

    @classmethod
    def resolve(cls, config: Config, host: Host, pins: Mapping[str, Pin] | None = None) -> "Limits":
        """Never fails: a host can shrink under a running daemon."""
        pools = [config.pool(facts.name) for facts in host.pools]
        if not host.memory_bytes:
            pools = [replace(pool, memory=None) for pool in pools]
        pool_pins = [(pins or {}).get(facts.name, Pin()) for facts in host.pools]
        return cls(
            np.array([pool.weight for pool in pools], dtype=float),
            _cpu_bounds(config, host, pools, pool_pins),
            _memory_bounds(config, host, pools, pool_pins),
        )


def check_limits(config: Config, host: Host) -> None:
    """Raise `PolicyKeyError` if this host cannot give every pool its minimums at all hours."""
    check_limit_order(config, len(host.cpus), host.memory_bytes)
    for variant in variants(config):
        Placer(host, variant)
        _check_minimums(variant, host, {})


def check_overrides(
    new: Overrides, old: Overrides, config: Config, host: Host, last: Look | None = None
) -> None:
    """Raise `DraError` if what `new` adds cannot be met. A pool need not be running now."""
    names = list(dict.fromkeys((*config.pools, *(facts.name for facts in host.pools))))
    pins = {name: pin for name, pin in new.pins.items() if old.pins.get(name) != pin}
    for name in (*(new.paused - old.paused), *pins):
        if name not in names:
            raise DraError(f"there is no pool {name!r}; the pools are {', '.join(names)}")
    if not pins:
        return
    absent = (new.pins.keys() & config.pools.keys()) - {facts.name for facts in host.pools}
    host = replace(host, pools=(*map(PoolFacts, sorted(absent)), *host.pools))
    placer = Placer(host, config, strict=False)
    for facts, unit_cap in zip(host.pools, placer.unit_caps, strict=True):
        pin = pins.get(facts.name, Pin())
        if pin.cpus:
            _check_cpu_pin(pin.cpus, config.pool(facts.name), facts, placer, unit_cap)
        if pin.memory_bytes:
            _check_memory_pin(pin.memory_bytes, config, host, facts, last)
    try:
        for variant in variants(config):
            _check_minimums(variant, host, new.pins)
    except PolicyKeyError as error:
        shortage = error.problem.partition(";")[0]
        raise DraError(f"with this pin {shortage}; pin less, or unpin another pool") from None


def _check_cpu_pin(cpus: int, pool: Pool, facts: PoolFacts, placer: Placer, unit_cap: int) -> None:
    name, per_unit = facts.name, placer.cpus_per_unit
    if pool.cpus is None:
        raise DraError(f"{name} has `cpus: off`; remove that from the policy first")
    units = math.ceil(cpus / per_unit)
    if pool.numa_nodes and units > unit_cap:
        raise DraError(f"{name}'s numa_nodes have {unit_cap * per_unit} CPUs for it; pin no more")
    if facts.max_cpus and units * per_unit > facts.max_cpus:
        most = facts.max_cpus // per_unit * per_unit
        raise DraError(f"the host's own settings allow {name} at most {most} CPUs; pin no more")
    if units * per_unit < (least := max(facts.min_cpus, len(facts.pinned_cpus))):
        raise DraError(f"the host's own settings give {name} at least {least} CPUs; pin no less")


def _check_memory_pin(
    size_bytes: int, config: Config, host: Host, facts: PoolFacts, last: Look | None
) -> None:
    name = facts.name
    if name not in config.pools or not host.memory_bytes:
        raise DraError(f"{name}'s memory cannot be managed here; pin only --cpus")
    if config.pools[name].memory is None:
        raise DraError(f"dra does not manage {name}'s memory; give it a `memory:` key first")
    if facts.memory_ceiling_bytes and size_bytes > facts.memory_ceiling_bytes:
        raise DraError(
            f"the host's own settings limit {name} to {format_size(facts.memory_ceiling_bytes)}; "
            "pin no more, or raise that limit first"
        )
    if last and last.sample.memory and name in last.pools:
        held_bytes = last.sample.memory.unreclaimable_bytes[last.pools.index(name)]
        if size_bytes < held_bytes:
            raise DraError(
                f"{name} holds {format_size(held_bytes)} that cannot be freed, and would freeze "
                f"under {format_size(size_bytes)}; pin more than it holds"
            )


def _check_minimums(config: Config, host: Host, pins: Mapping[str, Pin]) -> None:
    limits = Limits.resolve(config, host, pins)
    names = [facts.name for facts in host.pools]
    listed = np.array([name != OTHER for name in names], dtype=bool)

    cpu = limits.cpu
    per_unit, units = cpu.placer.cpus_per_unit, len(cpu.placer.units)
    if cpu.minimum.sum() > units:
        asked = cpu.minimum.copy()
        for pool in cpu.sharers:
            asked[pool.row] = pool.kept_clear
        culprit = names[int((asked * listed).argmax())]
        unlisted = int(cpu.minimum[~listed].sum()) * per_unit + len(cpu.placer.reserved)
        keys = "cpus.min or reserve.cpus" if unlisted else "cpus.min"
        reserve = f" and the reserve {unlisted}" if unlisted else ""
        raise PolicyKeyError(
            ("pools", culprit, "cpus", "min"),
            f"the pools' minimums need {int(cpu.minimum[listed].sum()) * per_unit} CPUs{reserve}, "
            f"but this host has {len(host.cpus)}; lower {keys}, or give some pools `cpus: off`",
        )

    memory = limits.memory
    if not memory.managed.any():
        return
    shareable_bytes = memory.host_bytes - memory.reserve_bytes
    if shareable_bytes <= 0:
        raise PolicyKeyError(
            ("reserve", "memory"),
            f"this leaves the pools none of the host's {format_size(memory.host_bytes)}; "
            "reserve less",
        )
    if memory.minimum_bytes.sum() > shareable_bytes:
        raise PolicyKeyError(
            ("pools", names[int(memory.minimum_bytes.argmax())], "memory", "min"),
            f"the pools' minimums need {format_size(memory.minimum_bytes.sum())} and the reserve "
            f"{format_size(memory.reserve_bytes)}, but this host has "
            f"{format_size(memory.host_bytes)}; lower memory.min or reserve.memory",
        )
    if not memory.managed.sum() <= shareable_bytes // memory.block_bytes <= _MOST_BLOCKS:
        raise PolicyKeyError(
            ("memory_block",),
            f"this cuts the host's {format_size(shareable_bytes)} into "
            f"{shareable_bytes // memory.block_bytes} blocks, not between one a pool and "
            f"{_MOST_BLOCKS}; remove the key to have it scaled to the host",
        )


def _cpu_bounds(config: Config, host: Host, pools: list[Pool], pins: list[Pin]) -> CpuBounds:
    placer = Placer(host, config, strict=False)
    # Pinned CPUs of pools that share may overlap, so they bound only the commons.
    sharing = [facts for facts in host.pools if config.shares(facts.name)]
    pinned = placer.units_in(frozenset[int]().union(*(facts.pinned_cpus for facts in sharing)))
    ranges = [
        _unit_range(
            pool,
            PoolFacts(facts.name) if config.shares(facts.name) else facts,
            pin,
            placer,
            cap,
            len(host.cpus),
        )
        for pool, facts, pin, cap in zip(pools, host.pools, pins, placer.unit_caps, strict=True)
    ]
    sharers, commons_row = [], None
    for row, (pool, facts, pin) in enumerate(zip(pools, host.pools, pins, strict=True)):
        if config.shares(facts.name):
            least, most = ranges[row]
            # `other` has a minimum only beside exclusive pools, and keeps nothing clear.
            asked = pin.cpus or (facts.name != OTHER and pool.cpus and pool.cpus.min.value)
            listed = facts.name in config.pools
            sharers.append(Sharer(row, pool.weight, least if asked else 0, most, listed))
    if sharers:
        tiers = tiers_of(sharers)
        least = max(
            least_reaches(tiers)[0], len(pinned), *(ranges[pool.row][0] for pool in sharers)
        )
        for sharer in sharers:
            ranges[sharer.row] = 0, 0
        commons_row = tiers[0].pools[0].row
        ranges[commons_row] = least, max(least, len(placer.units))
    return CpuBounds(
        placer,
        np.array([least for least, _ in ranges], dtype=np.int64),
        np.array([most for _, most in ranges], dtype=np.int64),
        _costs([pool.transfer_cost.cpu for pool in pools], config.transfer_cost.cpu),
        np.array([pool.min_hold for pool in pools], dtype=float),
        np.array([pool.weight for pool in pools], dtype=float),
        tuple(sharers),
        commons_row,
    )


def _unit_range(
    pool: Pool, facts: PoolFacts, pin: Pin, placer: Placer, cap: int, host_cpus: int
) -> tuple[int, int]:
    if pool.cpus is None:
        return 0, 0
    # Percentages round down, so that minimums adding up to 100% fit every host.
    least = int(pin.cpus or pool.cpus.min.of(host_cpus))
    most = int(pin.cpus or (pool.cpus.max.of(host_cpus) if pool.cpus.max else host_cpus))
    if facts.max_cpus:  # It may have been lowered since the policy or the pin was checked.
        least = min(least, facts.max_cpus - facts.max_cpus % placer.cpus_per_unit)
    least_units = max(
        math.ceil(max(least, facts.min_cpus, 1) / placer.cpus_per_unit),
        sum(not facts.pinned_cpus.isdisjoint(unit) for unit in placer.units)
        if facts.pinned_cpus
        else 0,
    )
    most_units = min(min(most, facts.max_cpus or most) // placer.cpus_per_unit, cap)
    return least_units, max(least_units, most_units)


def _memory_bounds(config: Config, host: Host, pools: list[Pool], pins: list[Pin]) -> MemoryBounds:
    ranges = [
        _byte_range(pool, facts, pin, host.memory_bytes)
        for pool, facts, pin in zip(pools, host.pools, pins, strict=True)
    ]
    managed = np.array([pool.memory is not None for pool in pools], dtype=bool)
    blocks = max(_LEAST_BLOCKS, _LEAST_BLOCKS_PER_POOL * int(managed.sum()))
    scaled_block_bytes = 1 << (max(host.memory_bytes // blocks, MIB).bit_length() - 1)
    block_bytes = int(config.memory_block or scaled_block_bytes)
    reserve_bytes = int(config.reserve.memory.of(host.memory_bytes))
    return MemoryBounds(
        managed,
        np.array([least for least, _ in ranges], dtype=float),
        np.array([most for _, most in ranges], dtype=float),
        _costs([pool.transfer_cost.memory for pool in pools], config.transfer_cost.memory),
        block_bytes,
        host.memory_bytes,
        reserve_bytes,
        max((host.memory_bytes - reserve_bytes) // block_bytes, 1) if managed.any() else 0,
    )


def _byte_range(pool: Pool, facts: PoolFacts, pin: Pin, host_bytes: int) -> tuple[int, int]:
    if pool.memory is None:
        return 0, 0
    least = int(pin.memory_bytes or pool.memory.min.of(host_bytes))
    most = int(pin.memory_bytes or (pool.memory.max.of(host_bytes) if pool.memory.max else 0))
    # The administrator's own limit outranks even the policy's minimum.
    most = min(max(least, most or host_bytes), facts.memory_ceiling_bytes or 1 << 63)
    return min(least, most), most


def _costs(own: list[float | None], default: float) -> Floats:
    return np.array([default if cost is None else cost for cost in own], dtype=float)
