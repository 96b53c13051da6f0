"""What passes over the control socket: one JSON line each way. Commands import it: no numpy."""

from typing import Annotated, Any, ClassVar, Generic, Literal, SupportsIndex, TypeAlias, TypeVar

from msgspec import Meta, Struct

from dra_daemon.events import Event, Resource

SOCKET_NAME = "control.sock"
OWNER_SOCKET_NAME = "owner.sock"
"""The same service for the daemon's own user only, so that no other can fill its queue."""
MAX_REQUEST_BYTES = 4096
SHORTEST_TRIAL_S, LONGEST_TRIAL_S = 120, 7 * 86400

Answer = TypeVar("Answer")
Quantity: TypeAlias = Annotated[int, Meta(ge=1, le=2**62)]
Against: TypeAlias = Literal["off", "weights"]
ObjectiveState: TypeAlias = Literal["met", "missed", "missed elsewhere", "no requests", "no source"]
"""`missed elsewhere` is for another cause than waiting for CPUs or memory."""
Outcome: TypeAlias = Literal["helps", "hurts", "no difference"]


def plain_number(value: Any) -> int | float:
    """An `enc_hook` for numpy's scalars and for the policy file's `Bytes` and `Seconds`."""
    return int(value) if isinstance(value, SupportsIndex) else float(value)


class _Request(Struct, frozen=True, kw_only=True, tag_field="command", tag=str.lower):
    changes: ClassVar[bool] = True
    sudo_user: str | None = None
    """For the log only. Permission goes by the socket's peer credentials."""


class Status(_Request, frozen=True):
    changes = False


class Explain(_Request, frozen=True):
    changes = False


class Flush(_Request, frozen=True):
    """Write the buffered history, so that a reader finds the last minute too."""

    changes = False


class Reload(_Request, frozen=True):
    pass


class Restore(_Request, frozen=True):
    pass


class Pause(_Request, frozen=True):
    pool: str | None = None


class Resume(_Request, frozen=True):
    pool: str | None = None


class Pin(_Request, frozen=True):
    pool: str
    cpus: Quantity | None = None
    memory_bytes: Quantity | None = None
    duration_s: Annotated[float, Meta(gt=0, le=1e9)] | None = None


class Unpin(_Request, frozen=True):
    pool: str | None = None


class StartTrial(_Request, frozen=True):
    duration_s: Annotated[float, Meta(ge=SHORTEST_TRIAL_S, le=LONGEST_TRIAL_S)]
    against: Against = "off"


class CancelTrial(_Request, frozen=True):
    pass


class ShowTrial(_Request, frozen=True):
    changes = False


Override: TypeAlias = Pause | Resume | Pin | Unpin
Request: TypeAlias = (
    Status | Explain | Flush | Reload | Restore | Override | StartTrial | CancelTrial | ShowTrial
)


class Reply(Struct, Generic[Answer], frozen=True):
    answer: Answer | None = None
    error: str = ""
    exit_code: int = 0


class TimedEvent(Struct, frozen=True):
    time_s: float
    """Wall time, as everywhere in this module."""
    event: Event


class CpuReport(Struct, frozen=True):
    count: int
    ids: str
    """What dra means the pool to have; in a dry run, what it would have."""
    live_ids: str
    min: int
    max: int
    exclusive: bool = True
    fenced: bool = False
    """A fence keeps it off some CPUs on which it could otherwise run."""
    clear: int | None = None
    """How many of its CPUs no lighter pool may run on. None if there is no lighter pool."""
    kernel_weight: int | None = None
    live_kernel_weight: int | None = None
    """0 stands for the idle class."""


class MemoryReport(Struct, frozen=True):
    limit_bytes: int | None
    live_limit_bytes: int | None
    min_bytes: int
    max_bytes: int
    used_bytes: int
    working_set_bytes: int
    waiting: float
    stalled: bool


class ObjectiveReport(Struct, frozen=True):
    quantile: float
    under_s: float
    state: ObjectiveState
    latency_s: float | None
    urgency: float
    """What the pool's weight is multiplied by."""
    judged_s: float
    met_s: float
    """For how long the last ten seconds had requests, and for how long they met it."""


class PoolReport(Struct, frozen=True):
    name: str
    state: str
    weight: float
    measured: bool
    busy: float
    waiting: float
    """Both are means over the last second."""
    busy_total_s: float
    waiting_total_s: float
    cpus: CpuReport | None
    memory: MemoryReport | None
    backlog: float | None
    learned: float | None
    notes: tuple[str, ...]
    objective: ObjectiveReport | None = None


class Core(Struct, frozen=True):
    node: int
    cpus: tuple[int, ...]


class ServiceReport(Struct, frozen=True):
    version: str
    pid: int
    backend: str
    uptime_s: float
    config_path: str
    config_digest: str
    reload_error: str | None
    restored: bool
    """`dra restore` holds the daemon in dry-run."""
    looks: int
    event_counts: dict[str, int]
    move_counts: dict[str, int]
    trial: str | None = None
    """What the running trial is doing."""


class StatusReport(Struct, frozen=True):
    time_s: float
    """Of the last look."""
    mode: str
    policy: str
    learning: bool
    fallback: bool
    host_cpus: int
    host_memory_bytes: int
    pools: tuple[PoolReport, ...]
    missing_pools: tuple[str, ...]
    moves: tuple[TimedEvent, ...]
    warnings: tuple[str, ...]
    cores: tuple[Core, ...]
    service: ServiceReport


class Rule(Struct, frozen=True):
    condition: str
    strength: float
    output: float


class Worth(Struct, frozen=True):
    """One pool's place in one market, in units."""

    pool: str
    state: str
    held: int
    minimum: int
    maximum: int
    busy: float
    waiting: float
    transfer_cost: float
    gain: float | None = None
    loss: float | None = None
    """Both None under a policy that puts no value on units."""
    curve: tuple[float, ...] = ()
    rules: tuple[Rule, ...] = ()
    learned: float | None = None
    note: str = ""
    change: int | None = None
    """What the policy added to `held` at this look. None in history that lacks it."""


class MarketReport(Struct, frozen=True):
    resource: Resource
    unit_size: int
    """Logical CPUs, or bytes."""
    pools: tuple[Worth, ...]


class Fence(Worth, frozen=True, kw_only=True):
    """A pool that shares CPUs. It holds the units that its fence lets it run on.

    Pools of one tier have one fence, so each shows the tier's whole gain and loss.
    """

    weight: float
    tier: int
    """0 for the heaviest pools, and so on; -1 for one that nothing fences."""
    idle: bool
    harm: float | None = None
    """What one unit more would cost the heavier pools."""
    relief: float | None = None
    """What one unit less would be worth to them."""


class FenceReport(Struct, frozen=True):
    unit_size: int
    units: int
    pools: tuple[Fence, ...]
    note: str = ""


class Explanation(Struct, frozen=True):
    time_s: float
    mode: str
    policy: str
    fallback: bool
    markets: tuple[MarketReport, ...]
    moves: tuple[TimedEvent, ...] = ()
    fences: FenceReport | None = None
    objectives: dict[str, ObjectiveReport] = {}

    def pool_names(self) -> list[str]:
        traders = [worth for market in self.markets for worth in market.pools]
        sharers = self.fences.pools if self.fences else ()
        return list(dict.fromkeys(worth.pool for worth in (*sharers, *traders)))


class Contrast(Struct, frozen=True):
    on: float
    off: float
    low: float
    high: float
    """The 95% confidence interval of `on - off`."""


class PoolContrast(Struct, frozen=True):
    """None where too few pairs of blocks have the figure."""

    name: str
    waiting: Contrast | None
    busy: Contrast | None
    latency_s: Contrast | None


class TrialReport(Struct, frozen=True):
    state: Literal["running", "finished", "cancelled"]
    against: Against
    started_s: float
    block_s: float
    pairs: int
    measured_pairs: int
    outcome: Outcome | None
    cost: Contrast | None
    """The sum of weight times waiting tasks."""
    pools: tuple[PoolContrast, ...]
    cause: str = ""
    """Why it was cancelled."""
