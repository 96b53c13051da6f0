"""The files in which systemd keeps what `set-property` sets, and dra's own beside them."""

from contextlib import suppress
from pathlib import Path

import msgspec

from dra_daemon.backends.systemd.setting import UNLIMITED, Setting
from dra_daemon.backends.undo import RUNTIME_DROP_INS, Claim, Original
from dra_daemon.storage import remove_drafts, write_atomically


class DropIns:
    """dra's drop-in has the name that `systemctl set-property` uses. Its stamp tells them apart."""

    def __init__(self, root: Path) -> None:
        self._runtime = root / RUNTIME_DROP_INS
        self._transient = root / "run/systemd/transient"
        self._persistent = root / "etc/systemd/system.control"

    def original(self, setting: Setting, value: str, cgroup: Path) -> Original:
        if inherited := self._left_by_dra(setting):
            return inherited  # From a dra with another state folder.
        values = {"value": value, "cgroup": str(cgroup)}
        if transient := self.is_transient(setting.unit):
            values["transient"] = "yes"
        values |= {name: _stamp(path) for name, path in self._others(setting, transient).items()}
        if (text := _text(self._path(setting, transient))) is not None:
            values["drop_in"] = text
        return Original(*setting, values)

    def original_value(self, setting: Setting, folder: Path) -> str | None:
        """What the administrator set, whether or not some dra has replaced it since."""
        live = setting.in_kernel(folder)
        # The write lane may get between reading a note and its drop-in, but hardly twice.
        inherited = self._left_by_dra(setting) or self._left_by_dra(setting)
        return inherited.value if inherited else live

    def is_transient(self, unit: str) -> bool:
        # init.scope is transient too, although it has no file.
        return unit == "init.scope" or (self._transient / unit).exists()

    def stamp(self, original: Original) -> str:
        return _stamp(self._path_of(original))

    def text(self, original: Original) -> str | None:
        return _text(self._path_of(original))

    def is_untouched(self, claim: Claim) -> bool:
        """Nobody has run `systemctl set-property` since dra did."""
        is_own = bool(claim.pending) or self.stamp(claim.original) == claim.stamp
        return is_own and not self.set_elsewhere(claim.original)

    def set_elsewhere(self, original: Original) -> list[Path]:
        """The drop-ins of other names that `systemctl set-property` has written since."""
        paths = self._others(Setting(*original.key), "transient" in original.values)
        return [
            path
            for name, path in paths.items()
            if name in original.values and _stamp(path) not in ("", original.values[name])
        ]

    def set_nothing_new(self, original: Original) -> bool:
        setting = Setting(*original.key)
        texts = map(_text, (self._path_of(original), *self.set_elsewhere(original)))
        return all(
            text is None or setting.value_in(text) in ("", UNLIMITED, original.value)
            for text in texts
        )

    def save_note(self, claim: Claim) -> None:
        _write(self._note_path(Setting(*claim.original.key)), msgspec.json.encode(claim).decode())

    def keep_copy(self, setting: Setting, drop_in: str) -> None:
        """For the recovery without Python, which cannot read the note."""
        _write(self._own_file(setting, f"{setting.name}.saved"), drop_in)

    def is_pinned(self, setting: Setting) -> bool:
        return self._pin(setting).exists()

    def pin(self, setting: Setting, value: str) -> None:
        """On daemon-reload systemd rereads all files, and merges CPU lists. This comes last."""
        section, name = setting.unit.rpartition(".")[2].capitalize(), setting.name
        _write(self._pin(setting), f"# Written by dra.\n[{section}]\n{name}=\n{name}={value}\n")

    def put_back(self, original: Original) -> None:
        """Make the runtime drop-ins what they were before dra."""
        self._pin(Setting(*original.key)).unlink(missing_ok=True)
        ended = "transient" in original.values and not self.is_transient(original.target)
        if "drop_in" in original.values and not ended:
            _write(self._path_of(original), original.values["drop_in"])
        else:
            self._path_of(original).unlink(missing_ok=True)

    def remove_own_files(self, setting: Setting) -> None:
        saved = self._own_file(setting, f"{setting.name}.saved")
        for path in (self._pin(setting), saved, self._note_path(setting)):
            path.unlink(missing_ok=True)
        for root in (self._runtime, self._transient):
            remove_drafts(root / f"{setting.unit}.d")
            with suppress(OSError):  # Somebody else's files are in it.
                (root / f"{setting.unit}.d").rmdir()

    def _left_by_dra(self, setting: Setting) -> Original | None:
        claim = Claim.load(self._note_path(setting))
        return claim.original if claim and self.is_untouched(claim) else None

    def _path(self, setting: Setting, transient: bool) -> Path:
        """Where systemd keeps a runtime value, whoever set it."""
        root = self._transient if transient else self._runtime
        return root / f"{setting.unit}.d/50-{setting.name}.conf"

    def _path_of(self, original: Original) -> Path:
        return self._path(Setting(*original.key), "transient" in original.values)

    def _others(self, setting: Setting, transient: bool) -> dict[str, Path]:
        persistent = self._persistent / f"{setting.unit}.d/50-{setting.name}.conf"
        if setting.resource != "memory":
            return {"persistent": persistent}
        percentage = f"50-{setting.name}Scale.conf"
        return {
            "persistent": persistent,
            "percentage": self._path(setting, transient).with_name(percentage),
            "persistent percentage": persistent.with_name(percentage),
        }

    def _own_file(self, setting: Setting, name: str) -> Path:
        return self._runtime / f"{setting.unit}.d/{name}"

    def _note_path(self, setting: Setting) -> Path:
        return self._own_file(setting, f"{setting.name}.dra")

    def _pin(self, setting: Setting) -> Path:
        return self._own_file(setting, f"zz-dra-{setting.name}.conf")


def _stamp(path: Path) -> str:
    """Changes whenever the file is replaced, even by the same text. Empty if it is missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ""
    return f"{status.st_ino}:{status.st_mtime_ns}"


def _text(path: Path) -> str | None:
    try:
        return path.read_text()
    except FileNotFoundError:
        return None


def _write(path: Path, text: str) -> None:
    if not path.parent.is_dir():
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
    write_atomically(path, text.encode(), durable=False)
