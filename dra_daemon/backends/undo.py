"""The settings that dra has replaced, on disk before it replaces them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.storage import set_aside, write_atomically

FILE_NAME = "undo.json"
RUNTIME_DROP_INS = Path("/run/systemd/system.control")
_VERSION = 2
"""Version 1 is the same without weights."""

Control: TypeAlias = Literal["cpu", "memory", "weight"]
Key: TypeAlias = tuple[str, Control]


class Original(msgspec.Struct, frozen=True, omit_defaults=True):
    target: str
    """A unit, a cgroup or a processor set."""
    resource: Control
    values: dict[str, str]
    """Whatever the backend needs to put the setting back."""
    outlives_boot: bool = False

    @property
    def key(self) -> Key:
        return self.target, self.resource


class _Header(msgspec.Struct, frozen=True):
    version: int


class _Stored(_Header, frozen=True):
    backend: str
    boot_id: str
    originals: tuple[Original, ...]


def recorded_backend(state_dir: Path) -> str | None:
    """The backend that has something to restore, if any has."""
    try:
        stored = _read(state_dir / FILE_NAME)
    except msgspec.DecodeError:
        # Only this backend keeps a second copy, beside the settings themselves.
        return "systemd" if any(RUNTIME_DROP_INS.glob("*/*.dra")) else None
    return stored.backend if stored else None


class UndoRecord:
    """Only one thread may change it; any may read `originals`, which is never changed in place."""

    def __init__(
        self,
        state_dir: Path,
        backend: str,
        boot_id: str,
        tell: Callable[[Event], None] = lambda event: None,
    ) -> None:
        """Reads the record, and writes nothing."""
        self._path, self._backend, self._boot_id = state_dir / FILE_NAME, backend, boot_id
        self._tell = tell
        self._damaged = False
        self.originals: Mapping[Key, Original] = {}
        try:
            stored = _read(self._path)
        except msgspec.DecodeError:
            stored, self._damaged = None, True
        if stored:
            self.originals = {
                original.key: original
                for original in stored.originals
                if stored.boot_id == boot_id or original.outlives_boot
            }
            if self.originals and stored.backend != backend:
                raise DraError(
                    f"{self._path} holds settings that the {stored.backend} backend changed. "
                    f"Run `dra restore` before using the {backend} backend."
                )

    def remember(self, originals: Iterable[Original]) -> None:
        """Record those not yet recorded. After an `OSError`, none of them may be replaced."""
        self.revise(original for original in originals if original.key not in self.originals)

    def revise(self, originals: Iterable[Original]) -> None:
        """Record these in place of earlier ones, as when an administrator changes a setting."""
        revised = {**self.originals, **{original.key: original for original in originals}}
        if revised != self.originals:
            self._save(revised)
            self.originals = revised

    def forget(self, keys: Iterable[Key]) -> None:
        """Call it once they are restored, or are dra's no longer."""
        gone = set(keys)
        kept = {key: original for key, original in self.originals.items() if key not in gone}
        if len(kept) < len(self.originals) or not kept:
            self.originals = kept
            # A full disk must not stop a restore. What stays behind is restored a second time.
            with suppress(OSError):
                self._save(kept)

    def _save(self, originals: Mapping[Key, Original]) -> None:
        if self._damaged:
            with suppress(FileNotFoundError):
                aside = set_aside(self._path)
                message = f"The undo record was damaged, and is now {aside}"
                self._tell(Event("undo_damaged", message, {"path": str(aside)}, "error"))
            self._damaged = False
        if not originals:
            self._path.unlink(missing_ok=True)
            return
        stored = _Stored(_VERSION, self._backend, self._boot_id, tuple(originals.values()))
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, msgspec.json.encode(stored))
        except OSError as error:
            raise OSError(
                error.errno,
                f"the original setting cannot be saved in {self._path} ({error.strerror}), so it "
                "stays as it is; make that folder writable and give it room",
            ) from error


def _read(path: Path) -> _Stored | None:
    try:
        data = path.read_text(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return None
    version = msgspec.json.decode(data, type=_Header).version
    if version > _VERSION:
        raise DraError(
            f"{path} is from a newer dra (format {version}). Run that version's `dra restore`."
        )
    return msgspec.json.decode(data, type=_Stored)
