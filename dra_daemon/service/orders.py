"""What operators have asked for at run time, and how each request changes it."""

from msgspec import Struct
from msgspec.structs import asdict, replace

from dra_daemon.control import overrides
from dra_daemon.control.overrides import Overrides
from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.service.protocol import Override, Pause, Pin, Resume, Unpin
from dra_daemon.service.text import counted, format_clock, format_duration
from dra_daemon.units import format_size

ORDERS_FILE = "overrides.json"


class Orders(Struct, frozen=True):
    overrides: Overrides = Overrides()
    restored: bool = False
    """`dra restore` holds the daemon in dry-run, until `dra resume` or a deliberate restart."""


def amend(orders: Orders, request: Override, now_s: float) -> tuple[Orders, Event]:
    """The new orders, and what to tell the operator and the log."""
    old, pool = orders.overrides, request.pool
    whom = "every pool" if pool is None else pool
    fields: dict[str, str | int | float] = {} if pool is None else {"pool": pool}
    match request:
        case Pause():
            name, message = "paused", f"paused {whom}: only emergency memory moves until resumed"
            new = (
                replace(old, all_paused=True)
                if pool is None
                else replace(old, paused=old.paused | {pool})
            )
        case Resume():
            name, message = "resumed", f"resumed {whom}"
            if pool is None:
                orders, new = Orders(), Overrides(pins=old.pins)
            elif old.all_paused or orders.restored:
                raise DraError("every pool is on hold; run `dra resume` without a pool")
            else:
                new = replace(old, paused=old.paused - {pool})
        case Pin():
            until_s = request.duration_s and now_s + request.duration_s
            pin = overrides.Pin(request.cpus, request.memory_bytes, until_s)
            if not (pin.cpus or pin.memory_bytes):
                raise DraError("give --cpus, --memory or both")
            name, message = "pinned", f"pinned {whom} {_describe_pin(pin, now_s)}"
            if old.all_paused or pool in old.paused:
                message += "; it is paused, so nothing moves before `dra resume`"
            new = replace(old, pins=old.pins | {request.pool: pin})
            fields |= {key: value for key, value in asdict(pin).items() if value}
        case Unpin():
            name, message = "unpinned", f"unpinned {whom}"
            kept = {key: pin for key, pin in old.pins.items() if pool not in (None, key)}
            new = replace(old, pins=kept)
    return replace(orders, overrides=new), Event(name, message, fields)


def pool_notes(orders: Orders, now_s: float) -> dict[str, str]:
    pins = orders.overrides.in_force(now_s).pins
    return {pool: f"pinned {_describe_pin(pin, now_s)}" for pool, pin in pins.items()}


def _describe_pin(pin: overrides.Pin, now_s: float) -> str:
    amounts = [counted(pin.cpus, "CPU")] if pin.cpus else []
    amounts += [format_size(pin.memory_bytes)] if pin.memory_bytes else []
    if pin.until_s is None:
        return f"at {' and '.join(amounts)} until unpinned"
    left_s = pin.until_s - now_s
    until = format_clock(pin.until_s, with_date=left_s > 12 * 3600)
    return f"at {' and '.join(amounts)} for {format_duration(left_s)}, until {until}"
