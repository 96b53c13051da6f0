"""Run the system's administration commands."""

import os
import subprocess
from functools import cached_property

from dra_daemon.errors import DraError

TIMEOUT_S = 10.0
"""poolcfg waits without end while another writer holds the pools' lock."""


class CommandError(DraError):
    pass


class Commands:
    def __init__(self, timeout_s: float = TIMEOUT_S) -> None:
        self._timeout_s = timeout_s
        path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/bin"])
        self._environment = {**os.environ, "LC_ALL": "C", "PATH": path}

    def run(self, *argv: str, nothing_found: int | None = None) -> str:
        """Return what it printed. `nothing_found` is an exit code that is no failure."""
        try:
            done = subprocess.run(
                argv,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                env=self._environment,
                timeout=self._timeout_s,
            )
        except subprocess.TimeoutExpired as error:
            raise CommandError(f"{argv[0]} gave no answer in {self._timeout_s:g} s") from error
        except OSError as error:
            raise CommandError(f"cannot run {argv[0]}: {error.strerror}") from error
        if done.returncode not in (0, nothing_found):
            raise CommandError(done.stderr.strip() or f"{argv[0]} exited with {done.returncode}")
        return done.stdout

    @cached_property
    def in_global_zone(self) -> bool:
        return self.run("zonename").strip() == "global"

    def is_online(self, service: str) -> bool:
        """A service that is not installed is not online."""
        state = self.run("svcs", "-H", "-o", "state", service, nothing_found=1)
        return state.startswith(("online", "degraded"))

    def kstat(self, *patterns: str) -> dict[tuple[str, int, str], int]:
        """Whole-number statistics by module, instance and statistic."""
        values = {}
        for line in self.run("kstat", "-p", *patterns, nothing_found=1).splitlines():
            key, _, value = line.partition("\t")
            module, instance, _, statistic = key.split(":")
            values[module, int(instance), statistic] = int(value)
        return values
