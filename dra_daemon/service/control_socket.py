"""The daemon's end of the control socket. Anyone may read; changing needs root."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec

from dra_daemon.errors import DraError, NoPermissionError
from dra_daemon.service.listener import Listener, read_until
from dra_daemon.service.peers import Peer, peer_of
from dra_daemon.service.protocol import (
    MAX_REQUEST_BYTES,
    OWNER_SOCKET_NAME,
    SOCKET_NAME,
    Reply,
    Request,
    plain_number,
)

_REST_PER_SECOND_OF_WORK = 9
"""So unprivileged readers together get at most a tenth of the daemon's time."""


class Asker(NamedTuple):
    name: str
    peer: Peer | None = None

    def fields(self) -> dict[str, str | int]:
        return {"by": self.name, **(self.peer._asdict() if self.peer else {})}


def _may_change(peer: Peer) -> bool:
    # A daemon that is not root also obeys its own user, who could kill it anyway.
    return peer.uid in (0, os.geteuid())


class ControlSocket:
    def __init__(self, runtime_dir: Path, answer: Callable[[Request, Asker], object]) -> None:
        """The caller holds the folder's lock, so a socket found there is stale."""
        self._answer = answer
        self._readers_turn = threading.Lock()
        self._readers_rest_until_s = 0.0
        with ExitStack() as opened:
            self._listen(runtime_dir / OWNER_SOCKET_NAME, 0o600, opened)
            self._listen(runtime_dir / SOCKET_NAME, 0o666, opened)
            self._opened = opened.pop_all()

    def close(self) -> None:
        self._opened.close()

    def _listen(self, path: Path, mode: int, opened: ExitStack) -> None:
        path.unlink(missing_ok=True)
        bound = opened.enter_context(socket.socket(socket.AF_UNIX))
        bound.bind(str(path))
        opened.callback(path.unlink, missing_ok=True)
        path.chmod(mode)
        listener = Listener(bound, self._serve, lambda client: _may_change(peer_of(client)))
        opened.callback(listener.close)

    def _serve(self, connection: socket.socket) -> None:
        reply: Reply[object]
        try:
            reply = Reply(self._handle(_read_request(connection), peer_of(connection)))
        except DraError as error:
            reply = Reply(error=str(error), exit_code=error.exit_code)
        connection.sendall(msgspec.json.encode(reply, enc_hook=plain_number) + b"\n")

    def _handle(self, request: Request, peer: Peer) -> object:
        if _may_change(peer):
            name = peer.describe(request.sudo_user) if request.changes else ""
            return self._answer(request, Asker(name, peer))
        if request.changes:
            raise NoPermissionError("only root may change what dra does. Run it with sudo.")
        with self._readers_turn:
            time.sleep(max(0, self._readers_rest_until_s - time.monotonic()))
            started_s = time.process_time()
            try:
                return self._answer(request, Asker("", peer))
            finally:
                rest_s = (time.process_time() - started_s) * _REST_PER_SECOND_OF_WORK
                self._readers_rest_until_s = time.monotonic() + rest_s


def _read_request(connection: socket.socket) -> Request:
    try:
        line = read_until(connection, b"\n", MAX_REQUEST_BYTES)
        request: Request = msgspec.json.decode(line, type=Request)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise DraError(f"the daemon did not understand the request: {error}") from None
    return request
