"""The unit properties that dra has taken over: writing them, and giving them back."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.interface import DEFAULT_WEIGHT
from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.backends.systemd.bus import Bus, manager_call
from dra_daemon.backends.systemd.notebook import Notebook
from dra_daemon.backends.systemd.setting import Note, Setting, all_notes, stamp
from dra_daemon.backends.systemd.tree import running_units
from dra_daemon.backends.undo import Original, UndoRecord
from dra_daemon.errors import DraError

_TIMEOUT_S = 10.0
_RELOAD_TIMEOUT_S = 60.0
_MOST_PENDING = 32


class Finding(Enum):
    INTACT = auto()
    RELOADED = auto()
    """A daemon-reload has put a unit file's value in place of dra's."""
    TAKEN = auto()
    """Somebody else has set it, and it is theirs now."""


class Claims:
    """Belongs to the write lane. Other threads may use `notebook`, and look entries up."""

    def __init__(self, undo: UndoRecord, state_dir: Path, roots: Roots) -> None:
        self._undo, self._roots, self._state_dir = undo, roots, str(state_dir.resolve())
        self._bus = Bus(_TIMEOUT_S)
        self._reload_owed = False
        self._contested: set[Setting] = set()
        # Either copy of an original will do, should the other be lost.
        recorded = [Note(self._state_dir, original) for original in undo.originals.values()]
        noted = [note for note in all_notes() if note.state_dir == self._state_dir]
        self.notebook = Notebook((*recorded, *noted), roots.mount)
        self.notes: Mapping[Setting, Note] = self.notebook.notes

    def audit(self, setting: Setting, folder: Path | None) -> Finding:
        """Find out whether the live value is still dra's, and let go of it if it is another's."""
        note = self.notes.get(setting)
        if note is None:
            return Finding.INTACT
        transient, saved = "transient" in note.original.values, note.original.values.get("drop_in")
        path = setting.drop_in(transient)
        if stamp(path) != note.stamp:
            text = _text(path)
            if text is None and transient and note.stamp:
                self._drop([setting])  # The unit has ended; one of the same name starts afresh.
                return Finding.INTACT
            untouched_or_restored = text == saved and (note.pending or not note.stamp)
            value = None if text is None or untouched_or_restored else setting.value_in(text)
            if value is not None and value not in note.pending:
                if not value and folder and setting.resource == "cpu":
                    # They meant to free the unit, but the kernel has kept dra's CPUs in force.
                    self._bus.call([setting.set_call(self.every_cpu()), setting.set_call("")])
                self._drop([setting])
                return Finding.TAKEN
        if setting.persistent_stamp() not in ("", note.original.values["persistent"]):
            setting.put_back(transient, saved)
            self._drop([setting])
            return Finding.TAKEN
        if folder is None or note.value is None or note.pending:
            return Finding.INTACT
        if self.notebook.shows_own(setting, folder):
            return Finding.INTACT
        return self._explain_drift(setting, folder, note)

    def write(
        self, wanted: Mapping[Setting, tuple[Path, str]], fence: bool = False
    ) -> dict[Setting, str]:
        """Set each, given its cgroup and value. Returns why, for those that did not take."""
        failed = self._claim({setting: folder for setting, (folder, _) in wanted.items()})
        sending = {setting: entry for setting, entry in wanted.items() if setting not in failed}
        for setting, (folder, value) in list(sending.items()):
            if self.notebook.raised_past(setting, value):
                # A rescue has overtaken this write. It fulfils a raise, and cancels a cut.
                del sending[setting]
                if float(value) < float(self.notes[setting].value or 0):
                    failed[setting] = "it has needed a higher limit since"
                continue
            self._announce(setting, value, fence=fence)
            self.notebook.raise_in_kernel(setting, folder, value)
            if setting.resource != "memory" and self._needs_pin(setting):
                setting.pin(value)
        replies = self._bus.call([s.set_call(value) for s, (_, value) in sending.items()])
        for (setting, (folder, value)), reply in zip(sending.items(), replies, strict=True):
            if reply.refusal:
                failed[setting] = reply.refusal
            # systemd answers with success even when the kernel has refused.
            elif live := self.notebook.confirm(setting, folder, value):
                failed[setting] = f"{setting.name}={value} was set, but the kernel shows {live}"
        # Any change to a unit makes systemd write all of its settings again.
        self.notebook.keep_raised()
        return failed

    def release(self, wanted: Callable[[Setting], bool], reload: bool = True) -> None:
        """Put back the originals of the settings that `wanted` picks, memory limits first.

        Without `reload`, systemd rereads its files only if a value depends on that.
        """
        running = running_units(self._roots.mount) if self.notes else {}
        problems: list[str] = []
        reread: list[Setting] = []
        for resource in ("memory", "weight", "cpu"):
            chosen = [s for s in self.notes if s.resource == resource and wanted(s)]
            for setting in chosen:
                self.audit(setting, self._folder(setting, running))
            chosen = [setting for setting in chosen if setting in self.notes]
            reload = reload or not all(self._folder(setting, running) for setting in chosen)
            refused = self._restore(chosen, running)
            problems += refused.values()
            restored = [setting for setting in chosen if setting not in refused]
            if resource != "cpu":
                self._drop(restored)
            else:
                reread = restored  # Only the reload empties a list, so they stay on record for it.
        if reread or (reload and self._reload_owed):
            # Only now does systemd notice the deleted drop-ins, and reread the administrator's.
            self._bus.call([manager_call("Reload")], _RELOAD_TIMEOUT_S)
            self._drop(reread)
            self._reload_owed = False
        self._undo.forget(())  # Deletes a record that only an earlier boot had use for.
        if problems:
            raise DraError("; ".join(problems))

    def forget_ended(self) -> None:
        """Scopes and transient services take their settings with them when they end."""
        notes = self.notes.items()
        self._drop(
            [s for s, n in notes if "transient" in n.original.values and not s.is_transient()]
        )

    def every_cpu(self) -> str:
        return read_once(self._roots.sysfs / "devices/system/cpu/possible").decode().strip()

    def close(self) -> None:
        self._bus.close()

    def _claim(self, folders: Mapping[Setting, Path]) -> dict[Setting, str]:
        """Make sure that each original is on disk. Returns those that systemd would not show."""
        new = [setting for setting in folders if setting not in self.notes]
        failed, originals = {}, {}
        for setting, reply in zip(new, self._bus.call([s.get_call() for s in new]), strict=True):
            if reply.refusal:
                failed[setting] = reply.refusal
            else:
                cgroup = folders[setting].relative_to(self._roots.mount)
                originals[setting] = _original(setting, setting.from_bus(reply.value), cgroup)
        known = [self.notes[setting].original for setting in folders if setting in self.notes]
        self._undo.remember([*known, *originals.values()])
        for setting, original in originals.items():
            self.notebook.add(setting, Note(self._state_dir, original))
            if "drop_in" in original.values:
                setting.keep_copy(original.values["drop_in"])
        return failed

    def _announce(self, setting: Setting, *values: str, fence: bool = False) -> None:
        """Note what is about to be sent, so that after a crash it is known for dra's own."""
        pending = tuple(dict.fromkeys((*values, *self.notes[setting].pending)))
        self.notebook.amend(setting, pending=pending[:_MOST_PENDING], fence=fence)

    def _needs_pin(self, setting: Setting) -> bool:
        """Only where it must: systemctl warns about a new drop-in until the next daemon-reload."""
        original = self.notes[setting].original.values["value"]
        return bool(original) or setting in self._contested or setting.is_pinned()

    def _explain_drift(self, setting: Setting, folder: Path, note: Note) -> Finding:
        (reply,) = self._bus.call([setting.get_call()])
        # By now systemd has finished whatever it was doing to the unit.
        live = setting.in_kernel(folder)
        if reply.refusal or self.notebook.shows_own(setting, folder):
            return Finding.INTACT
        if note.live_stamp() != note.stamp or (
            setting.persistent_stamp() != note.original.values["persistent"]
        ):
            self.notebook.amend(setting, value=None)
            return self.audit(setting, folder)
        loaded = setting.from_bus(reply.value)
        if loaded == note.value:
            # Written behind systemd's back. Unless systemd is told, it will write dra's again.
            self._bus.call([setting.set_call(live or "")])
            self._drop([setting])
            return Finding.TAKEN
        original = note.original
        if setting.resource == "memory":
            original = replace(original, values=original.values | {"value": loaded})
            with suppress(OSError):  # Should the old value be restored, the reload corrects it.
                self._undo.revise([original])
        else:
            self._contested.add(setting)
        self.notebook.amend(setting, original=original, value=None, raised=())
        return Finding.RELOADED

    def _restore(self, settings: list[Setting], running: Mapping[str, Path]) -> dict[Setting, str]:
        """Returns why, for those that systemd refused."""
        calls = []
        for setting in settings:
            # A unit that is not running takes its values from the files, at the reload.
            if folder := self._folder(setting, running):
                values = self._way_back(setting)
                with suppress(OSError):  # A full /run must not stop a restore.
                    self._announce(setting, *values)
                self.notebook.raise_in_kernel(setting, folder, values[0])
                calls += [(setting, folder, value) for value in values]
        replies = self._bus.call([setting.set_call(value) for setting, _, value in calls])
        refused = {
            setting: f"{setting.name} of {setting.unit}: {reply.refusal}"
            for (setting, folder, _), reply in zip(calls, replies, strict=True)
            if reply.refusal and b"populated 1" in read_once(folder / "cgroup.events")
        }
        for setting in settings:
            if setting not in refused:
                original = self.notes[setting].original.values
                setting.put_back("transient" in original, original.get("drop_in"))
        return refused

    def _way_back(self, setting: Setting) -> tuple[str, ...]:
        """The values to set in turn. Merely unsetting one can leave dra's in the kernel."""
        if original := self.notes[setting].original.values["value"]:
            return (original,)
        # The kernel will not empty the CPU list of a cgroup that has tasks.
        return (self.every_cpu(),) if setting.resource == "cpu" else (str(DEFAULT_WEIGHT), "")

    def _folder(self, setting: Setting, running: Mapping[str, Path]) -> Path | None:
        recorded = self.notebook.folder(setting)
        return running.get(setting.unit) or (recorded if recorded.is_dir() else None)

    def _drop(self, settings: Iterable[Setting]) -> None:
        dropped = list(settings)
        for setting in dropped:
            self.notebook.remove(setting)
            self._contested.discard(setting)
        if dropped:
            self._reload_owed = True
            self._undo.forget(dropped)


def original_value(setting: Setting, folder: Path) -> str | None:
    """What the administrator set, whether or not some dra has replaced it since."""
    inherited = _left_by_dra(setting)
    return inherited.values["value"] if inherited else setting.in_kernel(folder)


def _left_by_dra(setting: Setting) -> Original | None:
    note = setting.read_note()
    return note.original if note and note.has_own_drop_in() else None


def _original(setting: Setting, value: str, cgroup: Path) -> Original:
    if inherited := _left_by_dra(setting):
        return inherited  # From a dra with another state folder.
    values = {"value": value, "cgroup": str(cgroup), "persistent": setting.persistent_stamp()}
    if transient := setting.is_transient():
        values["transient"] = "yes"
    if (text := _text(setting.drop_in(transient))) is not None:
        values["drop_in"] = text
    return Original(*setting, values)


def _text(path: Path) -> str | None:
    try:
        return path.read_text()
    except FileNotFoundError:
        return None
