"""The limits as they come out on this host, and how much they leave to move."""

from collections.abc import Iterator

from msgspec import Struct

from dra_daemon.advice.finding import Finding
from dra_daemon.backends.interface import Host
from dra_daemon.config.schema import Config
from dra_daemon.control.limits import Limits
from dra_daemon.control.sharing import tiers_of

_FEWEST_USEFUL_UNITS = 3
"""With fewer to move, most of the host stays stranded in the pools' minimums."""


class PoolBounds(Struct, frozen=True):
    name: str
    weight: float
    cpus: tuple[int, int] | None
    memory_bytes: tuple[int, int] | None
    exclusive: bool


class Room(Struct, frozen=True):
    cpus: int
    movable_cpus: int
    """Between exclusive pools, and between them and all that share."""
    fence_cpus: int
    """How far the lightest pools' fence can move."""
    cpus_per_unit: int
    memory_bytes: int
    movable_memory_bytes: int | None
    """None if no pool's memory is managed."""
    block_bytes: int
    pools: tuple[PoolBounds, ...]

    @property
    def is_split(self) -> bool:
        return any(pool.cpus and pool.exclusive for pool in self.pools)


def measure_room(config: Config, host: Host) -> Room:
    limits = Limits.resolve(config, host)
    cpu, memory = limits.cpu, limits.memory
    per_unit = cpu.placer.cpus_per_unit
    spare_units = len(cpu.placer.units) - int(cpu.minimum.sum())
    spare_bytes = int(memory.host_bytes - memory.reserve_bytes - memory.minimum_bytes.sum())
    unit_spans = (cpu.maximum - cpu.minimum).clip(max=spare_units)
    byte_spans = (memory.maximum_bytes - memory.minimum_bytes).clip(max=spare_bytes)
    least, most = cpu.reach()
    tiers = tiers_of([pool for pool in cpu.sharers if pool.listed])
    lightest = tiers[-1].pools if len(tiers) > 1 else ()
    fence_units = max((int(most[pool.row]) - tiers[-1].least for pool in lightest), default=0)
    pools = tuple(
        PoolBounds(
            facts.name,
            float(limits.weights[i]),
            (int(least[i]) * per_unit, int(most[i]) * per_unit) if most[i] else None,
            _range(memory.minimum_bytes[i], byte_spans[i]) if memory.managed[i] else None,
            not config.shares(facts.name),
        )
        for i, facts in enumerate(host.pools)
    )
    # A CPU moves only if one pool can take it and another can give it.
    tradable_units = int(unit_spans.sum() - unit_spans.max(initial=0))
    return Room(
        len(host.cpus),
        min(spare_units, tradable_units) * per_unit,
        max(fence_units, 0) * per_unit,
        per_unit,
        host.memory_bytes,
        min(spare_bytes, int(byte_spans.sum())) if memory.managed.any() else None,
        memory.block_bytes,
        pools,
    )


def room_findings(room: Room) -> Iterator[Finding]:
    if room.is_split and room.movable_cpus < _FEWEST_USEFUL_UNITS * room.cpus_per_unit:
        yield Finding(
            "warning",
            "room",
            f"{room.movable_cpus} of {room.cpus} CPUs can move, too few for dra to gain much. "
            "Widen the limits, or, unless the pools need private cores, let them share the CPUs. "
            "On Linux they do so with `policy: dra` and without `exclusive`.",
        )
    if room.movable_memory_bytes is not None and room.movable_memory_bytes < room.block_bytes:
        yield Finding(
            "warning", "room", "No memory can move. Lower memory.min or raise memory.max."
        )


def _range(least: float, span: float) -> tuple[int, int]:
    return int(least), int(least + span)
