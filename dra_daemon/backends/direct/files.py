"""Where cgroup files are, and how one setting is read and written."""

import errno
import os
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from dra_daemon.backends.undo import IDLE_CLASS
from dra_daemon.config.wording import closest
from dra_daemon.errors import DraError

_IDLE_FILE = "cpu.idle"
_ROOT_VARIABLES = {"mount": "DRA_CGROUP_ROOT", "proc": "DRA_PROC_ROOT", "sysfs": "DRA_SYS_ROOT"}


class UnheededError(DraError):
    """The kernel accepted a write, and shows something else."""


class FileValue(NamedTuple):
    inode: str
    """A cgroup that is made again under the same name has new files."""
    text: str


def given_roots() -> dict[str, Path]:
    """For when the host's trees are mounted elsewhere, as inside a container."""
    given = {root: os.environ.get(variable) for root, variable in _ROOT_VARIABLES.items()}
    return {root: Path(path).resolve() for root, path in given.items() if path}


def v1_mounts(proc: Path) -> dict[str, Path]:
    """Mount points by cgroup v1 controller, among other mount options."""
    try:
        lines = (proc / "self/mounts").read_text(errors="replace").splitlines()
    except FileNotFoundError:
        return {}
    return {
        option: Path(point)
        for _, point, kind, options, *_ in (line.split(" ") for line in reversed(lines))
        if kind == "cgroup"
        for option in options.split(",")
    }


def below(mount: Path, cgroup: str) -> Path:
    """The cgroup's folder. Neither `..` nor a link may lead anywhere else."""
    folder = mount / cgroup.lstrip("/")
    if "\0" in cgroup or folder == mount or os.path.realpath(folder) != str(folder):
        raise DraError(f"{cgroup!r} is not a plain path below {mount}; name a cgroup there")
    return folder


def why_missing(folders: Iterable[Path]) -> str:
    folder = next(filterfalse(os.path.isdir, folders), Path())
    _, siblings, _ = next(os.walk(folder.parent), ("", list[str](), list[str]()))
    meant = closest(folder.name, siblings)
    hint = f"Did you mean {meant!r}? Otherwise create it" if meant else "Create it"
    return f"there is no cgroup {str(folder)!r}. {hint}, or set `optional: true`."


def read_file(file: Path) -> FileValue | None:
    """None if the cgroup or its controller is gone. Any other trouble is raised."""
    try:
        with file.open("rb", buffering=0) as opened:
            return FileValue(str(os.fstat(opened.fileno()).st_ino), opened.read().decode().strip())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENODEV, errno.ENOTDIR):
            return None
        raise OSError(error.errno, f"cannot read {file}: {error.strerror}") from error


def write_file(file: Path, text: str) -> None:
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW)
        try:
            os.write(descriptor, f"{text}\n".encode())
        finally:
            os.close(descriptor)
    except OSError as error:
        raise OSError(error.errno, f"cannot write {text!r} to {file}: {error.strerror}") from error


def write_checked(file: Path, text: str) -> None:
    write_file(file, text)
    if (live := read_file(file)) and live.text != text:
        raise UnheededError(f"{file} reads {live.text} after writing {text}")


def is_idle(weight_file: Path) -> bool:
    live = read_file(weight_file.with_name(_IDLE_FILE))
    return live is not None and live.text == "1"


def write_weight(file: Path, text: str) -> None:
    """The kernel takes no weight in the idle class, and resets the weight on leaving it."""
    if text == IDLE_CLASS:
        return write_checked(file.with_name(_IDLE_FILE), "1")
    if is_idle(file):
        write_checked(file.with_name(_IDLE_FILE), "0")
    return write_checked(file, text)
