"""Lower a cgroup's memory limit without freezing it, or blocking whoever writes the limit."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dra_daemon.backends.interface import SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.linux.files import limit_bytes, read_once
from dra_daemon.backends.linux.memory import PAGE_BYTES, cache_bytes
from dra_daemon.errors import DraError
from dra_daemon.units import MIB, format_size

_STEP_BYTES = 32 * MIB
_LONGEST_S = 5.0


def reclaim(folder: Path, limit: int, cancelled: Callable[[], bool]) -> None:
    """Ask in steps, so that a cancellation takes effect soon. `safe_limit` judges the result."""
    try:
        descriptor = os.open(folder / "memory.reclaim", os.O_WRONLY)
    except FileNotFoundError:
        return  # Before Linux 5.19, or the cgroup is gone.
    deadline_s = time.monotonic() + _LONGEST_S
    try:
        excess = _used_bytes(folder) - limit
        # A pool that reads files refills as fast as it is emptied, so the effort is bounded.
        for _ in range(2 * (excess // _STEP_BYTES + 1)):
            if excess <= 0 or cancelled() or time.monotonic() > deadline_s:
                return
            with suppress(InterruptedError):
                os.write(descriptor, b"%d" % min(excess, _STEP_BYTES))
            excess = _used_bytes(folder) - limit
    except BlockingIOError:
        return  # The kernel found nothing more to take.
    finally:
        os.close(descriptor)


def safe_limit(folder: Path, write: SetMemoryLimit | ShrinkMemory) -> int:
    """The limit to write now, in whole pages. The pool may have grown since the loop looked."""
    wanted = max(write.limit_bytes // PAGE_BYTES, 1) * PAGE_BYTES
    live, used = limit_bytes(read_once(folder / "memory.high")), _used_bytes(folder)
    if used <= wanted or (live is not None and live <= wanted):
        return wanted
    cache = cache_bytes(read_once(folder / "memory.stat"))
    # Writing the limit drops this much cache in a few milliseconds.
    at_hand = min(cache // 2, _STEP_BYTES)
    if used - wanted <= at_hand:
        return wanted
    if at_hand < _STEP_BYTES:
        raise DraError(
            f"it holds {format_size(used)}, and too little of that can be freed for a limit of "
            f"{format_size(wanted)}; the limit stays"
        )
    reachable = used if (folder / "memory.reclaim").exists() else used - at_hand
    reachable += -reachable % PAGE_BYTES
    return min(reachable, live or reachable)


def _used_bytes(folder: Path) -> int:
    return int((folder / "memory.current").read_bytes())
