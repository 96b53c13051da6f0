"""The settings that dra has replaced, on disk before it replaces them."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.storage import set_aside, write_atomically

FILE_NAME = "undo.json"
RUNTIME_DROP_INS = Path("run/systemd/system.control")
"""Where the systemd backend keeps its notes, below the root."""
_NOTES = "written"
_VERSION = 2
"""Version 1 is the same without weights."""

Control: TypeAlias = Literal["cpu", "memory", "weight"]
CONTROLS: tuple[Control, ...] = ("memory", "weight", "cpu")
"""In the order of a restore: what can freeze or starve a pool goes first."""
IDLE_CLASS = "idle"
"""As the text of a weight."""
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

    @property
    def value(self) -> str:
        """In version 1, each backend had its own name for it."""
        return next(self.values[k] for k in ("value", "text", "cpus", "cap") if k in self.values)


class Claim(msgspec.Struct, frozen=True):
    """A second copy of an original, with what dra last wrote. Its file, a note, is never synced."""

    state_dir: str
    original: Original
    value: str | None = None
    """The last one read back; None if that is not known."""
    fence: bool = False
    """It was written while no pool was exclusive."""
    stamp: str | None = None
    """Of the systemd drop-in that holds `value`."""
    pending: tuple[str, ...] = ()
    """Sent to systemd since then, and perhaps applied."""
    raised: tuple[str, ...] = ()
    """A memory limit that the kernel has been given ahead of systemd, then the one it replaced."""
    backend: str = "systemd"
    boot_id: str = ""
    """Empty in version 1, whose notes all ended with the boot."""
    version: int = _VERSION

    @classmethod
    def load(cls, path: Path) -> "Claim | None":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def knows(self, live: str) -> bool:
        return live in (self.value, *self.pending, *self.raised)


class _Header(msgspec.Struct, frozen=True):
    version: int


class _Stored(_Header, frozen=True):
    backend: str
    boot_id: str
    originals: tuple[Original, ...]


def recorded_backend(state_dir: Path) -> str | None:
    """The backend that has something to restore, if any has."""
    with suppress(msgspec.DecodeError):
        if stored := _read(state_dir / FILE_NAME):
            return stored.backend
    return next((claim.backend for _, claim in _notes(state_dir, Path("/"))), None)


def recorded_originals(state_dir: Path) -> list[Original]:
    """From both copies, and of whichever boot."""
    noted = [claim.original for _, claim in _notes(state_dir, Path("/"))]
    with suppress(msgspec.DecodeError):
        if stored := _read(state_dir / FILE_NAME):
            return [*stored.originals, *noted]
    return noted


def is_damaged(state_dir: Path) -> bool:
    try:
        _read(state_dir / FILE_NAME)
    except msgspec.DecodeError:
        return True
    return False


class UndoRecord:
    """Only one thread may change it; any may read `originals`, which is never changed in place."""

    def __init__(
        self,
        state_dir: Path,
        backend: str,
        boot_id: str,
        tell: Callable[[Event], None] = lambda event: None,
        root: Path = Path("/"),
    ) -> None:
        """Reads the record, and writes nothing."""
        self.path, self._backend, self._boot_id = state_dir / FILE_NAME, backend, boot_id
        self._tell, self._root, self.notes_folder = tell, root, state_dir / _NOTES
        self._damaged = False
        self._stale_notes: list[Path] = []
        self.originals: Mapping[Key, Original] = {}
        try:
            stored = _read(self.path)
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
                    f"{self.path} holds settings that the {stored.backend} backend changed. "
                    f"Run `dra restore` before using the {backend} backend."
                )

    def claims(self) -> dict[Key, Claim]:
        """Either copy of an original will do, should the other be lost."""
        claims = {key: self.new_claim(original) for key, original in self.originals.items()}
        for path, claim in _notes(self.path.parent, self._root):
            if claim.boot_id not in ("", self._boot_id) and not claim.original.outlives_boot:
                self._stale_notes.append(path)
            elif claim.backend == self._backend:
                claims[claim.original.key] = claim
        return claims

    def new_claim(self, original: Original) -> Claim:
        state_dir = str(self.path.parent.resolve())
        return Claim(state_dir, original, backend=self._backend, boot_id=self._boot_id)

    def save_note(self, claim: Claim) -> None:
        """In place, with one write: that is cheap, whole after a kill, and works on a full disk."""
        path, data = self._note_path(claim.original.key), msgspec.json.encode(claim)
        try:
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
                file.write(data.ljust(os.fstat(file.fileno()).st_size))
        except OSError:
            # That must not stop a move. With no note, whatever is live counts as dra's.
            self.remove_note(claim.original.key)

    def remove_note(self, key: Key) -> None:
        with suppress(OSError):
            self._note_path(key).unlink()
            self.notes_folder.rmdir()

    def remember(self, originals: Iterable[Original]) -> None:
        """Record those not yet recorded. After an `OSError`, none of them may be replaced."""
        self.revise(original for original in originals if original.key not in self.originals)

    def revise(self, originals: Iterable[Original]) -> None:
        """Record these in place of earlier ones, as when an administrator changes a setting."""
        if changed := {o.key: o for o in originals if self.originals.get(o.key) != o}:
            revised = {**self.originals, **changed}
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

    def _note_path(self, key: Key) -> Path:
        name = hashlib.sha256(key[0].encode(errors="replace")).hexdigest()[:32]
        return self.notes_folder / f"{name}-{key[1]}.dra"

    def _save(self, originals: Mapping[Key, Original]) -> None:
        if self._damaged:
            with suppress(FileNotFoundError):
                aside = set_aside(self.path)
                message = f"The undo record was damaged, and is now {aside}"
                self._tell(Event("undo_damaged", message, {"path": str(aside)}, "error"))
            self._damaged = False
        while self._stale_notes:
            self._stale_notes.pop().unlink(missing_ok=True)
        if not originals:
            self.path.unlink(missing_ok=True)
            return
        stored = _Stored(_VERSION, self._backend, self._boot_id, tuple(originals.values()))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, msgspec.json.encode(stored))
        except OSError as error:
            raise OSError(
                error.errno,
                f"the original setting cannot be saved in {self.path} ({error.strerror}), so it "
                "stays as it is; make that folder writable and give it room",
            ) from error


def _notes(state_dir: Path, root: Path) -> Iterator[tuple[Path, Claim]]:
    for path in state_dir.glob(f"{_NOTES}/*.dra"):
        if claim := Claim.load(path):
            yield path, claim
    for path in (root / RUNTIME_DROP_INS).glob("*.d/*.dra"):
        if (claim := Claim.load(path)) and claim.state_dir == str(state_dir.resolve()):
            yield path, claim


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
