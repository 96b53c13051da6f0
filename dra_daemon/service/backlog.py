"""Queue lengths that applications publish, polled off the loop's thread."""

import math
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dra_daemon.config.schema import Backlog, Config
from dra_daemon.events import Event
from dra_daemon.service.text import format_duration
from dra_daemon.service.threads import start_thread
from dra_daemon.units import MIB, format_size

MAX_SOURCE_BYTES = 4 * MIB
MAX_QUEUE_LENGTH = 1e9
_MAX_NUMBER_BYTES = 256
_POLLS_PER_MAX_AGE = 3


def read_queue_length(source: Backlog) -> tuple[float, float]:
    """The length and its age in seconds. Errors never quote the source: anyone may read them."""
    if source.file:
        content, age_s = _read_file(source.file)
    else:
        from dra_daemon.service.scrape import fetch

        content, age_s = fetch(source.url or "", source.max_age, MAX_SOURCE_BYTES), 0.0
    if len(content) > MAX_SOURCE_BYTES:
        raise ValueError(f"it is larger than {format_size(MAX_SOURCE_BYTES)}")
    if age_s > source.max_age:
        raise ValueError(f"it was last written {format_duration(age_s)} ago, beyond max_age")
    if source.metric:
        from dra_daemon.service.scrape import sum_series

        length = sum_series(content, source.metric)
    else:
        length = _only_number(content)
    if not 0 <= length <= MAX_QUEUE_LENGTH:
        raise ValueError(f"a queue length must be from 0 to {MAX_QUEUE_LENGTH:,.0f}")
    return length, age_s


def _read_file(path: Path) -> tuple[bytes, float]:
    # Opening a pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        facts = os.fstat(file.fileno())
        if not stat.S_ISREG(facts.st_mode):
            raise ValueError("it is not a regular file")
        return file.read(MAX_SOURCE_BYTES + 1), max(0.0, time.time() - facts.st_mtime)


def _only_number(content: bytes) -> float:
    with suppress(ValueError):
        if len(content) <= _MAX_NUMBER_BYTES:
            return float(content.decode("utf-8-sig"))
    raise ValueError("it must hold just one number, unless `metric` names one to read")


class _Poller:
    """One thread per source, so that a slow one holds up no other."""

    def __init__(self, source: Backlog, interval_s: float) -> None:
        self.source = source
        self.interval_s = interval_s
        self.reading: tuple[float, float] = (0.0, -math.inf)
        """The length, and the monotonic time at which it goes stale."""
        self.problem: str | None = None
        self.patience_ends_s = time.monotonic() + source.max_age
        self.stopped = threading.Event()
        start_thread("backlog", self._poll)

    def _poll(self) -> None:
        pause_s = min(self.interval_s, max(self.source.max_age / _POLLS_PER_MAX_AGE, 0.05))
        while True:
            try:
                length, age_s = read_queue_length(self.source)
            except Exception as error:
                # The last reading stands until it is stale: a writer may be halfway through.
                self.problem = getattr(error, "strerror", None) or str(error)
            else:
                self.reading = (length, time.monotonic() + self.source.max_age - age_s)
                self.problem, self.patience_ends_s = None, self.reading[1]
            if self.stopped.wait(pause_s):
                return


class Backlogs:
    """For the loop's thread. A source that goes quiet is reported once, and left out."""

    def __init__(self, log: Callable[[Event], object]) -> None:
        self._log = log
        self._pollers: dict[str, _Poller] = {}
        self.problems: dict[str, str] = {}

    def configure(self, config: Config) -> None:
        sources = {name: pool.backlog for name, pool in config.pools.items() if pool.backlog}
        for name, poller in list(self._pollers.items()):
            if (poller.source, poller.interval_s) != (sources.get(name), config.interval):
                self._pollers.pop(name).stopped.set()
                self.problems.pop(name, None)
        for name in sources.keys() - self._pollers.keys():
            self._pollers[name] = _Poller(sources[name], config.interval)

    def close(self) -> None:
        for poller in self._pollers.values():
            poller.stopped.set()

    def __call__(self) -> dict[str, float]:
        fresh = {}
        for name, poller in self._pollers.items():
            length, stale_at_s = poller.reading
            now_s = time.monotonic()
            if now_s <= stale_at_s:
                fresh[name] = length
                if self.problems.pop(name, None):
                    self._log(
                        Event("backlog_recovered", f"{name}: backlog is back", {"pool": name})
                    )
            elif name not in self.problems and (poller.problem or now_s > poller.patience_ends_s):
                self._report(name, poller)
        return fresh

    def _report(self, name: str, poller: _Poller) -> None:
        origin = poller.source.file or "its URL"
        cause = poller.problem or "nothing new within max_age"
        self.problems[name] = f"no backlog from {origin}: {cause}"
        message = f"{name}: {self.problems[name]}; going by the kernel's figures alone"
        self._log(Event("backlog_failed", message, {"pool": name, "cause": cause}, "warning"))
