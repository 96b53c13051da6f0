"""Serve a listening socket so that no client can take time from the loop, or from root."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dra_daemon.service.threads import start_thread

MAX_UNTRUSTED_CLIENTS = 16
CLIENT_TIMEOUT_S = 2.0
_PAUSE_AFTER_UNTRUSTED_S = 0.01
_BACKLOG = 128


def read_until(connection: socket.socket, end: bytes, max_bytes: int) -> bytes:
    """Up to `end` or the end of input, within one deadline however slowly it trickles in."""
    deadline_s = time.monotonic() + CLIENT_TIMEOUT_S
    received = b""
    while end not in received:
        if len(received) >= max_bytes:
            raise ValueError(f"it is longer than {max_bytes} bytes")
        connection.settimeout(max(deadline_s - time.monotonic(), 1e-3))
        piece = connection.recv(max_bytes - len(received))
        if not piece:
            break
        received += piece
    connection.settimeout(CLIENT_TIMEOUT_S)
    return received.partition(end)[0]


class Listener:
    """Each client gets a thread. Untrusted ones are limited in number and in rate."""

    def __init__(
        self,
        bound: socket.socket,
        serve: Callable[[socket.socket], None],
        trusts: Callable[[socket.socket], bool] = lambda _: False,
    ) -> None:
        self._socket = bound
        self._serve = serve
        self._trusts = trusts
        self._seats = threading.Semaphore(MAX_UNTRUSTED_CLIENTS)
        self._closed = threading.Event()
        bound.listen(_BACKLOG)
        start_thread("listener", self._accept_all)

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Ends the blocked accept.
        self._socket.close()

    def _accept_all(self) -> None:
        while not self._closed.is_set():
            try:
                trusted = self._admit(self._socket.accept()[0])
            except OSError:
                trusted = False
            if not trusted:
                self._closed.wait(_PAUSE_AFTER_UNTRUSTED_S)

    def _admit(self, connection: socket.socket) -> bool:
        seated = False
        try:
            trusted = self._trusts(connection)
            seated = not trusted and self._seats.acquire(blocking=False)
            if trusted or seated:
                start_thread("client", partial(self._attend, connection, seated))
                return trusted
        except (OSError, RuntimeError):  # The client left, or no thread could be started.
            if seated:
                self._seats.release()
        connection.close()
        return False

    def _attend(self, connection: socket.socket, seated: bool) -> None:
        try:
            with connection, suppress(OSError):
                self._serve(connection)
        finally:
            if seated:
                self._seats.release()
