"""Put the host back as dra found it, whatever state the daemon is in."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from dra_daemon.backends.undo import FILE_NAME, is_damaged, recorded_backend
from dra_daemon.config.directories import find_runtime_dir, find_state_dir
from dra_daemon.errors import DraError, InputError, NoPermissionError, NotRunningError
from dra_daemon.service.client import NoAnswerError, ask
from dra_daemon.service.instance import (
    DISK_TROUBLE,
    RUNTIME_LOCK,
    STATE_LOCK,
    AlreadyRunningError,
    hold_lock,
    is_upgrading,
    read_note,
)
from dra_daemon.service.orders import ORDERS_FILE, Orders
from dra_daemon.service.protocol import Restore
from dra_daemon.service.stored import StoredFile

RESTORED = "restored the original settings"
PATIENCE_S = 20.0
_RETRY_S = 0.1
_NO_RESTART_AFTER = (str(InputError.exit_code), str(NoPermissionError.exit_code))


class Folders(NamedTuple):
    runtime: Path
    states: list[Path]
    """The policy's, and the last daemon's if the policy has been edited since."""


def restore_recorded(state_dir: Path, keep_cpus: bool = False) -> bool:
    """Whether there was anything to restore. The caller holds the state folder's lock."""
    name = recorded_backend(state_dir)
    if name is None and is_damaged(state_dir):
        raise DraError(
            f"{state_dir / FILE_NAME} is damaged and has no second copy, so what dra changed may "
            "still be in force. Reset the pools' CPUs, weights and memory limits, or reboot, then "
            "delete that file."
        )
    if name is None:
        return False
    from dra_daemon.backends.registry import open_backend  # Slow, and every stop comes this way.

    with closing(open_backend(name, state_dir)) as backend:
        backend.restore(keep_cpus)
    return True


def restore_now(config_path: Path, patience_s: float = PATIENCE_S) -> str:
    folders = _folders(config_path)
    deadline_s = time.monotonic() + patience_s
    while True:
        try:
            return _restore_unattended(folders) or "nothing to restore"
        except AlreadyRunningError as running:
            lock = running.lock
        if (left_s := deadline_s - time.monotonic()) <= 0:
            return _restore_by_force(folders, lock)
        try:
            outcome = ask(folders.runtime, Restore(), str, left_s)
        except (NotRunningError, NoAnswerError):
            time.sleep(_RETRY_S)  # It may be starting or stopping, or be another `dra restore`.
        else:
            for state_dir in folders.states:  # The daemon answers only for its own.
                with suppress(AlreadyRunningError), _locked([state_dir / STATE_LOCK]):
                    restore_recorded(state_dir)
            return outcome


def restore_after_exit(config_path: Path, environment: Mapping[str, str]) -> str | None:
    """For ExecStopPost: keep the CPU split only for a restart, an upgrade or `on_exit: hold`."""
    folders = _folders(config_path)
    note = read_note(folders.runtime)
    result = environment.get("SERVICE_RESULT", "success")
    restarts = not (
        result in ("success", "timeout")
        or (result == "exit-code" and environment.get("EXIT_STATUS") in _NO_RESTART_AFTER)
        or (note and note.stopping)
    )
    keep_cpus = restarts or bool(note and note.hold_on_exit) or is_upgrading(folders.runtime)
    try:
        return _restore_unattended(folders, keep_cpus)
    except AlreadyRunningError:
        return "another dra is running, so its settings stay"


def _folders(config_path: Path) -> Folders:
    runtime_dir = find_runtime_dir(config_path)
    states = {find_state_dir(config_path)}
    if note := read_note(runtime_dir):
        states.add(Path(note.state_dir))
    return Folders(runtime_dir, sorted({state_dir.resolve() for state_dir in states}))


def _restore_unattended(folders: Folders, keep_cpus: bool = False) -> str | None:
    with _locked([folders.runtime / RUNTIME_LOCK, *(one / STATE_LOCK for one in folders.states)]):
        restored = [restore_recorded(state_dir, keep_cpus) for state_dir in folders.states]
    if not any(restored):
        return None
    return "lifted memory limits, kept the CPU split" if keep_cpus else RESTORED


def _restore_by_force(folders: Folders, lock: Path) -> str:
    for state_dir in folders.states:
        _stay_restored(state_dir)
    _kill_holder(lock)
    deadline_s = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline_s:
        time.sleep(_RETRY_S)
        with suppress(AlreadyRunningError):
            outcome = _restore_unattended(folders) or "nothing to restore"
            return f"killed the daemon, which did not answer; {outcome}"
        with suppress(NotRunningError, NoAnswerError):  # It may have been restarted already.
            return ask(folders.runtime, Restore(), str, PATIENCE_S)
    raise DraError(f"a process still holds {lock}; stop it, then run `dra restore` again")


@contextmanager
def _locked(locks: list[Path]) -> Iterator[None]:
    with ExitStack() as held:
        for lock in locks:
            try:
                if lock.parent.is_dir():
                    hold_lock(lock, held)
            except OSError as error:
                if error.errno not in DISK_TROUBLE:
                    raise
        yield


def _stay_restored(state_dir: Path) -> None:
    """The service manager will restart a killed daemon, which must come back in dry-run."""
    file = StoredFile(state_dir / ORDERS_FILE, Orders, lambda _: None)
    with suppress(OSError):
        file.save(replace(file.load() or Orders(), restored=True))


def _kill_holder(lock: Path) -> None:
    """A hung daemon could wake and confine the host again, with no record of the originals."""
    import psutil

    with suppress(psutil.Error, ValueError):
        process = psutil.Process(int(lock.read_text()))
        # In another PID namespace the number names a stranger.
        if any(file.path == os.path.realpath(lock) for file in process.open_files()):
            process.kill()
