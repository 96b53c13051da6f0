"""Which CPUs the job has, and keeping a worker on some of them."""

import contextlib
import os


def current_cpus() -> set[int]:
    """The caller is never pinned, so its affinity follows the pool's cpuset."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def pin(pid: int, cpus: set[int]) -> None:
    """Does nothing on a system without affinity calls, whose scheduler places the workers."""
    if hasattr(os, "sched_setaffinity"):
        # The CPU or the process may just have gone; the next look notices either.
        with contextlib.suppress(OSError):
            os.sched_setaffinity(pid, cpus)
