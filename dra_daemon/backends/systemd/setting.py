"""One property of one unit, as systemd, its drop-in files and the kernel each show it.

Values are text, as a unit file has them: `0-3,8` or nothing; bytes or `infinity`; a weight,
`idle` or nothing.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from jeepney import Message

from dra_daemon.backends.interface import IDLE
from dra_daemon.backends.linux.files import read_once
from dra_daemon.backends.linux.weights import read_weight
from dra_daemon.backends.systemd.bus import manager_call, property_call
from dra_daemon.backends.undo import RUNTIME_DROP_INS, Control, Original
from dra_daemon.storage import remove_drafts, write_atomically
from dra_daemon.units import format_cpu_list, parse_cpu_list

_TRANSIENT = Path("/run/systemd/transient")
_PERSISTENT = Path("/etc/systemd/system.control")
_INFINITY = 2**64 - 1
_PROPERTIES = {"cpu": "AllowedCPUs", "memory": "MemoryHigh", "weight": "CPUWeight"}
UNLIMITED, IDLE_CLASS = "infinity", "idle"
_NUMBERS = {UNLIMITED: _INFINITY, "": _INFINITY, IDLE_CLASS: IDLE}


class Note(msgspec.Struct, frozen=True):
    """What dra has written, kept beside the drop-in: that costs no fsync and ends with the boot.

    It tells dra's drop-in from one that `systemctl set-property` has put under the same name.
    """

    state_dir: str
    original: Original
    value: str | None = None
    """The last one read back."""
    stamp: str | None = None
    """Of the drop-in that holds `value`."""
    pending: tuple[str, ...] = ()
    """Sent since then, and perhaps applied."""
    raised: tuple[str, ...] = ()
    """A memory limit that the kernel has been given ahead of systemd, then the one it replaced."""
    fence: bool = False
    """A CPU list that was written while no pool was exclusive."""
    version: int = 2

    def live_stamp(self) -> str:
        return stamp(Setting(*self.original.key).drop_in("transient" in self.original.values))

    def has_own_drop_in(self) -> bool:
        return bool(self.pending) or self.live_stamp() == self.stamp

    def is_untouched(self) -> bool:
        """Nobody has run `systemctl set-property` since dra did."""
        persistent = Setting(*self.original.key).persistent_stamp()
        return self.has_own_drop_in() and persistent in ("", self.original.values["persistent"])


class Setting(NamedTuple):
    unit: str
    resource: Control

    @property
    def name(self) -> str:
        return _PROPERTIES[self.resource]

    def get_call(self) -> Message:
        return property_call(self.unit, self.name)

    def set_call(self, value: str) -> Message:
        variant: tuple[str, bytes | int]
        if self.resource == "cpu":
            mask = sum(1 << cpu for cpu in parse_cpu_list(value))
            variant = ("ay", mask.to_bytes((mask.bit_length() + 7) // 8, "little"))
        else:
            variant = ("t", _NUMBERS[value] if value in _NUMBERS else int(value))
        return manager_call("SetUnitProperties", "sba(sv)", self.unit, True, [(self.name, variant)])

    def from_bus(self, value: bytes | int) -> str:
        if isinstance(value, int) and self.resource == "weight":
            return "" if value == _INFINITY else weight_text(value)
        if isinstance(value, int):
            return UNLIMITED if value == _INFINITY else str(value)
        mask = int.from_bytes(value, "little")
        return format_cpu_list(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)

    def kernel_file(self, folder: Path) -> Path:
        return folder / ("cpuset.cpus" if self.resource == "cpu" else "memory.high")

    def in_kernel(self, folder: Path) -> str | None:
        """None where the cgroup or its controller is missing."""
        if self.resource == "weight":
            return None if (weight := read_weight(folder)) is None else weight_text(weight)
        data = read_once(self.kernel_file(folder))
        return data.decode().strip().replace("max", UNLIMITED) if data else None

    def is_transient(self) -> bool:
        # init.scope is transient too, although it has no file.
        return self.unit == "init.scope" or (_TRANSIENT / self.unit).exists()

    def drop_in(self, transient: bool) -> Path:
        """Where systemd keeps a runtime value, whoever set it."""
        return (
            _TRANSIENT if transient else RUNTIME_DROP_INS
        ) / f"{self.unit}.d/50-{self.name}.conf"

    def persistent_stamp(self) -> str:
        return stamp(_PERSISTENT / f"{self.unit}.d/50-{self.name}.conf")

    def value_in(self, drop_in: str) -> str:
        value = drop_in.rpartition(f"{self.name}=")[2].strip()
        with suppress(ValueError):
            return format_cpu_list(parse_cpu_list(value)) if self.resource == "cpu" else value
        return value

    def read_note(self) -> Note | None:
        return _read_note(self._own_file("dra"))

    def write_note(self, note: Note) -> None:
        _write(self._own_file("dra"), msgspec.json.encode(note))

    def keep_copy(self, drop_in: str) -> None:
        """For the recovery without Python, which cannot read the note."""
        _write(self._own_file("saved"), drop_in.encode())

    def is_pinned(self) -> bool:
        return self._pin().exists()

    def pin(self, value: str) -> None:
        """On daemon-reload systemd rereads all files, and merges CPU lists. This comes last."""
        section = self.unit.rpartition(".")[2].capitalize()
        text = f"# Written by dra.\n[{section}]\n{self.name}=\n{self.name}={value}\n"
        _write(self._pin(), text.encode())

    def put_back(self, transient: bool, drop_in: str | None) -> None:
        """Make the runtime drop-ins what they were before dra."""
        self._pin().unlink(missing_ok=True)
        if drop_in is None or (transient and not self.is_transient()):
            self.drop_in(transient).unlink(missing_ok=True)
        else:
            _write(self.drop_in(transient), drop_in.encode())

    def remove_own_files(self) -> None:
        for path in (self._pin(), self._own_file("saved"), self._own_file("dra")):
            path.unlink(missing_ok=True)
        for root in (RUNTIME_DROP_INS, _TRANSIENT):
            remove_drafts(root / f"{self.unit}.d")
            with suppress(OSError):  # Somebody else's files are in it.
                (root / f"{self.unit}.d").rmdir()

    def _own_file(self, suffix: str) -> Path:
        return RUNTIME_DROP_INS / f"{self.unit}.d/{self.name}.{suffix}"

    def _pin(self) -> Path:
        return RUNTIME_DROP_INS / f"{self.unit}.d/zz-dra-{self.name}.conf"


def weight_text(weight: int) -> str:
    return IDLE_CLASS if weight == IDLE else str(weight)


def all_notes() -> list[Note]:
    return [note for path in RUNTIME_DROP_INS.glob("*.d/*.dra") if (note := _read_note(path))]


def stamp(path: Path) -> str:
    """Changes whenever the file is replaced, even by the same text. Empty if it is missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ""
    return f"{status.st_ino}:{status.st_mtime_ns}"


def _read_note(path: Path) -> Note | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Note)
    except (OSError, msgspec.DecodeError):
        return None


def _write(path: Path, data: bytes) -> None:
    if not path.parent.is_dir():
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
    write_atomically(path, data, durable=False)
