"""Ask the running daemon."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import msgspec

from dra_daemon.errors import DraError, NoPermissionError, NotRunningError
from dra_daemon.service.protocol import (
    MAX_REQUEST_BYTES,
    OWNER_SOCKET_NAME,
    SOCKET_NAME,
    Answer,
    Flush,
    Reply,
    Request,
)


class NoAnswerError(DraError):
    pass


def ask(runtime_dir: Path, request: Request, expect: type[Answer], timeout_s: float = 30) -> Answer:
    path = runtime_dir / SOCKET_NAME
    try:
        line = msgspec.json.encode(
            msgspec.structs.replace(request, sudo_user=os.environ.get("SUDO_USER"))
        )
    except UnicodeError:
        raise DraError("that name is not valid UTF-8; `dra status` lists the pools") from None
    if len(line) >= MAX_REQUEST_BYTES:
        raise DraError("that name is too long for a pool; `dra status` lists the pools")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout_s)
            owners = runtime_dir / OWNER_SOCKET_NAME
            is_owner = os.access(owners, os.W_OK) and not connection.connect_ex(str(owners))
            if not is_owner:
                connection.connect(str(path))
            connection.sendall(line + b"\n")
            with connection.makefile("rb") as stream:
                received = stream.readline()
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise NotRunningError(
            f"not running: nothing listens at {path}. Start it with `systemctl start dra`, "
            "or give --config if it runs on another policy file."
        ) from None
    except PermissionError:
        raise NoPermissionError(f"no permission to open {path}. Run it as root.") from None
    except OSError as error:
        raise NoAnswerError(f"no answer at {path} ({error}). See `journalctl -u dra`.") from None
    if not received.endswith(b"\n"):
        raise NoAnswerError("the daemon is busy or stopping, and gave no answer. Try again.")
    try:
        reply = msgspec.json.decode(received, type=Reply[expect])  # type: ignore[valid-type]
    except msgspec.DecodeError as error:
        raise DraError(
            f"the daemon is another version of dra ({error}). Run `systemctl restart dra`."
        ) from None
    if reply.answer is None:
        refusal = DraError(reply.error)
        refusal.exit_code = reply.exit_code
        raise refusal
    return reply.answer


def flush_history(runtime_dir: Path) -> None:
    """Have the daemon write what it has buffered. With no daemon, there is nothing to write."""
    with suppress(DraError):
        ask(runtime_dir, Flush(), str, timeout_s=5)
