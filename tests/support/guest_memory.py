"""Memory loads in the guest's pools, and what the kernel shows of them. Sizes are MiB."""

import re
import time
from pathlib import Path

from support.guest import MIB, cgroup_of, counter, memory_high, until

PROGRAM = Path(__file__).parents[1] / "guest/memory_load.py"


class Load:
    """One mode of memory_load.py, run as a service in the pool's slice."""

    def __init__(self, guest, pool, arguments):
        self.pool = pool
        self._progress = guest.write(f"/run/progress-{time.monotonic_ns()}", "")
        command = f"exec python3 -IS {PROGRAM} {self._progress} {arguments}"
        self.unit = guest.run(command, f"{pool}.slice", KillSignal="SIGKILL")
        until(lambda: self.done)

    @property
    def done(self):
        return int(self._progress.read_text() or 0)

    def rates(self, period_s=2):
        """Per second: progress, MiB refaulted, and time stalled."""

        def counts():
            unit = f"{self.pool}.slice"
            refaults = counter(unit, "memory.stat", "workingset_refault_file") * 4096 / MIB
            return time.monotonic(), self.done, refaults, stalled_s(self.pool)

        before = counts()
        time.sleep(period_s)
        elapsed_s, *changes = (now - then for now, then in zip(counts(), before, strict=True))
        return [change / elapsed_s for change in changes]


def held(pool, key):
    """A line of memory.stat."""
    return counter(f"{pool}.slice", "memory.stat", key) / MIB


def stalled_s(pool):
    """On memory, since the pool began."""
    pressure = (cgroup_of(f"{pool}.slice") / "memory.pressure").read_text()
    return int(re.search(r"total=(\d+)", pressure)[1]) / 1e6


def limit(pool):
    return (memory_high(f"{pool}.slice") or 0) / MIB


def sparse_file(guest, name, mib):
    """Its holes fill the page cache like any data, without slow emulated writes."""
    path = guest.write(f"/var/tmp/{name}", "")
    with path.open("w") as file:
        file.truncate(mib * MIB)
    return path
