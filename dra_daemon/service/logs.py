"""Events as journal entries, as lines for a terminal, or as JSON lines."""

import os
import queue
import select
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any, TextIO

from dra_daemon.config.wording import printable
from dra_daemon.events import Event
from dra_daemon.service.repeats import Repeats
from dra_daemon.service.threads import start_thread

# structlog loads rich if it can, for tracebacks that we never ask for: 5 MiB and 50 ms.
_rich_was_unloaded = sys.modules.setdefault("rich", None) is None  # type: ignore[arg-type]
import structlog  # noqa: E402

if _rich_was_unloaded:
    del sys.modules["rich"]

Entry = MutableMapping[str, Any]

MOST_WAITING = 2000
JOURNAL_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {"error": 3, "warning": 4, "info": 6}
_MESSAGE_ID_NAMESPACE = uuid.UUID("6d1f0b52-8c0e-4b7a-9a57-3f2c41d7e9b4")


def message_id(event_name: str) -> str:
    """Operators filter on these, so neither the namespace nor an event's name may change."""
    return uuid.uuid5(_MESSAGE_ID_NAMESPACE, event_name).hex


def journal_fields(level: str, entry: Entry) -> dict[str, str]:
    fields = {
        f"DRA_{key.upper()}": str(value).lower() if isinstance(value, bool) else str(value)
        for key, value in entry.items()
        if key != "message"
    }
    return fields | {
        "MESSAGE": printable(entry["message"]),
        "MESSAGE_ID": message_id(entry["event"]),
        "PRIORITY": str(_PRIORITIES[level]),
        "SYSLOG_IDENTIFIER": "dra",
    }


class _Journal:
    """`sendv` stops every Python thread while it blocks, so it is called only when there is room.

    A second socket tells. It follows each entry with an empty one, which journald discards, and
    is writable only while those are being read and the journal's queue is not full.
    """

    def __init__(self) -> None:
        from systemd.journal import sendv

        self._sendv = sendv
        self._probe = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._probe.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        self._room = select.poll()
        self._room.register(self._probe, select.POLLOUT)

    def info(self, **fields: str) -> None:
        self._probe.connect(JOURNAL_SOCKET)  # Each time, since the socket may be a new one.
        self._room.poll()
        self._sendv(*(f"{key}={text}".encode(errors="replace") for key, text in fields.items()))
        self._probe.send(b"")

    def close(self) -> None:
        self._probe.close()


class _Spool:
    """Writes on a thread of its own: a journal or a pipe can block, and the loop must not."""

    def __init__(self, sink: Any) -> None:
        self.sink = sink
        self.waiting: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = start_thread("log", self._write)

    def info(self, *line: str, **fields: str) -> None:
        self.waiting.put(partial(self.sink.info, *line, **fields))

    warning = error = info

    def close(self) -> None:
        self.waiting.put(None)
        self._thread.join()
        if isinstance(self.sink, _Journal):
            self.sink.close()

    def _write(self) -> None:
        while write := self.waiting.get():
            with suppress(OSError):
                write()


def _is_journal(stream: TextIO) -> bool:
    if "JOURNAL_STREAM" not in os.environ:
        return False
    stat = os.fstat(stream.fileno())
    return os.environ["JOURNAL_STREAM"] == f"{stat.st_dev}:{stat.st_ino}"


def _for_reading(_logger: object, _level: str, entry: Entry) -> Entry:
    """The message says all that the fields do."""
    shown = {"event": printable(entry["message"])}
    if "suppressed" in entry:
        shown["suppressed"] = entry["suppressed"]
    if "traceback" in entry:
        shown["exception"] = "\n".join(map(printable, entry["traceback"].splitlines()))
    return shown


def _stream_logger(stream: TextIO, spool: _Spool) -> Any:
    steps: list[Any]
    if stream.isatty():
        steps = [
            _for_reading,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(colors=not os.environ.get("NO_COLOR")),
        ]
    else:
        steps = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            lambda _logger, _level, entry: {"event": entry["event"], **entry},
            structlog.processors.JSONRenderer(),
        ]
    return structlog.wrap_logger(spool, steps).bind()


def _journal_logger(spool: _Spool) -> Any:
    spool.sink = _Journal()
    steps = [lambda _logger, level, entry: journal_fields(level, entry)]
    return structlog.wrap_logger(spool, steps).bind()


class Log:
    """Safe from any thread. A log that cannot be written never holds the daemon up."""

    def __init__(self, stream: TextIO, now_s: Callable[[], float] = time.monotonic) -> None:
        self._now_s = now_s
        self._lock = threading.Lock()
        self._repeats = Repeats()
        self._counts: dict[str, int] = {}
        self._lost = 0
        self._spool = _Spool(structlog.WriteLogger(stream))
        self._logger = _stream_logger(stream, self._spool)
        if _is_journal(stream):
            try:
                self._logger = _journal_logger(self._spool)
            except ImportError:
                message = "the journal gets JSON lines, not fields: install dra's [systemd] extra"
                self(Event("journal_unavailable", message, level="warning"))

    def __call__(self, event: Event, *, limited: bool = True) -> bool:
        """False if the event was dropped as a repeat."""
        self.sum_up()
        with self._lock:
            self._counts[event.name] = self._counts.get(event.name, 0) + 1
            suppressed = self._repeats.admit(event, self._now_s()) if limited else 0
        if suppressed is not None:
            self._offer(event, **({"suppressed": suppressed} if suppressed else {}))
        return suppressed is not None

    def sum_up(self, early: bool = False) -> None:
        """Once a minute, say what was dropped. Call it often: no further event may come."""
        with self._lock:
            is_due = early or self._repeats.is_due(self._now_s())
            summary = self._repeats.close_window() if is_due else None
        if summary:
            self._offer(summary)

    def close(self) -> None:
        """Waits until everything is written, so let go of the host first."""
        self.sum_up(early=True)
        self._report_losses()
        self._spool.close()

    def counts(self) -> dict[str, int]:
        """By event name, suppressed repeats included."""
        with self._lock:
            return dict(self._counts)

    def _offer(self, event: Event, **extra: int) -> None:
        if self._spool.waiting.qsize() < MOST_WAITING:
            self._report_losses()
            self._send(event, **extra)
        else:
            with self._lock:
                self._lost += 1

    def _send(self, event: Event, **extra: int) -> None:
        fields = {"event": event.name, "message": event.message, **event.fields, **extra}
        getattr(self._logger, event.level)(**fields)

    def _report_losses(self) -> None:
        with self._lock:
            lost, self._lost = self._lost, 0
        if lost:
            message = f"the log was blocked, and {lost} of its events are lost"
            self._send(Event("log_overflow", message, {"lost": lost}, "warning"))
