"""dra's notes on the settings it holds, and the memory raises that cannot wait for systemd."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dra_daemon.backends.linux.files import limit_bytes, read_once
from dra_daemon.backends.linux.memory import PAGE_BYTES
from dra_daemon.backends.systemd.setting import IDLE_CLASS, UNLIMITED, Note, Setting


class Notebook:
    """Safe from any thread, and never waits for the bus or a disk.

    A raise goes to the kernel first, since D-Bus may be stalled, or even be in the frozen pool.
    Until systemd is told, it may write its older value again; `keep_raised` answers that.
    """

    def __init__(self, notes: Iterable[Note], mount: Path) -> None:
        self._lock, self._mount = threading.RLock(), mount
        self.notes = {Setting(*note.original.key): note for note in notes}
        """Only the write lane adds and removes entries. Others may look single ones up."""
        self._ahead = {s: self.folder(s) for s, note in self.notes.items() if note.raised}

    def folder(self, setting: Setting) -> Path:
        """Where the unit ran when dra took the setting over."""
        return self._mount / self.notes[setting].original.values["cgroup"]

    def add(self, setting: Setting, note: Note) -> None:
        with self._lock:
            self.notes[setting] = note

    def amend(self, setting: Setting, **fields: Any) -> None:
        with self._lock:
            note = replace(self.notes[setting], **fields)
            setting.write_note(note)
            self.notes[setting] = note

    def remove(self, setting: Setting) -> None:
        with self._lock:
            setting.remove_own_files()
            del self.notes[setting]

    def shows_own(self, setting: Setting, folder: Path) -> bool:
        """Whether the kernel has a value that dra chose, or none at all."""
        with self._lock:
            note = self.notes[setting]
            return setting.in_kernel(folder) in (None, note.value, *note.pending, *note.raised)

    def confirm(self, setting: Setting, folder: Path, value: str) -> str | None:
        """systemd has taken the value. Returns what the kernel shows instead, if anything."""
        with self._lock:
            note, live = self.notes[setting], setting.in_kernel(folder)
            if live not in (value, *note.raised):
                return repr(live)
            raised = note.raised if self.raised_past(setting, value) else ()
            self.amend(setting, value=value, stamp=note.live_stamp(), pending=(), raised=raised)
        return None

    def raise_now(self, setting: Setting, folder: Path, value: str) -> None:
        """Raise a memory limit in the kernel alone, unless it has become somebody else's."""
        if value != UNLIMITED:
            value = str(int(value) // PAGE_BYTES * PAGE_BYTES)
        with self._lock:
            note, live = self.notes.get(setting), setting.in_kernel(folder)
            if not (note and live and float(value) > float(live)):
                return
            if not (self.shows_own(setting, folder) and note.is_untouched()):
                return
            # With both on record, a kill on either side of the write leaves a value known as dra's.
            self.notes[setting] = note = replace(note, raised=(value, live))
            self._ahead[setting] = folder
            with suppress(OSError):  # A full /run must not keep a pool frozen.
                setting.write_note(note)
            self.raise_in_kernel(setting, folder, value)

    def lift(self, wanted: Callable[[Setting], bool]) -> None:
        """Raise the limits that `wanted` picks to their originals, ahead of a restore."""
        with self._lock:
            for setting in filter(wanted, self._limits()):
                original = self.notes[setting].original.values["value"]
                self.raise_now(setting, self.folder(setting), original)

    def is_idle(self, setting: Setting) -> bool:
        """Whether dra has put the unit in the idle class, or may have."""
        note = self.notes[setting]
        unknown = setting.resource == "weight" and note.value is None
        return unknown or IDLE_CLASS in (note.value, *note.pending)

    def holds_a_pool_back(self) -> bool:
        with self._lock:
            return any(_is_throttled(self.folder(setting)) for setting in self._limits())

    def raise_in_kernel(self, setting: Setting, folder: Path, value: str) -> None:
        """For a value that is on record. It does nothing to CPUs, or to a higher limit."""
        if setting.resource == "memory":
            with self._lock, suppress(OSError):
                if float(value) > float(setting.in_kernel(folder) or UNLIMITED):
                    setting.kernel_file(folder).write_text(value.replace(UNLIMITED, "max"))

    def raised_past(self, setting: Setting, value: str) -> bool:
        note = self.notes.get(setting)
        return bool(note and note.raised and float(note.raised[0]) > float(value))

    def ahead(self) -> dict[Setting, tuple[Path, str]]:
        """The raises that systemd has yet to take, of running units, each with its cgroup."""
        if not self._ahead:
            return {}
        with self._lock:
            self._ahead = {
                setting: folder
                for setting, folder in self._ahead.items()
                if setting in self.notes and self.notes[setting].raised
            }
            running = (entry for entry in self._ahead.items() if entry[1].is_dir())
            return {s: (folder, self.notes[s].raised[0]) for s, folder in running}

    def keep_raised(self) -> None:
        if self._ahead:
            with self._lock:
                for setting, (folder, value) in self.ahead().items():
                    self.raise_now(setting, folder, value)

    def _limits(self) -> list[Setting]:
        return [setting for setting in self.notes if setting.resource == "memory"]


def _is_throttled(folder: Path) -> bool:
    """The kernel throttles a cgroup for as long as it is over its limit."""
    used, limit = (limit_bytes(read_once(folder / f"memory.{end}")) for end in ("current", "high"))
    return bool(used and limit and used > limit)
