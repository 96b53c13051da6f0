"""Tell the service manager how the daemon is doing, as sd_notify(3) describes."""

import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from dra_daemon.service.threads import start_thread


class Notifier:
    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.enabled = bool(address)
        self._sender: socket.socket | None = None

    def send(self, *assignments: str) -> bool:
        """Never blocks: PID 1 may be busy with one of our own writes."""
        if self.enabled:
            with suppress(OSError):
                self._sender = self._sender or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                message = "\n".join(assignments).encode()
                self._sender.sendto(message, socket.MSG_DONTWAIT, self._address)
                return True
        return False

    def close(self) -> None:
        if self._sender:
            self._sender.close()


class Watchdog:
    """Only the loop's thread feeds it, so a hung loop is killed and restarted."""

    def __init__(self, notifier: Notifier, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self._notifier = notifier
        self._call_soon = call_soon
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        timeout_s = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6 if ours else 0
        self._period_s = timeout_s / 4 or math.inf
        self._fed_s = -math.inf if timeout_s else math.inf
        self._cancel_reminders = threading.Event()

    def feed(self) -> None:
        now_s = time.monotonic()
        if now_s - self._fed_s >= self._period_s and self._notifier.send("WATCHDOG=1"):
            self._fed_s = now_s

    def expect_looks_every(self, interval_s: float) -> None:
        """Where looks are too rare to feed it, have the loop woken in between."""
        self.close()
        if interval_s > self._period_s:
            self._cancel_reminders = cancelled = threading.Event()
            start_thread("watchdog", lambda: self._remind(cancelled))

    def close(self) -> None:
        self._cancel_reminders.set()

    def _remind(self, cancelled: threading.Event) -> None:
        while not cancelled.wait(self._period_s):
            self._call_soon(self.feed)
