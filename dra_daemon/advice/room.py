"""The limits as they come out on this host, and how much they leave to move."""

from collections.abc import Iterator

from msgspec import Struct

from dra_daemon.advice.finding import Finding
from dra_daemon.backends.interface import Host
from dra_daemon.config.schema import Config
from dra_daemon.control.limits import Limits

_FEWEST_USEFUL_UNITS = 3
"""With fewer to move, most of the host stays stranded in the pools' minimums."""


class PoolBounds(Struct, frozen=True):
    name: str
    weight: float
    cpus: tuple[int, int] | None
    memory_bytes: tuple[int, int] | None


class Room(Struct, frozen=True):
    cpus: int
    movable_cpus: int
    cpus_per_unit: int
    memory_bytes: int
    movable_memory_bytes: int | None
    """None if no pool's memory is managed."""
    block_bytes: int
    pools: tuple[PoolBounds, ...]


def measure_room(config: Config, host: Host) -> Room:
    limits = Limits.resolve(config, host)
    cpu, memory = limits.cpu, limits.memory
    per_unit = cpu.placer.cpus_per_unit
    spare_units = len(cpu.placer.units) - int(cpu.minimum.sum())
    spare_bytes = int(memory.host_bytes - memory.reserve_bytes - memory.minimum_bytes.sum())
    unit_spans = (cpu.maximum - cpu.minimum).clip(max=spare_units)
    byte_spans = (memory.maximum_bytes - memory.minimum_bytes).clip(max=spare_bytes)
    pools = tuple(
        PoolBounds(
            facts.name,
            float(limits.weights[i]),
            _range(cpu.minimum[i] * per_unit, unit_spans[i] * per_unit) if cpu.maximum[i] else None,
            _range(memory.minimum_bytes[i], byte_spans[i]) if memory.managed[i] else None,
        )
        for i, facts in enumerate(host.pools)
    )
    # A CPU moves only if one pool can take it and another can give it.
    tradable_units = int(unit_spans.sum() - unit_spans.max(initial=0))
    return Room(
        len(host.cpus),
        min(spare_units, tradable_units) * per_unit,
        per_unit,
        host.memory_bytes,
        min(spare_bytes, int(byte_spans.sum())) if memory.managed.any() else None,
        memory.block_bytes,
        pools,
    )


def room_findings(room: Room) -> Iterator[Finding]:
    manages_cpus = any(pool.cpus for pool in room.pools)
    if manages_cpus and room.movable_cpus < _FEWEST_USEFUL_UNITS * room.cpus_per_unit:
        yield Finding(
            "warning",
            "room",
            f"{room.movable_cpus} of {room.cpus} CPUs can move, too few for dra to gain "
            "much. Widen the limits, or, unless the pools need private cores, share the CPUs "
            "with cpu.weight (CPUWeight= in systemd), which leaves none idle.",
        )
    if room.movable_memory_bytes is not None and room.movable_memory_bytes < room.block_bytes:
        yield Finding(
            "warning", "room", "No memory can move. Lower memory.min or raise memory.max."
        )


def _range(least: float, span: float) -> tuple[int, int]:
    return int(least), int(least + span)
