"""What one turn of the loop saw and did, for logs, status, metrics and history."""

from typing import Literal, TypeAlias

from msgspec import Struct

from dra_daemon.backends.interface import Holdings, Sample
from dra_daemon.events import Event
from dra_daemon.policies.interface import Decision, Observation

Mode: TypeAlias = Literal["live", "dry-run", "paused", "observing"]
PoolState: TypeAlias = Literal["live", "dry-run", "paused", "pinned", "stood-down", "observed"]


class Look(Struct, frozen=True):
    pools: tuple[str, ...]
    sample: Sample
    allocation: Holdings
    """What dra means each pool to have; in a dry run, what it would have.

    A pool that shares has all the CPUs on which it may run, whether or not dra writes that list.
    """
    seen: Observation
    decision: Decision
    """What the policy saw and answered when it was last asked."""
    events: tuple[Event, ...]


class PoolStatus(Struct, frozen=True):
    name: str
    state: PoolState
    weight: float
    min_cpus: int
    max_cpus: int
    """Both 0 where CPUs are not managed."""
    min_memory_bytes: int | None
    max_memory_bytes: int | None
    """Both None where memory is not managed."""
    stalled: bool
    """Stalled on a memory limit that dra may not raise."""
    note: str = ""
    exclusive: bool = True


class Status(Struct, frozen=True):
    mode: Mode
    policy: str
    fallback: bool
    """The policy has failed, and the simple rule stands in."""
    cpus_per_unit: int
    memory_block_bytes: int
    pools: tuple[PoolStatus, ...]
