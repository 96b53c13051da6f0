"""Sizes and CPU lists as the kernel and operators write them."""

from collections.abc import Iterable
from itertools import groupby

KIB, MIB, GIB, TIB = (1024**power for power in range(1, 5))


def parse_cpu_list(text: str) -> frozenset[int]:
    """Read the kernel's list syntax, such as `0-3,8`."""
    spans = (part.partition("-") for part in text.replace(",", " ").split())
    return frozenset(cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1))


def format_cpu_list(cpus: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(cpus)), key=lambda entry: entry[1] - entry[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def format_size(size_bytes: float) -> str:
    for unit_bytes, suffix in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size_bytes) >= unit_bytes:
            return f"{round(size_bytes / unit_bytes, 1):g}{suffix}"
    return f"{size_bytes:.0f}B"
