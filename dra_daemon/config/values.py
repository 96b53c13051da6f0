"""Scalars that the policy file writes with a unit."""

from dataclasses import dataclass


class Bytes(int):
    """Written as `2GiB`."""


class Seconds(float):
    """Written as `500ms`."""


class CpuIds(frozenset[int]):
    """Written as `0-3,8`."""


@dataclass(frozen=True, slots=True)
class Amount:
    """A quantity, or a percentage of what the host has."""

    value: float
    is_percent: bool = False

    def of(self, host_total: int) -> float:
        return self.value * host_total / 100 if self.is_percent else self.value


class CpuAmount(Amount):
    """Logical CPUs."""


class MemoryAmount(Amount):
    """Bytes."""
