"""What the loop asks of a backend, and the values that pass between them."""

from enum import Enum, auto
from pathlib import Path
from typing import Protocol, TypeAlias

from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.config.schema import Config
from dra_daemon.events import Event

IDLE = 0
"""As a kernel weight: the idle class, which runs only where nothing else wants to."""
DEFAULT_WEIGHT, MOST_WEIGHT = 100, 10_000
"""Kernel weights are on the scale of cgroup v2's `cpu.weight`, from 1."""


class Cpu(Struct, frozen=True):
    """An online logical CPU. CPUs with equal `core` or `cache` numbers share one, host-wide."""

    id: int
    core: int
    cache: int = 0
    node: int = 0


class Ancestor(Struct, frozen=True):
    """A cgroup that holds a pool. dra does not set its weight."""

    name: str
    weight: int = DEFAULT_WEIGHT


class PoolFacts(Struct, frozen=True):
    """What the platform, rather than the policy file, says about a pool."""

    name: str
    min_cpus: int = 1
    max_cpus: int | None = None
    pinned_cpus: frozenset[int] = frozenset()
    memory_ceiling_bytes: int | None = None
    """A limit that the administrator had set before dra came."""
    stood_down: str | None = None
    """Why dra leaves this pool alone, such as a second writer."""
    allowed_cpus: frozenset[int] = frozenset()
    """Where the administrator let it run before dra came; empty for anywhere."""
    ancestors: tuple[Ancestor, ...] = ()
    """Outermost first, without the root. Kernel weights compare only among siblings."""
    can_weigh: bool = False
    """`SetWeight` can work."""
    can_idle: bool = False
    """So can `IDLE`, and nothing that dra needs in order to undo it runs in this pool."""


class Host(Struct, frozen=True):
    cpus: tuple[Cpu, ...]
    """Those that may be shared out: online and not isolated."""
    memory_bytes: int
    """Without huge pages that no memory limit counts. 0 if this backend manages no memory."""
    pools: tuple[PoolFacts, ...]
    """Those that exist now, in the policy's order; last `other`, if the backend has one."""
    observe_only: str | None = None
    """Why dra must not write at all, such as poold running."""
    lacks: tuple[str, ...] = ()
    """Measurements or controls that are missing, each with its consequence and its fix."""
    memory_pace_s: float = 0.0
    """The least time between two changes of memory limits."""
    first_sample_s: float = 1.0
    """How long to measure before the first look, whose split follows use."""
    slots: bool = False
    """Each job holds one unit from start to finish, so only idle units can move."""


class Holdings(Struct, frozen=True):
    """Live settings as last read back. A backend passes the same object until one changes."""

    cpus: tuple[frozenset[int], ...]
    """Where each pool may run. The sets overlap on a host that is not split."""
    memory_limit_bytes: tuple[int | None, ...]
    weights: tuple[int | None, ...] = ()
    """Kernel weights, None where there is none. Empty if the backend has none at all."""

    def weight(self, row: int) -> int | None:
        return self.weights[row] if self.weights else None


class MemorySample(Struct, frozen=True):
    """Rows of pools whose memory is not managed are zero."""

    used_bytes: Floats
    working_set_bytes: Floats
    unreclaimable_bytes: Floats
    refault_bytes_per_s: Floats
    waiting: Floats
    """Mean tasks stalled on memory. Linux shows only the share of time with any, so at most 1."""
    unmanaged_bytes: float = 0.0
    """What the kernel and everything outside the managed pools hold and cannot give back."""
    unmanaged_swappable_bytes: float = 0.0
    """The part of that which the kernel could swap out, if the host ran short."""


class SetCpus(Struct, frozen=True):
    pool: str
    cpus: frozenset[int]


class SetWeight(Struct, frozen=True):
    pool: str
    weight: int
    """`IDLE`, or from 1 to `MOST_WEIGHT`."""


class SetMemoryLimit(Struct, frozen=True):
    """Needs no reclaim. It cancels the pool's unfinished `ShrinkMemory`."""

    pool: str
    limit_bytes: int


class ShrinkMemory(Struct, frozen=True):
    """Reclaim down to the limit, then set it. If too little comes free, set nothing below use."""

    pool: str
    limit_bytes: int


Write: TypeAlias = SetCpus | SetWeight | SetMemoryLimit | ShrinkMemory


class Change(Struct, frozen=True):
    writes: tuple[SetCpus | SetWeight | SetMemoryLimit, ...] = ()
    """Applied in order, after earlier changes, each read back. A failure drops the rest."""
    shrinks: tuple[ShrinkMemory, ...] = ()
    """Slow, so run apart: they never delay `writes`."""
    rescue: bool = False
    """`writes` raises the limit of a pool about to freeze, and may overtake earlier changes."""


class Failure(Struct, frozen=True):
    write: Write
    cause: str


class Sample(Struct, frozen=True):
    """Rates and means cover the `elapsed_s` since the previous sample."""

    time_s: float
    """On the clock of `Backend.now_s`."""
    wall_time_s: float
    elapsed_s: float
    measured: Flags
    """False where a pool is stopped or its counters were reset; its readings are then zero."""
    cpu_busy: Floats
    cpu_waiting: Floats
    holdings: Holdings
    memory: MemorySample | None = None
    writing: bool = False
    """Submitted `writes` are unfinished, so `holdings` may not show them yet."""
    shrinking: frozenset[str] = frozenset()
    failures: tuple[Failure, ...] = ()
    events: tuple[Event, ...] = ()
    host_changed: bool = False
    """`Host` is out of date: the loop attaches again."""
    started: frozenset[str] = frozenset()
    """Exclusive pools in which a service has begun to start, which also ends a `wait`."""


class Wake(Enum):
    TIMER = auto()
    PRESSURE = auto()
    CHANGE = auto()
    """A write failed, a shrink ended, or the host changed."""
    INTERRUPT = auto()
    END = auto()
    """A simulated workload is over."""


class Backend(Protocol):
    def __init__(self, state_dir: Path) -> None:
        """Touch nothing yet. The undo record lives in `state_dir`."""

    def inspect(self, config: Config) -> Host:
        """Check `config` against the host, changing nothing. Raises `PolicyKeyError`."""

    def attach(self, config: Config) -> Host:
        """Start measuring these pools, leaving out any that are missing. May be called again.

        Settings that dra changed and `config` no longer lets it write are restored first.
        """

    def retake(self) -> None:
        """Forget second writers: at the next `attach` their values are the originals."""

    def now_s(self) -> float:
        """Monotonic time."""

    def sample(self) -> Sample: ...

    def submit(self, change: Change) -> None:
        """Return at once. Originals are on disk before the first write that replaces them."""

    def wait(self, deadline_s: float, on_cpu_pressure: bool, on_memory_pressure: bool) -> Wake:
        """Pressure wakes the loop at most once per 500 ms per pool."""

    def interrupt(self) -> None:
        """End the current or next `wait`. Safe from any thread and from signal handlers."""

    def restore(self, keep_cpus: bool = False) -> None:
        """Put back what the undo record holds, and block until done. Needs no `attach`."""

    def close(self) -> None:
        """Release threads and descriptors, leaving settings as they are."""
