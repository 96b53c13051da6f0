"""What a report is made of, whether it was recorded or simulated."""

from typing import Literal

from msgspec import Struct

from dra_daemon.arrays import Floats
from dra_daemon.events import Resource


class Outcome(Struct, frozen=True):
    """Cost per second under one way of running the host."""

    name: str
    cost: float
    basis: Literal["measured", "simulated"]
    duration_s: float


class Move(Struct, frozen=True):
    time_s: float
    message: str


class Curve(Struct, frozen=True):
    pool: str
    resource: Resource
    unit_size: int
    worth: tuple[float, ...]
    learned_ratio: float


class Objective(Struct, frozen=True):
    pool: str
    under_s: float
    met_ratio: float
    """Of the time for which its latency was known."""


class Story(Struct, frozen=True, kw_only=True):
    """Tables are rows × pools, and NaN where there is no value."""

    title: str
    note: str
    dated: bool
    """Times are wall times, not seconds into a simulation."""
    dry_run: bool
    host_cpus: int
    pools: tuple[str, ...]
    weights: Floats
    exclusive: tuple[bool, ...]
    time_s: Floats
    elapsed_s: Floats
    cpu_busy: Floats
    cpu_waiting: Floats
    cpus: Floats
    """That a pool may run on. Unless it is exclusive, others may too."""
    memory_limit_bytes: Floats
    memory_working_set_bytes: Floats
    memory_waiting: Floats
    moves: list[Move]
    curves: list[Curve]
    outcomes: tuple[Outcome, ...]
    """Simulated ones had the same load, and dra's is first. Measured ones had different hours."""
    fixed_cpus: tuple[int, ...] | None = None
    """The best fixed split, where it was simulated."""
    objectives: tuple[Objective, ...] = ()
