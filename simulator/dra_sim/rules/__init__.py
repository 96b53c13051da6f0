"""Rules to compare dra with. Those named after other programs imitate them from descriptions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

from dra_daemon.arrays import Floats
from dra_daemon.policies.interface import PolicyFactory
from dra_sim.queues import CpuQueues
from dra_sim.workload import Bounds, Prices


class Rule(Struct, frozen=True):
    """A policy, and how the loop runs it."""

    factory: PolicyFactory
    kind: Literal["own", "peer", "reference"] = "peer"
    """Only dra's own policies are held to `max_writes_per_second` and get emergency memory."""
    cpu: bool = True
    """False for a rule that manages only memory."""
    starts_at_best_split: bool = False
    slow: bool = False
    """Its period is a second or more, so its first look comes after a second, not a step."""
    learning: bool | None = None
    """None follows the policy file."""
    splits: bool = True
    """It makes every pool exclusive, whatever the policy file says."""


class Control(Struct, frozen=True):
    """No dra: every pool may run anywhere, with a kernel weight that never changes."""

    kernel_weights: Callable[[Sequence[float]], list[int]]
    """From the pools' own."""


class Unpartitioned(Struct, frozen=True):
    """An ideal in which all pools share all CPUs, so that there is nothing to move."""

    backlog: Callable[[CpuQueues, Bounds, Prices], Iterator[Floats]]
    """Yields consecutive steps' backlogs."""
