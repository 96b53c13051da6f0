"""One daemon per state folder and per runtime folder, and the note it leaves for `dra restore`."""

import errno
import fcntl
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from dra_daemon.errors import DraError
from dra_daemon.storage import write_atomically

STATE_LOCK = "state.lock"
RUNTIME_LOCK = "runtime.lock"
DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)
_NOTE = "instance.json"
_UPGRADE_MARKER = "keep-cpus"
_LONGEST_UPGRADE_S = 300


class AlreadyRunningError(DraError):
    def __init__(self, lock: Path) -> None:
        super().__init__(
            f"another dra is running: it holds {lock}. Stop it first (`systemctl stop dra`), "
            "or give this one a state_dir and a runtime_dir of its own."
        )
        self.lock = lock


class Note(msgspec.Struct, frozen=True):
    """What the daemon was really running on, whatever has become of the policy file since."""

    state_dir: str
    hold_on_exit: bool
    stopping: bool = False
    version: int = 1


def hold_lock(path: Path, held: ExitStack) -> None:
    """Lock until `held` closes or the process ends. Only the file's owner can take the lock."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o755)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise AlreadyRunningError(path) from None
    held.callback(os.close, descriptor)
    with suppress(OSError):
        os.pwrite(descriptor, b"%-20d\n" % os.getpid(), 0)


def is_upgrading(runtime_dir: Path) -> bool:
    """An upgrade creates this file around its restart, so that the CPU split stays."""
    try:
        return time.time() - (runtime_dir / _UPGRADE_MARKER).stat().st_mtime < _LONGEST_UPGRADE_S
    except OSError:
        return False


def write_note(runtime_dir: Path, note: Note) -> None:
    # Without a note, `dra restore` goes by the policy file.
    with suppress(OSError):
        write_atomically(runtime_dir / _NOTE, msgspec.json.encode(note), durable=False)


def read_note(runtime_dir: Path) -> Note | None:
    try:
        return msgspec.json.decode((runtime_dir / _NOTE).read_bytes(), type=Note)
    except (OSError, msgspec.DecodeError):
        return None
