"""PSI triggers, which wake the loop as soon as a pool starts to wait."""

import os
import select
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

from dra_daemon.backends.interface import Wake

_TRIGGERS = (b"some 50000 500000\0", b"some 100000 2000000\0")
"""Microseconds of stall, and per window. Without CAP_SYS_RESOURCE only the second is allowed."""
_LEAST_GAP_S = 0.45
"""The kernel limits each trigger to one event in 500 ms, but a pool may have several."""

Source: TypeAlias = tuple[Path, int]
"""A pressure file, and which birth of its cgroup."""


class Triggers:
    """Each trigger costs a kernel thread, and closing one is slow, so they are kept when wanted."""

    def __init__(self) -> None:
        self._descriptors: dict[Source, int | None] = {}
        self._woke_s: dict[str, float] = {}
        self.signals: dict[int, tuple[int, Callable[[int], Wake | None]]] = {}

    def watch(self, pools: Mapping[Source, str]) -> None:
        for source in self._descriptors.keys() - pools.keys():
            if (descriptor := self._descriptors.pop(source)) is not None:
                os.close(descriptor)
        for source in pools.keys() - self._descriptors.keys():
            self._descriptors[source] = _arm(source[0])
        self._woke_s = {pool: self._woke_s.get(pool, -_LEAST_GAP_S) for pool in pools.values()}
        self.signals = {
            descriptor: (select.POLLPRI, partial(self._fired, pools[source]))
            for source, descriptor in self._descriptors.items()
            if descriptor is not None
        }

    def discard_events(self) -> None:
        """An event stays pending until polled, however long ago the stall was."""
        poll = select.poll()
        for descriptor in self.signals:
            poll.register(descriptor, select.POLLPRI)
        poll.poll(0)

    def _fired(self, pool: str, happened: int) -> Wake | None:
        if happened & select.POLLERR:
            return Wake.CHANGE  # The cgroup is gone.
        now_s = time.monotonic()
        if now_s - self._woke_s[pool] < _LEAST_GAP_S:
            return None
        self._woke_s[pool] = now_s
        return Wake.PRESSURE


def _arm(path: Path) -> int | None:
    """None without PSI, or without the right to write there."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    except OSError:
        return None
    # Kernel files have no size. In a copy of a cgroup tree, a trigger would overwrite the text.
    for trigger in _TRIGGERS if os.fstat(descriptor).st_size == 0 else ():
        try:
            os.write(descriptor, trigger)
        except OSError:
            continue
        return descriptor
    os.close(descriptor)
    return None
