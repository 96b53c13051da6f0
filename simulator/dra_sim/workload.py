"""What the simulated backend asks of a model of the pools' work.

The backend owns the clock, holdings, wake-ups, writes and scoring. A model says only what the
pools do with what they are given. Arrays have one column per pool, in the order of `pools`.
"""

from typing import TYPE_CHECKING

from msgspec import Struct

from dra_daemon.arrays import Counts, Flags, Floats
from dra_daemon.config.simulation import STEP_S

if TYPE_CHECKING:
    from dra_sim.kernel import Kernel

MONDAY_S = 1_704_067_200.0
"""Midnight UTC on Monday 1 January 2024, where an undated workload starts."""

PRESSURE_TASKS = 0.1
"""More visible waiting than this in one step wakes the loop, as a pressure trigger would."""


class Grant(Struct, frozen=True):
    """What the pools hold. The backend passes the same object until something changes."""

    cpus: Floats
    """Logical CPUs that it may run on. A pool whose CPUs are not managed has `UNCONFINED_CPUS`."""
    memory_limit_bytes: Floats
    """Infinite where there is none."""
    reclaim_to_bytes: Floats | None = None
    """While memory is being freed: the use to get down to, and infinity for the other pools."""
    lost_cpus: Floats | None = None
    """For the one step after a move: the CPUs' worth of work that cold caches waste."""
    kernel: "Kernel | None" = None
    """While CPU lists overlap, it decides how much of `cpus` each pool gets."""


UNCONFINED_CPUS = 1e6


class Watch(Struct, frozen=True):
    """The pools whose pressure would wake the loop now. None stands for no pool."""

    cpu: Flags | None = None
    memory: Flags | None = None

    def steps_until_pressed(self, cpu_waiting: Floats) -> int:
        """How many of these steps run, the one that wakes the loop included."""
        if self.cpu is None or len(cpu_waiting) == 1:
            return len(cpu_waiting)
        pressed = ((cpu_waiting > PRESSURE_TASKS) & self.cpu).nonzero()[0]
        return int(pressed[0]) + 1 if len(pressed) else len(cpu_waiting)


class Stretch(Struct, frozen=True):
    """Some consecutive steps, one row each. The backend keeps the arrays: never reuse them."""

    waiting: Floats
    """Tasks that really wait, for CPUs or memory. This is scored; no policy sees it."""
    cpu_busy: Floats
    cpu_waiting: Floats
    memory_waiting: Floats | None = None
    refault_bytes_per_s: Floats | None = None
    """These four are what a kernel would show."""


class MemoryLevels(Struct, frozen=True):
    used_bytes: Floats
    working_set_bytes: Floats
    unreclaimable_bytes: Floats


class Bounds(Struct, frozen=True):
    """One resource as a fixed split may share it out, in units."""

    total: int
    minimum: Counts
    maximum: Counts
    unit_size: int
    """Logical CPUs, or bytes."""


class Split(Struct, frozen=True):
    """Units per pool."""

    cpus: Counts
    memory: Counts | None = None
    """None for an even split."""


class Prices(Struct, frozen=True):
    """What a waiting task costs from each of `steps` on: nothing during warm-up, then weights."""

    steps: Counts
    weights: Floats

    def at(self, steps: Counts) -> Floats:
        """One row per step and one column per pool."""
        return self.weights[self.steps.searchsorted(steps, side="right") - 1]


class WorkloadModel:
    """One run of a workload. Override `advance`, and the rest as needed."""

    pools: tuple[str, ...]
    """In the policy file's order, then `other` if the workload has it."""
    steps: int
    step_s: float = STEP_S
    wall_start_s: float = MONDAY_S
    slots: bool = False
    """See `Host.slots`. Every policy then starts at the best split, as in the paper."""
    memory_pace_s: float = 0.0

    def advance(self, steps: int, grant: Grant, watch: Watch) -> Stretch:
        """Run at least one step and at most `steps`.

        Stop after the first in which a watched pool shows more than `PRESSURE_TASKS` waiting.
        A model that always runs one step can ignore both `steps` and `watch`.
        """
        raise NotImplementedError

    def memory_levels(self) -> MemoryLevels | None:
        """As of now. A shrink ends once use is down to its limit, or to the unreclaimable."""
        return None

    def best_split(self, cpu: Bounds, memory: Bounds | None, prices: Prices) -> Split:
        """Where `static` starts. It may use hindsight, and must not advance the model."""
        raise NotImplementedError
