"""Publishes metrics where the policy asks. By default that is nowhere, and nothing is imported."""

import math
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dra_daemon.config.schema import Metrics
from dra_daemon.events import Event
from dra_daemon.service.listener import Listener
from dra_daemon.service.protocol import StatusReport
from dra_daemon.service.threads import Saver
from dra_daemon.storage import write_atomically

PUBLISH_EVERY_S = 10.0


class Exporter:
    """Scrapes get the last published report, so they never wait for the loop, nor it for them."""

    def __init__(self, saver: Saver, log: Callable[[Event], object]) -> None:
        self._saver, self._log = saver, log
        self._settings = Metrics()
        self._listener: Listener | None = None
        self._listen_failed = False
        self._report: StatusReport | None = None
        self._rendered: tuple[StatusReport | None, bytes] = (None, b"")
        self.due_s = math.inf

    def configure(self, settings: Metrics) -> None:
        old, self._settings = self._settings, settings
        if (settings.address, settings.port) != (old.address, old.port):
            self._stop_listening()
        if old.textfile and old.textfile != settings.textfile:
            self._saver.save("old metrics", partial(old.textfile.unlink, missing_ok=True))
        self.publish_soon()

    def publish_soon(self) -> None:
        self.due_s = -math.inf if self._settings.port or self._settings.textfile else math.inf

    def publish(self, report: Callable[[], StatusReport]) -> None:
        self.due_s = time.monotonic() + PUBLISH_EVERY_S
        self._report = report()
        if path := self._settings.textfile:
            self._saver.save("metrics", partial(self._write, path, running=True))
        if self._settings.port and not self._listener:
            self._listen(self._settings.address, self._settings.port)

    def close(self) -> None:
        self._stop_listening()
        if path := self._settings.textfile:
            self._saver.save("metrics", partial(self._write, path, running=False))

    def _page(self, running: bool = True) -> bytes:
        from dra_daemon.service.metrics import render

        report = self._report
        if not (running and report):
            return render(None)
        if self._rendered[0] is not report:
            self._rendered = (report, render(report))
        return self._rendered[1]

    def _write(self, path: Path, running: bool) -> None:
        write_atomically(path, self._page(running), durable=False)

    def _listen(self, address: str, port: int) -> None:
        from dra_daemon.service.metrics import serve_page

        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            bound = socket.create_server((address, port), family=family)
            self._listener = Listener(bound, partial(serve_page, self._page))
        except OSError as error:
            if not self._listen_failed:
                message = (
                    f"cannot serve metrics on {address}, port {port}: {error}; dra keeps trying"
                )
                self._log(Event("metrics_failed", message, {"port": port}, "warning"))
        self._listen_failed = self._listener is None

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener, self._listen_failed = None, False
