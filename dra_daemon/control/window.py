"""Means over the samples since a policy's last look, which may be several."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import Sample


def merge(earlier: Sample | None, latest: Sample) -> Sample:
    """One sample that covers both. Levels are the latest, and rates are means."""
    if earlier is None or earlier.elapsed_s <= 0:
        return latest
    elapsed_s = earlier.elapsed_s + latest.elapsed_s
    share = latest.elapsed_s / elapsed_s

    def means(before: object, after: object, fields: Iterable[str]) -> dict[str, Floats]:
        return {
            field: (1 - share) * getattr(before, field) + share * getattr(after, field)
            for field in fields
        }

    memory = latest.memory
    if memory and earlier.memory:
        memory = replace(
            memory, **means(earlier.memory, memory, ("refault_bytes_per_s", "waiting"))
        )
    return replace(
        latest,
        elapsed_s=elapsed_s,
        measured=np.logical_and(earlier.measured, latest.measured),
        memory=memory,
        **means(earlier, latest, ("cpu_busy", "cpu_waiting")),
    )
