"""What cannot wait for systemd: raising a memory limit, and ending the idle class for good."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.linux.files import limit_bytes, read_once
from dra_daemon.backends.linux.memory import PAGE_BYTES
from dra_daemon.backends.ownership import Ownership
from dra_daemon.backends.systemd.drop_ins import DropIns
from dra_daemon.backends.systemd.setting import DEFAULTS, UNLIMITED, Setting
from dra_daemon.backends.undo import IDLE_CLASS, Key


class Raises:
    """Safe from any thread, and never waits for the bus or a disk.

    A raise goes to the kernel first, since D-Bus may be stalled. Until systemd is told, it may
    write its older value again; `keep_raised` answers that.
    """

    def __init__(self, owned: Ownership, drop_ins: DropIns, mount: Path) -> None:
        self._claims, self._lock = owned.claims, owned.lock
        self._drop_ins, self._mount = drop_ins, mount
        self._ahead = {s: self._folder(s) for s in self._limits() if self._claims[s].raised}

    def raise_now(self, setting: Setting, folder: Path, value: str) -> None:
        """Raise a memory limit in the kernel alone, unless it has become somebody else's."""
        value = in_whole_pages(value)
        with self._lock:
            claim, live = self._claims.get(setting), setting.in_kernel(folder)
            if not (claim and live and float(value) > float(live) and claim.knows(live)):
                return
            if not self._drop_ins.is_untouched(claim):
                return
            # With both on record, a kill on either side of the write leaves a value known as dra's.
            self._claims[setting] = claim = replace(claim, raised=(value, live))
            self._ahead[setting] = folder
            with suppress(OSError):  # A full /run must not keep a pool frozen.
                self._drop_ins.save_note(claim)
            self.raise_in_kernel(setting, folder, value)

    def lift(self, wanted: Callable[[Key], bool]) -> None:
        """Free the pools whose settings `wanted` picks, ahead of a restore."""
        with self._lock:
            for setting in filter(wanted, self._limits()):
                self.raise_now(setting, self._folder(setting), self._claims[setting].original.value)
            for key in [key for key in self._claims if key[1] == "weight" and wanted(key)]:
                self._end_idle_class(Setting(*key))

    def holds_a_pool_back(self) -> bool:
        with self._lock:
            return any(_is_throttled(self._folder(setting)) for setting in self._limits())

    def raise_in_kernel(self, setting: Setting, folder: Path, value: str) -> None:
        """For a value that is on record. It does nothing to CPUs, or to a higher limit."""
        if setting.resource == "memory":
            with self._lock, suppress(OSError):
                if float(value) > float(setting.in_kernel(folder) or UNLIMITED):
                    setting.kernel_file(folder).write_text(value.replace(UNLIMITED, "max"))

    def raised_past(self, setting: Setting, value: str) -> bool:
        claim = self._claims.get(setting)
        return bool(claim and claim.raised and float(claim.raised[0]) > float(value))

    def ahead(self) -> dict[Setting, tuple[Path, str]]:
        """The raises that systemd has yet to take, of running units, each with its cgroup."""
        if not self._ahead:
            return {}
        with self._lock:
            self._ahead = {
                setting: folder
                for setting, folder in self._ahead.items()
                if setting in self._claims and self._claims[setting].raised
            }
            running = (entry for entry in self._ahead.items() if entry[1].is_dir())
            return {s: (folder, self._claims[s].raised[0]) for s, folder in running}

    def keep_raised(self) -> None:
        if self._ahead:
            with self._lock:
                for setting, (folder, value) in self.ahead().items():
                    self.raise_now(setting, folder, value)

    def _end_idle_class(self, setting: Setting) -> None:
        claim, folder = self._claims[setting], self._folder(setting)
        is_dras = claim.knows(IDLE_CLASS) and claim.original.value != IDLE_CLASS
        if is_dras and self._drop_ins.is_untouched(claim):
            # The kernel goes back to its default weight.
            self._claims[setting] = claim = replace(
                claim, pending=(*claim.pending, DEFAULTS["weight"])
            )
            with suppress(OSError):
                self._drop_ins.save_note(claim)
            with suppress(OSError):
                (folder / "cpu.idle").write_text("0")

    def _folder(self, setting: Setting) -> Path:
        return self._mount / self._claims[setting].original.values["cgroup"]

    def _limits(self) -> list[Setting]:
        return [Setting(*key) for key in self._claims if key[1] == "memory"]


def in_whole_pages(limit: str) -> str:
    return limit if limit == UNLIMITED else str(int(limit) // PAGE_BYTES * PAGE_BYTES)


def _is_throttled(folder: Path) -> bool:
    """The kernel throttles a cgroup for as long as it is over its limit."""
    used, limit = (limit_bytes(read_once(folder / f"memory.{end}")) for end in ("current", "high"))
    return bool(used and limit and used > limit)
