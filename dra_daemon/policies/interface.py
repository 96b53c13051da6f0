"""What a policy sees, and what it answers.

Quantities are in units: a CPU unit is what placement moves (a whole core where there is SMT),
and a memory unit is a block.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from msgspec import Struct

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.config.frl import FrlSettings
from dra_daemon.events import Event, Resource

Model: TypeAlias = dict[str, Any]
"""What was learned about one pool, as JSON values."""


class Setup(Struct, frozen=True):
    """Fixed for a policy's life. When it changes, a new policy inherits the models."""

    pools: tuple[str, ...]
    cpu_units: int
    memory_units: int
    """Neither market ever holds more than these."""
    interval_s: float = 1.0
    learning: bool = True
    slots: bool = False
    """Each job holds one unit from start to finish, as in the paper."""
    frl: FrlSettings = FrlSettings()
    splits: bool = True
    shares: bool = False
    """Whether any pool is exclusive, and whether any shares."""


class Market(Struct, frozen=True):
    """One resource. `held` is within the bounds, and an answer must keep its sum.

    A pool that takes no part has `minimum == held == maximum`, often 0.
    """

    held: Counts
    minimum: Counts
    maximum: Counts
    transfer_cost: Floats
    busy: Floats
    """Units in use; for memory, the working set."""
    waiting: Floats


class MemoryMarket(Market, frozen=True):
    limit: Floats
    """The live limit, which trails `held` while memory is being freed."""
    resident: Floats
    unreclaimable: Floats
    refaults_per_s: Floats


class FenceMarket(Market, frozen=True):
    """The pools that share CPUs. A pool holds the units that its fence lets it run on.

    So holdings overlap, and have no sum to keep. Pools of one `tier` have one fence, and a lighter
    tier never holds more than a heavier one. A pool that does not share holds 0.
    """

    units: int
    """All that are shared. A pool that holds them all has no fence."""
    weights: Floats
    """As the policy file gives them. They rank the pools, whatever their waiting is priced at."""
    tiers: Counts
    """0 for the heaviest pools, and so on; -1 for those that nothing fences."""
    usable: Counts
    """The most that a pool may run on wherever its fence is, as under `cpus.max`."""
    idle: Flags
    """In the idle class now."""
    can_idle: Flags
    in_force: bool
    """The host has been set like this, so the measurements show what it does."""


class Observation(Struct, frozen=True):
    """Means over the `elapsed_s` since the policy's previous look."""

    time_s: float
    wall_time_s: float
    elapsed_s: float
    woken: bool
    """Pressure cut the wait short, so any waiting is probably recent."""
    measured: Flags
    """Learn nothing from rows that are False."""
    weights: Floats
    cpu: Market
    memory: MemoryMarket | None = None
    fences: FenceMarket | None = None
    """None where all pools are exclusive."""


class Proposal(Struct, frozen=True):
    counts: Counts
    gain: Floats | None = None
    """What one unit more than `held` is worth to each pool."""
    loss: Floats | None = None
    """What one unit less would cost it."""


class FenceProposal(Proposal, frozen=True, kw_only=True):
    """`gain` and `loss` are a pool's own, as its fence opens or closes by a unit."""

    idle: Flags
    harm: Floats | None = None
    """What opening a pool's fence by a unit would cost the pools that it shields."""
    relief: Floats | None = None
    """What closing it by a unit would be worth to them."""
    note: str = ""
    """Why, with the figures that decided it."""


class Decision(Struct, frozen=True):
    next_look_s: float
    """From now."""
    cpu: Proposal | None = None
    memory: Proposal | None = None
    """None keeps what is held."""
    wake_on_pressure: bool = False
    events: tuple[Event, ...] = ()
    fences: FenceProposal | None = None


class FiredRule(Struct, frozen=True):
    condition: str
    strength: float
    output: float


class Valuation(Struct, frozen=True):
    """How a policy valued one resource for one pool at its last look."""

    pool: str
    resource: Resource
    gain: float
    loss: float
    curve: tuple[float, ...] = ()
    """The worth of the first unit, the second, and so on."""
    rules: tuple[FiredRule, ...] = ()
    progress: float = 0.0
    """From 0, all prior, to 1, learned."""
    note: str = ""
    """Anything else an operator should know, such as why a waiting pool is given no more."""
    can_use_more: bool = True
    """False where the pool waits, but more units would not help."""


class Policy:
    """The base of all policies. Rules that learn nothing override only `decide`."""

    follows_host = False
    """While True, dra writes nothing and shows the policy another manager's allocations."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def decide(self, seen: Observation) -> Decision:
        raise NotImplementedError

    def explain(self) -> list[Valuation]:
        return []

    def export_models(self) -> dict[str, Model]:
        """By pool name."""
        return {}

    def import_models(self, models: Mapping[str, Model]) -> None:
        """Pools and host size may differ from the exporter's. Raises if a model is damaged."""


PolicyFactory: TypeAlias = Callable[[Setup], Policy]
