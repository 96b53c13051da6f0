"""What an operator has asked for at run time, over the policy file."""

from msgspec import Struct
from msgspec.structs import replace


class Pin(Struct, frozen=True):
    cpus: int | None = None
    memory_bytes: int | None = None
    until_s: float | None = None
    """Wall time. The loop ignores a pin that has run out."""


class Overrides(Struct, frozen=True):
    all_paused: bool = False
    paused: frozenset[str] = frozenset()
    pins: dict[str, Pin] = {}
    weights_only: bool = False
    """Pools that share keep their kernel weights, with no fence and no idle class."""

    def in_force(self, wall_time_s: float) -> "Overrides":
        pins = {
            pool: pin
            for pool, pin in self.pins.items()
            if pin.until_s is None or pin.until_s > wall_time_s
        }
        return replace(self, pins=pins)
