"""The settings that dra has taken over: noticing a second writer, standing down, and restoring."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from typing import Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.backends.undo import CONTROLS, IDLE_CLASS, Claim, Control, Key, Original, UndoRecord
from dra_daemon.errors import DraError, NoPermissionError

OnRival: TypeAlias = Callable[[str, str | None], None]
"""Told a target and why dra leaves it alone, or None once it no longer does."""


class Finding(Enum):
    OURS = auto()
    GONE = auto()
    """The target has ended. One of the same name starts afresh."""
    TAKEN = auto()
    """Somebody else has set it, and it is theirs now."""
    RELOADED = auto()
    """The platform has put a configured value in place of dra's, which is nobody's doing."""


class Rival(Struct, frozen=True):
    original: Original
    why: str
    in_force: bool
    """False while the setting is merely back as it was, which gives dra no cue to return."""


class Ownership(ABC):
    """Subclasses read and put back one platform's settings.

    Only the write lane claims, audits and releases. Other threads may look single claims up, and
    hold `lock` to go through them or to `amend` one.
    """

    def __init__(
        self, undo: UndoRecord, on_rival: OnRival, controls: Collection[Control] = CONTROLS
    ) -> None:
        self._undo, self._on_rival = undo, on_rival
        self.lock = threading.RLock()
        self.claims = {key: claim for key, claim in undo.claims().items() if key[1] in controls}
        self.rivals: Mapping[str, Rival] = {}
        """By target. Replaced, never changed in place."""

    @abstractmethod
    def _read(self, original: Original) -> str | None:
        """The live value, or None if the target has ended. Raises if it cannot tell which."""

    @abstractmethod
    def _put_back(self, originals: Sequence[Original]) -> Mapping[Key, Exception]:
        """Restore these, all of one control, and read them back. Returns those that failed."""

    @abstractmethod
    def _describe_rival(self, original: Original) -> str: ...

    def refresh(self) -> None:  # noqa: B027 (most read each setting when asked)
        """Read anew whatever `_read` answers from."""

    def claim(self, originals: Iterable[Original]) -> None:
        """Make sure that each is on disk. After an `OSError`, none of them may be replaced."""
        new = {original.key: original for original in originals}
        self._undo.revise(new.values())
        for key, original in new.items():
            if key not in self.claims:
                with self.lock:
                    self.claims[key] = self._undo.new_claim(original)
            elif self.claims[key].original != original:
                self.amend(key, original=original)

    def amend(self, key: Key, **fields: Any) -> None:
        with self.lock:
            claim = replace(self.claims[key], **fields)
            self._save_note(claim)
            self.claims[key] = claim

    @contextmanager
    def writing(self, keys: Iterable[Key], **fields: Any) -> Iterator[None]:
        """For writes that are over when they return. A kill meanwhile leaves any value dra's."""
        claimed = [key for key in keys if key in self.claims]
        for key in claimed:
            self.amend(key, value=None, **fields)
        try:
            yield
        finally:
            self.refresh()
            for key in claimed:
                self.amend(key, value=self._read(self.claims[key].original))

    def audit(self, key: Key, contest: bool = True) -> Finding:
        """Let go of a setting that is no longer dra's. Without `contest`, nobody is a rival."""
        if (claim := self.claims.get(key)) is None:
            return Finding.OURS
        finding = self._examine(claim)
        if finding in (Finding.GONE, Finding.TAKEN):
            self._drop([key])
        if finding is Finding.TAKEN and contest and key[0] not in self.rivals:
            original = claim.original
            rival = Rival(original, self._describe_rival(original), not self._is_unset(original))
            with self.lock:
                self.rivals = {**self.rivals, key[0]: rival}
            self._on_rival(key[0], rival.why)
        return finding

    def why_left_alone(self, target: str) -> str | None:
        return rival.why if (rival := self.rivals.get(target)) else None

    def review_rivals(self) -> None:
        """Return to the targets whose foreign value is gone. Safe from any thread."""
        for target, rival in self.rivals.items():
            with suppress(OSError):
                if self._is_unset(rival.original) != rival.in_force:
                    continue
                if rival.in_force:
                    self.forget_rivals([target])
                    self._on_rival(target, None)
                    continue
                with self.lock:
                    self.rivals = {**self.rivals, target: replace(rival, in_force=True)}

    def forget_rivals(self, targets: Collection[str]) -> None:
        with self.lock:
            self.rivals = {key: rival for key, rival in self.rivals.items() if key not in targets}

    def is_unsafe_unattended(self, key: Key) -> bool:
        """A memory limit can freeze a pool, and the idle class starve it."""
        claim = self.claims[key]
        may_be_idle = claim.value is None or IDLE_CLASS in (claim.value, *claim.pending)
        return key[1] == "memory" or (key[1] == "weight" and may_be_idle)

    def restore(self, keep_cpus: bool = False) -> None:
        self.release(self.is_unsafe_unattended if keep_cpus else lambda _: True)

    def release(self, wanted: Callable[[Key], bool]) -> None:
        """Put back the originals of the settings that `wanted` picks, if they are still dra's."""
        failures: dict[Key, Exception] = {}
        for control in CONTROLS:
            keys = [key for key in self.claims if key[1] == control and wanted(key)]
            for key in keys:
                try:
                    self.audit(key)
                except OSError as error:
                    failures[key] = error
            if keys := [key for key in keys if key in self.claims and key not in failures]:
                failures |= self._put_back([self.claims[key].original for key in keys])
                self._restored([key for key in keys if key not in failures])
        self._undo.forget(())  # Deletes a record that only an earlier boot had use for.
        if failures:
            raise _restore_error(failures.values())

    def _examine(self, claim: Claim) -> Finding:
        if (live := self._read(claim.original)) is None:
            return Finding.GONE
        if claim.value is None:
            self.amend(claim.original.key, value=live)
        return Finding.OURS if claim.value in (None, live) else Finding.TAKEN

    def _is_unset(self, original: Original) -> bool:
        """Whether nothing is left of a second writer's value."""
        return self._read(original) in (None, original.value)

    def _restored(self, keys: Sequence[Key]) -> None:
        self._drop(keys)

    def _save_note(self, claim: Claim) -> None:
        self._undo.save_note(claim)

    def _drop(self, keys: Sequence[Key]) -> None:
        if keys:
            self._undo.forget(keys)
        for key in keys:
            with self.lock:
                self._remove_note(key)
                del self.claims[key]

    def _remove_note(self, key: Key) -> None:
        self._undo.remove_note(key)


def _restore_error(errors: Collection[Exception]) -> DraError:
    causes = dict.fromkeys(getattr(error, "strerror", None) or str(error) for error in errors)
    denied = all(isinstance(error, PermissionError) for error in errors)
    message = f"Some settings are not restored: {'; '.join(causes)}. Run `dra restore` again"
    return NoPermissionError(f"{message} as root.") if denied else DraError(f"{message}.")
