"""JSON files that carry a format version, and that are never fatal to read."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from dra_daemon.events import Event
from dra_daemon.storage import set_aside, write_atomically

Content = TypeVar("Content")

FORMAT_VERSION = 1


class _Envelope(msgspec.Struct):
    version: int
    content: msgspec.Raw = msgspec.Raw(b"null")


class StoredFile(Generic[Content]):
    def __init__(self, path: Path, kind: type[Content], log: Callable[[Event], object]) -> None:
        self.path = path
        self._kind = kind
        self._log = log
        self._unusable = False

    def load(self) -> Content | None:
        try:
            envelope = msgspec.json.decode(self.path.read_bytes(), type=_Envelope)
            if envelope.version == FORMAT_VERSION:
                return msgspec.json.decode(envelope.content, type=self._kind)
            problem = f"has format {envelope.version}, and this dra reads {FORMAT_VERSION}"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            problem = f"cannot be read ({error})"
        self.put_aside(problem)
        return None

    def put_aside(self, problem: str) -> None:
        try:
            outcome = f"it is kept as {set_aside(self.path).name}"
        except FileNotFoundError:
            return
        except OSError as error:
            self._unusable = True
            outcome = f"it could not be renamed ({error.strerror})"
        message = f"{self.path} {problem}; {outcome}, and dra goes on without it"
        self._log(Event("file_set_aside", message, {"path": str(self.path)}, "warning"))

    def save(self, content: Content) -> None:
        if self._unusable:
            set_aside(self.path)
            self._unusable = False
        envelope = _Envelope(FORMAT_VERSION, msgspec.Raw(msgspec.json.encode(content)))
        write_atomically(self.path, msgspec.json.encode(envelope))
