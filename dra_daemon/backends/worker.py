"""Slow writes off the loop's thread, and the wait that ends when they have news."""

import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeAlias, TypeVar

from msgspec import Struct

from dra_daemon.backends.interface import (
    Change,
    Failure,
    SetMemoryLimit,
    ShrinkMemory,
    Wake,
    Write,
)
from dra_daemon.errors import DraError
from dra_daemon.events import Event

Apply: TypeAlias = Callable[[Sequence[Write]], Failure | None]
"""Make the writes in order, reading each back, and stop at the first that fails."""
Reclaim: TypeAlias = Callable[[ShrinkMemory, Callable[[], bool]], None]
"""Free memory toward the limit, giving up once the second argument returns true."""
Signals: TypeAlias = Mapping[int, tuple[int, Callable[[int], Wake | None]]]
"""By descriptor: poll events to wait for, and what those that came mean to the loop."""
_Result = TypeVar("_Result")


class Progress(Struct, frozen=True):
    writing: bool
    shrinking: frozenset[str]
    wrote: bool
    """Settings may have changed since the previous report."""
    failures: tuple[Failure, ...]
    events: tuple[Event, ...]


def one_by_one(apply: Callable[[Write], None]) -> Apply:
    """For backends that write one setting at a time, and raise when that fails."""

    def apply_all(writes: Sequence[Write]) -> Failure | None:
        for write in writes:
            try:
                apply(write)
            except (OSError, DraError) as error:
                return Failure(write, cause_of(error))
        return None

    return apply_all


def in_background(name: str, job: Callable[[], _Result]) -> Future[_Result]:
    """For a job that its caller may stop waiting for."""
    outcome: Future[_Result] = Future()
    threading.Thread(None, _fulfil, name, (outcome, job), daemon=True).start()
    return outcome


def _fulfil(outcome: Future[_Result], job: Callable[[], _Result]) -> None:
    try:
        outcome.set_result(job())
    except Exception as error:
        outcome.set_exception(error)


class Lane:
    """Jobs in order, on a thread that starts with the first; or, unthreaded, by `step`."""

    def __init__(self, name: str, threaded: bool) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._arrivals = threading.Semaphore(0)
        self._thread = threading.Thread(None, self._serve, name, daemon=True) if threaded else None
        self._closed = False

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.append(job)
        self._arrivals.release()
        if self._thread and self._thread.ident is None:
            self._thread.start()

    def step(self) -> bool:
        """Run the next job, and say whether there was one."""
        if not self._jobs:
            return False
        self._jobs.popleft()()
        return True

    def close(self, timeout_s: float) -> None:
        self._closed = True
        self._arrivals.release()
        if self._thread and self._thread.is_alive():
            self._thread.join(timeout_s)

    def _serve(self) -> None:
        while self._arrivals.acquire() and not self._closed:
            self.step()


class Worker:
    """`apply` runs only on the write lane, so what it alone touches needs no lock.

    A shrink reclaims on its own lane, then passes to `apply` like any other write.
    """

    def __init__(self, apply: Apply, reclaim: Reclaim | None = None, threaded: bool = True) -> None:
        self._apply, self._reclaim, self._threaded = apply, reclaim, threaded
        self.write_lane = Lane("write", threaded)
        self.shrink_lane = Lane("shrink", threaded)
        self._lock = threading.Lock()
        self._unfinished = 0
        self._epoch = 0
        self._shrinks: dict[str, ShrinkMemory] = {}
        self._wrote = False
        self._failures: list[Failure] = []
        self._events: deque[Event] = deque(maxlen=1000)
        self._news = self._interrupted = False
        self._bell, self._bell_pull = os.pipe()
        os.set_blocking(self._bell_pull, False)
        self._signals: Signals | None = None
        self._poll = select.poll()

    @property
    def writing(self) -> bool:
        return self._unfinished > 0

    def submit(self, change: Change) -> None:
        with self._lock:
            for write in change.writes:
                if isinstance(write, SetMemoryLimit):
                    self._shrinks.pop(write.pool, None)
            self._shrinks.update({shrink.pool: shrink for shrink in change.shrinks})
        if change.writes:
            self.run(partial(self._write, change.writes, self._epoch), writing=True)
        for shrink in change.shrinks:
            self.shrink_lane.put(partial(self._shrink, shrink))

    def run(self, job: Callable[[], None], writing: bool = False) -> Future[None]:
        """Queue upkeep on the write lane. With `writing`, the loop holds its moves meanwhile."""
        outcome: Future[None] = Future()

        def attempt() -> None:
            try:
                job()
            finally:
                self._finish(writing)

        with self._lock:
            self._unfinished += writing
        self.write_lane.put(partial(_fulfil, outcome, attempt))
        return outcome

    def finish(self, job: Callable[[], None]) -> None:
        """Run `job` after the queued writes, and raise what it raises."""
        outcome = self.run(job, writing=True)
        while not self._threaded and self.write_lane.step():
            pass
        outcome.result()

    def cancel(self) -> None:
        """Drop every submitted write and shrink that has not begun."""
        with self._lock:
            self._epoch += 1
            self._shrinks.clear()

    def tell(self, event: Event) -> None:
        """Pass an event to the loop, from any thread."""
        with self._lock:
            self._events.append(event)

    def tell_upkeep_failed(self, error: Exception) -> None:
        cause = cause_of(error)
        message = f"could not keep up with the host, and will try again: {cause}"
        self.tell(Event("upkeep_failed", message, {"cause": cause}, "warning"))

    def progress(self) -> Progress:
        """Call it before reading settings back, so that they are no older than the report."""
        with self._lock:
            progress = Progress(
                self._unfinished > 0,
                frozenset(self._shrinks),
                self._wrote or self._unfinished > 0,
                tuple(self._failures),
                tuple(self._events),
            )
            self._failures.clear()
            self._events.clear()
            self._wrote = self._news = False
        return progress

    def wait(self, deadline_s: float, signals: Signals | None = None) -> Wake:
        """The deadline is on `time.monotonic`. Pass the same `signals` object until it changes."""
        signals = signals or _NO_SIGNALS
        if signals is not self._signals:
            self._signals, self._poll = signals, select.poll()
            self._poll.register(self._bell, select.POLLIN)
            for descriptor, (mask, _) in signals.items():
                self._poll.register(descriptor, mask)
        while True:
            if self._interrupted:
                self._interrupted = False
                return Wake.INTERRUPT
            if self._news:
                self._news = False
                return Wake.CHANGE
            left_s = deadline_s - time.monotonic()
            if left_s <= 0:
                return Wake.TIMER
            wake = None
            for descriptor, happened in self._poll.poll(math.ceil(min(left_s, 3600) * 1000)):
                if descriptor == self._bell:
                    os.read(descriptor, 4096)
                    continue
                if happened & (select.POLLERR | select.POLLHUP | select.POLLNVAL):
                    self._poll.unregister(descriptor)  # It would be ready for ever.
                wake = signals[descriptor][1](happened) or wake
            if wake:
                return wake

    def interrupt(self) -> None:
        self._interrupted = True
        self._ring()

    def announce(self) -> None:
        """Have the loop look at once."""
        self._news = True
        self._ring()

    def close(self) -> None:
        self.cancel()
        self.write_lane.close(timeout_s=10)
        self.shrink_lane.close(timeout_s=1)
        ends, self._bell_pull = (self._bell, self._bell_pull), -1
        if ends[1] >= 0:
            for end in ends:
                os.close(end)

    def _ring(self) -> None:
        with suppress(OSError):  # A full pipe is ringing already, and a closed one has no listener.
            os.write(self._bell_pull, b".")

    def _finish(self, writing: bool) -> None:
        with self._lock:
            self._unfinished -= writing
            self._wrote = True

    def _write(self, writes: Sequence[Write], epoch: int) -> None:
        if epoch != self._epoch:
            return
        try:
            failure = self._apply(writes)
        except Exception as error:
            failure = Failure(writes[0], cause_of(error))
        if failure:
            self._fail(failure)

    def _fail(self, failure: Failure) -> None:
        with self._lock:
            self._failures.append(failure)
        self.announce()

    def _shrink(self, shrink: ShrinkMemory) -> None:
        def cancelled() -> bool:
            return self._shrinks.get(shrink.pool) is not shrink

        def end() -> None:
            with self._lock:
                self._wrote = True
                if not cancelled():
                    del self._shrinks[shrink.pool]
            self.announce()

        def set_limit() -> None:
            if not cancelled():
                self._write((shrink,), self._epoch)
                end()

        try:
            if self._reclaim and not cancelled():
                self._reclaim(shrink, cancelled)
        except Exception as error:
            self._fail(Failure(shrink, cause_of(error)))
            end()
        else:
            self.run(set_limit)


_NO_SIGNALS: Signals = {}


def cause_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror and not error.filename:
        return error.strerror
    return str(error) if isinstance(error, OSError | DraError) else repr(error)
