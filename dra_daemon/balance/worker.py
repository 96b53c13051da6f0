"""One worker process: the loop it runs, and the handle that the balancer holds."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from dra_daemon.balance.affinity import pin
from dra_daemon.balance.split import Speed

EXIT_GRACE_SECONDS = 1.0


class WorkerError(RuntimeError):
    """A worker died, or raised an exception that cannot cross between processes."""


@dataclass(frozen=True)
class Chunk:
    step: int
    indices: range
    sent_at_seconds: float


class Worker:
    def __init__(self, function: Callable[..., Any], cpu: int) -> None:
        self.cpu = cpu
        self.speed = Speed()
        self.chunk: Chunk | None = None
        self._step_of_shared: int | None = None
        self.connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=_serve, args=(function, theirs), name=f"dra-balance-{cpu}", daemon=True
        )
        with theirs:
            self._process.start()

    def place(self, cpus: set[int]) -> None:
        """Pin to its own CPU or, once the job has lost that one, to those that are left."""
        assert self._process.pid is not None
        pin(self._process.pid, {self.cpu} if self.cpu in cpus else cpus)

    def send(self, step: int, indices: range, items: Sequence[Any], shared: bytes) -> None:
        """Start a chunk. The pickled `shared` arguments travel only once in each step."""
        news = None if step == self._step_of_shared else shared
        message = pickle.dumps((items[indices.start : indices.stop], news))
        self._step_of_shared = step
        self.chunk = Chunk(step, indices, time.monotonic())
        try:
            self.connection.send_bytes(message)
        except ConnectionError:
            raise self._death() from None

    def receive(self) -> tuple[Chunk, list[Any] | Exception]:
        """The chunk that was running, with its results or what the function raised."""
        try:
            message = self.connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        chunk, self.chunk = self.chunk, None
        assert chunk is not None
        self.speed = self.speed.after(len(chunk.indices), time.monotonic() - chunk.sent_at_seconds)
        return chunk, pickle.loads(message)

    def check_alive(self) -> None:
        """A child of the worker can hold the connection open after the worker has died."""
        if not self._process.is_alive():
            raise self._death()

    def stop(self) -> None:
        if self.chunk is None:
            # An orderly exit flushes what the function printed.
            with contextlib.suppress(ConnectionError):
                self.connection.send_bytes(b"")
            self._process.join(EXIT_GRACE_SECONDS)
        self._process.kill()
        self._process.join()
        self._process.close()
        self.connection.close()

    def _death(self) -> WorkerError:
        self._process.join(EXIT_GRACE_SECONDS)
        code = self._process.exitcode
        if code is None:
            fate = "closed its connection"
        elif code < 0:
            fate = f"died of signal {-code} ({signal.strsignal(-code)})"
        else:
            fate = f"exited with status {code}"
        held = self.chunk.indices if self.chunk else None
        doing = f"it held items {held[0]} to {held[-1]}" if held else "idle"
        return WorkerError(f"the worker on CPU {self.cpu} {fate} while {doing}")


def _serve(function: Callable[..., Any], connection: Connection) -> None:
    # Ctrl-C reaches the whole process group; the caller alone decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    shared: tuple[Any, ...] = ()
    with contextlib.suppress(EOFError, ConnectionError):
        while message := connection.recv_bytes():
            try:
                items, news = pickle.loads(message)
                if news is not None:
                    shared = pickle.loads(news)
                reply = pickle.dumps([function(item, *shared) for item in items])
            except Exception as error:
                reply = _pickle_error(error)
            connection.send_bytes(reply)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _pickle_error(error: Exception) -> bytes:
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        error.add_note(f"In the worker:\n{trace}")
        message = pickle.dumps(error)
        pickle.loads(message)  # Exceptions with their own constructor often fail only here.
    except Exception:
        return pickle.dumps(WorkerError(f"a worker raised an exception:\n{trace}"))
    return message
