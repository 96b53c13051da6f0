"""Figures that applications publish, polled off the loop's thread."""

import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from dra_daemon.config.schema import Config, Source
from dra_daemon.events import Event
from dra_daemon.service.text import format_duration
from dra_daemon.service.threads import start_thread
from dra_daemon.units import MIB, format_size

MAX_SOURCE_BYTES = 4 * MIB
_MAX_NUMBER_BYTES = 256
_POLLS_PER_MAX_AGE = 3

Kind = TypeVar("Kind", bound=Source)
Reading = TypeVar("Reading")


def read_source(source: Source) -> tuple[bytes, float]:
    """Its content and age in seconds. Errors never quote the source: anyone may read them."""
    if source.file:
        content, age_s = _read_file(source.file)
    else:
        from dra_daemon.service.scrape import fetch

        content, age_s = fetch(source.url or "", source.max_age, MAX_SOURCE_BYTES), 0.0
    if len(content) > MAX_SOURCE_BYTES:
        raise ValueError(f"it is larger than {format_size(MAX_SOURCE_BYTES)}")
    if age_s > source.max_age:
        raise ValueError(f"it was last written {format_duration(age_s)} ago, beyond max_age")
    return content, age_s


def _read_file(path: Path) -> tuple[bytes, float]:
    # Opening a pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        facts = os.fstat(file.fileno())
        if not stat.S_ISREG(facts.st_mode):
            raise ValueError("it is not a regular file")
        return file.read(MAX_SOURCE_BYTES + 1), max(0.0, time.time() - facts.st_mtime)


def only_number(content: bytes) -> float:
    with suppress(ValueError):
        if len(content) <= _MAX_NUMBER_BYTES:
            return float(content.decode("utf-8-sig"))
    raise ValueError("it must hold just one number, unless `metric` names one to read")


class _Poller(Generic[Kind, Reading]):
    """One thread per source, so that a slow one holds up no other."""

    def __init__(
        self, source: Kind, interval_s: float, read: Callable[[Kind], tuple[Reading, float]]
    ) -> None:
        self.source, self.interval_s, self._read = source, interval_s, read
        self.latest: tuple[Reading, float] | None = None
        """With the monotonic time at which it goes stale."""
        self.problem: str | None = None
        self.patience_ends_s = time.monotonic() + source.max_age
        self.stopped = threading.Event()
        start_thread("source", self._poll)

    def _poll(self) -> None:
        pause_s = min(self.interval_s, max(self.source.max_age / _POLLS_PER_MAX_AGE, 0.05))
        while True:
            try:
                reading, age_s = self._read(self.source)
            except Exception as error:
                # The last reading stands until it is stale: a writer may be halfway through.
                self.problem = getattr(error, "strerror", None) or str(error)
            else:
                self.latest = (reading, time.monotonic() + self.source.max_age - age_s)
                self.problem, self.patience_ends_s = None, self.latest[1]
            if self.stopped.wait(pause_s):
                return


class Sources(Generic[Kind, Reading]):
    """For the loop's thread. A source that goes quiet is reported once, and left out."""

    def __init__(
        self,
        figure: str,
        new_reader: Callable[[], Callable[[Kind], tuple[Reading, float]]],
        log: Callable[[Event], object],
    ) -> None:
        """`figure` is the pools' key. A reader returns a reading and its age in seconds."""
        self._figure, self._new_reader, self._log = figure, new_reader, log
        self._pollers: dict[str, _Poller[Kind, Reading]] = {}
        self.problems: dict[str, str] = {}

    def configure(self, config: Config) -> None:
        sources = {name: getattr(pool, self._figure) for name, pool in config.pools.items()}
        for name, poller in list(self._pollers.items()):
            if (poller.source, poller.interval_s) != (sources.get(name), config.interval):
                self._pollers.pop(name).stopped.set()
                self.problems.pop(name, None)
        for name, source in sources.items():
            if source and name not in self._pollers:
                self._pollers[name] = _Poller(source, config.interval, self._new_reader())

    def close(self) -> None:
        for poller in self._pollers.values():
            poller.stopped.set()

    def __call__(self) -> dict[str, Reading]:
        fresh = {}
        for name, poller in self._pollers.items():
            latest, now_s = poller.latest, time.monotonic()
            if latest and now_s <= latest[1]:
                fresh[name] = latest[0]
                if self.problems.pop(name, None):
                    message = f"{name}: {self._figure} is back"
                    self._log(Event(f"{self._figure}_recovered", message, {"pool": name}))
            elif name not in self.problems and (poller.problem or now_s > poller.patience_ends_s):
                self._report(name, poller)
        return fresh

    def _report(self, name: str, poller: _Poller[Kind, Reading]) -> None:
        origin = poller.source.file or "its URL"
        cause = poller.problem or "nothing new within max_age"
        self.problems[name] = f"no {self._figure} from {origin}: {cause}"
        message = f"{name}: {self.problems[name]}; going by its weight and the kernel's figures"
        fields = {"pool": name, "cause": cause}
        self._log(Event(f"{self._figure}_failed", message, fields, "warning"))
