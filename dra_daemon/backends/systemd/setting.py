"""One property of one unit, as systemd and the kernel each show it.

Values are text, as a unit file has them: `0-3,8` or nothing; bytes or `infinity`; a weight,
`idle` or nothing.
"""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jeepney import Message

from dra_daemon.backends.interface import DEFAULT_WEIGHT, IDLE
from dra_daemon.backends.linux.files import read_once
from dra_daemon.backends.linux.weights import read_weight, weight_text
from dra_daemon.backends.systemd.bus import manager_call, property_call
from dra_daemon.backends.undo import IDLE_CLASS, Control
from dra_daemon.units import format_cpu_list, parse_cpu_list

UNLIMITED = "infinity"
DEFAULTS = {"cpu": "", "memory": UNLIMITED, "weight": str(DEFAULT_WEIGHT)}
"""What the kernel shows for a property that is not set."""
_PROPERTIES = {"cpu": "AllowedCPUs", "memory": "MemoryHigh", "weight": "CPUWeight"}
_INFINITY = 2**64 - 1
_NUMBERS = {UNLIMITED: _INFINITY, "": _INFINITY, IDLE_CLASS: IDLE}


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
        if isinstance(value, bytes):
            return format_cpu_list(cpus_in_mask(value))
        if self.resource == "weight":
            return "" if value == _INFINITY else weight_text(value)
        return UNLIMITED if value == _INFINITY else str(value)

    def kernel_file(self, folder: Path) -> Path:
        return folder / ("cpuset.cpus" if self.resource == "cpu" else "memory.high")

    def in_kernel(self, folder: Path) -> str | None:
        """None where the cgroup or its controller is missing."""
        if self.resource == "weight":
            return None if (weight := read_weight(folder)) is None else weight_text(weight)
        data = read_once(self.kernel_file(folder))
        return data.decode().strip().replace("max", UNLIMITED) if data else None

    def value_in(self, drop_in: str) -> str:
        value = drop_in.rpartition(f"{self.name}=")[2].strip()
        with suppress(ValueError):
            return format_cpu_list(parse_cpu_list(value)) if self.resource == "cpu" else value
        return value


def cpus_in_mask(data: bytes) -> frozenset[int]:
    mask = int.from_bytes(data, "little")
    return frozenset(cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1)
