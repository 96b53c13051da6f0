"""`dra run`, from reading the policy to letting go of the host."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.registry import backend_name, open_backend
from dra_daemon.backends.undo import recorded_backend
from dra_daemon.config.load import load, locating
from dra_daemon.config.patterns import expanded
from dra_daemon.control.limits import check_limits
from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.service.claim import claim
from dra_daemon.service.daemon import Daemon, Launch
from dra_daemon.service.logs import Log
from dra_daemon.service.recovery import restore_recorded

NO_STATE_DIR = Path("/proc/dra-has-no-state")
"""Holds no undo record and cannot be created, so a backend given it can change nothing."""


def run(config_path: Path, dry_run: bool, duration_s: float | None) -> int:
    """Returns the exit code. Raises DraError if the daemon cannot start."""
    with closing(Log(sys.stderr)) as log, ExitStack() as held:
        signals = held.enter_context(_catching_signals())
        config_path = config_path.absolute()
        policy_file = load(config_path)
        config = replace(policy_file.config, dry_run=dry_run or policy_file.config.dry_run)
        with locating(policy_file):
            name = backend_name(config)
            with closing(open_backend(name, NO_STATE_DIR)) as inspector:
                # However many units match a pattern just now, dra must be able to start.
                listed = expanded(config, {}) if name == "systemd" else config
                check_limits(listed, inspector.inspect(listed))
        folders = claim(config, name == "simulated", held, log)
        undo_dir = None if dry_run or name == "simulated" else folders.state_dir
        if undo_dir and recorded_backend(undo_dir) not in (None, name):
            restore_recorded(undo_dir)
        backend = held.enter_context(closing(open_backend(name, undo_dir or NO_STATE_DIR)))
        launch = Launch(config_path, name, dry_run, undo_dir is not None, folders)
        daemon = Daemon(launch, policy_file, backend, log)
        crashed = True
        try:
            daemon.start()
            signals.deliver_to(daemon)
            daemon.run(duration_s)
            crashed = False
        except DraError:
            raise
        except Exception as error:
            message = (
                f"dra failed: {error!r}. CPU lists and weights stay for a restart to adopt; "
                "`dra restore` undoes them."
            )
            log(Event("crashed", message, {"traceback": traceback.format_exc()}, "error"))
        finally:
            signals.deliver_to(None)
            let_go = daemon.finish(crashed)
        return 0 if let_go and not crashed else 1


class _Signals:
    """Keeps signals that come early, and ignores those that would cut a restore short."""

    def __init__(self) -> None:
        self._daemon: Daemon | None = None
        self._early: set[int] = set()

    def handle(self, number: int, _frame: object = None) -> None:
        if self._daemon is None:
            self._early.add(number)
        elif number == signal.SIGHUP:
            self._daemon.reload_soon()
        else:
            self._daemon.stop()

    def deliver_to(self, daemon: Daemon | None) -> None:
        self._daemon = daemon
        with suppress(KeyError):
            while daemon:
                self.handle(self._early.pop())


@contextmanager
def _catching_signals() -> Iterator[_Signals]:
    signals = _Signals()
    numbers = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
    earlier = {number: signal.signal(number, signals.handle) for number in numbers}
    try:
        yield signals
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
