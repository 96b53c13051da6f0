"""Decide which folders this daemon may use, and lock them."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct

from dra_daemon.config.directories import DEFAULT_STATE_DIR
from dra_daemon.config.schema import Config
from dra_daemon.errors import DraError, NoPermissionError
from dra_daemon.events import Event
from dra_daemon.service.instance import DISK_TROUBLE, RUNTIME_LOCK, STATE_LOCK, hold_lock


class Claim(Struct, frozen=True):
    """None for a folder that this daemon goes without."""

    state_dir: Path | None
    runtime_dir: Path | None


def claim(
    config: Config, simulated: bool, held: ExitStack, log: Callable[[Event], object]
) -> Claim:
    """A daemon that leaves the host alone can do without folders; a live one cannot."""
    harmless = simulated or config.dry_run
    unlocked: list[Path] = []

    def take(key: str, folder: Path, lock: str, loss: str) -> Path | None:
        try:
            hold_lock(folder / lock, held)
        except OSError as error:
            problem = f"cannot write to {folder} ({error.strerror})"
            full = error.errno in DISK_TROUBLE
            unlocked.append(folder)
            # Either lock alone keeps a second daemon out.
            if harmless or (full and len(unlocked) == 1):
                message = f"{problem}, so {loss}"
                log(Event("folder_unavailable", message, {"path": str(folder)}, "warning"))
                return None if harmless else folder
            if isinstance(error, PermissionError):
                raise NoPermissionError(f"{problem}. Run it as root, or with --dry-run.") from None
            raise DraError(f"{problem}. Fix that, or change `{key}` in the policy.") from None
        return folder

    runtime_dir = take("runtime_dir", config.runtime_dir, RUNTIME_LOCK, "commands cannot reach dra")
    # What is learned and recorded on a made-up host must not mix with the real host's.
    if simulated and config.state_dir == DEFAULT_STATE_DIR:
        return Claim(None, runtime_dir)
    state_dir = take("state_dir", config.state_dir, STATE_LOCK, "nothing can be saved")
    return Claim(state_dir, runtime_dir)
