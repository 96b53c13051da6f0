"""The cgroup files that dra has taken over."""

import errno
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from dra_daemon.backends.direct.files import FileValue, is_idle, read_file
from dra_daemon.backends.linux.cgroup import effective_cpus
from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.backends.ownership import Finding, OnRival, Ownership
from dra_daemon.backends.undo import IDLE_CLASS, Claim, Control, Key, Original, UndoRecord
from dra_daemon.errors import DraError
from dra_daemon.units import parse_cpu_list

_DEFAULTS = ("", "max")


class Files(Protocol):
    """One cgroup version's files."""

    def file(self, cgroup: str, control: Control) -> Path: ...

    def put_back(self, original: Original) -> None:
        """Write it and read it back."""


class OwnedFiles(Ownership):
    def __init__(self, undo: UndoRecord, on_rival: OnRival, roots: Roots, files: Files) -> None:
        super().__init__(undo, on_rival)
        self._roots, self._files = roots, files
        self.attached = False
        """The daemon's own tree may have been made anew since, as when its container restarts."""

    def take(self, key: Key) -> None:
        """Call it after an audit, and before each write."""
        if claim := self.claims.get(key):
            return self.claim([claim.original])
        if (live := self.read_live(key)) is None:
            raise DraError("its cgroup or controller is gone")
        roots = self._roots
        where = {"mount": str(roots.mount), "proc": str(roots.proc), "root": _identity(roots.mount)}
        return self.claim([Original(*key, {"value": live.text, "inode": live.inode, **where})])

    def read_live(self, key: Key) -> FileValue | None:
        file = self._files.file(*key)
        live = read_file(file)
        if live and key[1] == "weight" and is_idle(file):
            return live._replace(text=IDLE_CLASS)
        return live

    def _read(self, original: Original) -> str | None:
        live = self.read_live(original.key)
        if live and live.inode == original.values["inode"]:
            return live.text
        if not self._is_same_tree(original):
            recorded = original.values.get("mount", "another root")
            raise OSError(
                errno.ENOENT,
                f"{original.target} was set below {recorded}, which is not the tree now at "
                f"{self._roots.mount}. Point DRA_CGROUP_ROOT at it or, if it is gone for good, "
                f"delete {self._undo.path} and {self._undo.notes_folder}",
            )
        return None

    def _is_same_tree(self, original: Original) -> bool:
        mount, values = self._roots.mount, original.values
        if "root" not in values:  # Version 1 did not record it.
            return any((mount / name).exists() for name in ("cgroup.controllers", "cpuset.cpus"))
        same_path = values["mount"] == str(mount)
        return values["root"] == _identity(mount) or (self.attached and same_path)

    def _examine(self, claim: Claim) -> Finding:
        finding = super()._examine(claim)
        if finding is Finding.TAKEN and claim.original.resource == "cpu":
            # Version 1 drops a CPU that goes offline from every cpuset.
            online = read_once(self._roots.sysfs / "devices/system/cpu/online").decode()
            live = self._read(claim.original) or ""
            if parse_cpu_list(live) == parse_cpu_list(claim.value or "") & parse_cpu_list(online):
                self.amend(claim.original.key, value=live)
                return Finding.OURS
        return finding

    def _describe_rival(self, original: Original) -> str:
        file = self._files.file(*original.key)
        return f"something else set {file} to {self._read(original) or 'nothing'}"

    def _is_unset(self, original: Original) -> bool:
        live = self._read(original)
        if live and original.resource == "cpu" and not original.value:
            # The list of a cgroup with tasks cannot be emptied, only made as wide as its parent's.
            parent = self._files.file(*original.key).parent.parent
            return parse_cpu_list(live) >= effective_cpus(self._roots.mount, parent)
        return live in (None, original.value, *_DEFAULTS)

    def _put_back(self, originals: Sequence[Original]) -> dict[Key, Exception]:
        """A cpuset may be refused until a sibling has let go of its CPUs."""
        while True:
            failures: dict[Key, Exception] = {}
            for original in originals:
                try:
                    with self.writing([original.key]):
                        self._files.put_back(original)
                except (OSError, DraError) as error:
                    failures[original.key] = error
            if len(failures) in (0, len(originals)):
                return failures
            originals = [original for original in originals if original.key in failures]


def recorded_roots(originals: Sequence[Original], roots: Roots) -> Roots:
    """The trees that the daemon wrote to, if they can be seen from here. Otherwise `roots`."""
    for values in (original.values for original in originals if "root" in original.values):
        mount, proc = Path(values["mount"]), Path(values["proc"])
        if _identity(mount) == values["root"] and proc.is_dir():
            return replace(roots, mount=mount, proc=proc)
    return roots


def _identity(folder: Path) -> str:
    try:
        status = folder.stat()
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"
