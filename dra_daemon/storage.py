"""Files that a crash or a full disk must never leave half written."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o644, *, durable: bool = True) -> None:
    """Readers see the old content or the new. If `durable`, so does the next boot."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(descriptor)
        Path(draft).replace(path)
    except BaseException:
        with suppress(OSError):
            Path(draft).unlink()
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_drafts(folder: Path) -> None:
    """Delete what `write_atomically` left when it was killed. Call it with no writer running."""
    for draft in folder.glob(".*.tmp"):
        draft.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Rename a file that cannot be used, replacing no earlier one, and return its new path."""
    stem = f"{path.name}.{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    target = path.with_name(f"{stem}.aside")
    copies = 1
    while target.exists():
        copies += 1
        target = path.with_name(f"{stem}-{copies}.aside")
    return path.rename(target)
