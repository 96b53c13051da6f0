"""Calls to systemd over the system bus, which may stall or restart at any time."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jeepney import DBusAddress, HeaderFields, Message, MessageType, Properties, new_method_call
from jeepney.io.blocking import DBusConnection, open_dbus_connection

from dra_daemon.errors import DraError

_NAME = "org.freedesktop.systemd1"
_PATH = "/org/freedesktop/systemd1"
_MANAGER = DBusAddress(_PATH, _NAME, f"{_NAME}.Manager")
_BATCH = 64
"""The bus refuses a client that awaits more than 128 replies."""
_NOT_REACHED = re.compile(r"org\.freedesktop\.DBus\.Error\.(NoReply|Time|ServiceUnknown|NameHas)")


class BusError(DraError):
    """No answer came, so the call may or may not have taken effect."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"systemd does not answer over D-Bus ({cause}); see `systemctl status dbus`"
        )


class Reply(NamedTuple):
    value: Any
    refusal: str | None = None


def manager_call(method: str, signature: str | None = None, *arguments: object) -> Message:
    return new_method_call(_MANAGER, method, signature, arguments)


def version_call() -> Message:
    return Properties(_MANAGER).get("Version")


def owner_call(cgroup: Path) -> Message:
    """Answered with the `unit_path` of the nearest unit at or above the cgroup, or refused."""
    return manager_call("GetUnitByControlGroup", "s", f"/{cgroup}")


def unit_path(unit: str) -> str:
    label = re.sub(r"^\d|[^A-Za-z0-9]", lambda match: f"_{ord(match[0]):02x}", unit)
    return f"{_PATH}/unit/{label}"


def property_call(unit: str, name: str, of_type: bool = True) -> Message:
    """Cgroup properties belong to the interface of the unit's type, the rest to `Unit`."""
    interface = unit.rpartition(".")[2].capitalize() if of_type else "Unit"
    return Properties(DBusAddress(unit_path(unit), _NAME, f"{_NAME}.{interface}")).get(name)


class Bus:
    """For one thread. It connects when first used, and again after any trouble."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._connection: DBusConnection | None = None

    def call(self, calls: Sequence[Message], timeout_s: float | None = None) -> list[Reply]:
        """Send the calls together. All must be safe to repeat. The timeout is for each reply."""
        replies: list[Reply] = []
        while len(replies) < len(calls):
            was_open = self._connection is not None
            try:
                replies += self._exchange(calls[len(replies) :][:_BATCH], timeout_s)
            except (OSError, ValueError) as error:
                # Calls must not pile up behind a stall, to land long after they were meant.
                self.close()
                if not was_open or isinstance(error, TimeoutError):
                    raise BusError(str(error) or "timed out") from error
        return replies

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _exchange(self, calls: Sequence[Message], timeout_s: float | None) -> list[Reply]:
        if self._connection is None:
            self._connection = open_dbus_connection("SYSTEM", auth_timeout=self._timeout_s / 2)
        connection = self._connection
        replies: dict[int, Reply | None] = {}
        for call in calls:
            serial = next(connection.outgoing_serial)
            connection.send(call, serial=serial)
            replies[serial] = None
        while None in replies.values():
            message = connection.receive(timeout=timeout_s or self._timeout_s)
            if (serial := message.header.fields.get(HeaderFields.reply_serial)) in replies:
                replies[serial] = _reply(message)
        return [reply for reply in replies.values() if reply]


def _reply(message: Message) -> Reply:
    first = message.body[0] if message.body else None
    if message.header.message_type != MessageType.error:
        is_variant = message.header.fields.get(HeaderFields.signature) == "v"
        return Reply(message.body[0][1] if is_variant else first)
    name = message.header.fields[HeaderFields.error_name]
    if _NOT_REACHED.match(name):
        raise BusError(first or name)
    return Reply(None, str(first or name))
