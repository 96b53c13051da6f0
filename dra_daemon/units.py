"""Sizes and CPU lists as the kernel and operators write them."""

from collections.abc import Iterable

KIB, MIB, GIB, TIB = (1024**power for power in range(1, 5))


def parse_cpu_list(text: str) -> frozenset[int]:
    """Read the kernel's list syntax, such as `0-3,8`."""
    spans = (part.partition("-") for part in text.replace(",", " ").split())
    return frozenset(cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1))


def format_cpu_list(cpus: Iterable[int]) -> str:
    members = frozenset(cpus)
    firsts = sorted([cpu for cpu in members if cpu - 1 not in members])
    lasts = sorted([cpu for cpu in members if cpu + 1 not in members])
    spans = zip(firsts, lasts, strict=True)
    return ",".join([f"{first}-{last}" if last > first else str(first) for first, last in spans])


def format_size(size_bytes: float) -> str:
    for unit_bytes, suffix in ((TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size_bytes) >= unit_bytes:
            return f"{round(size_bytes / unit_bytes, 1):g}{suffix}"
    return f"{size_bytes:.0f}B"
