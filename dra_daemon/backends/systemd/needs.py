"""The CPUs without which units would not start, and which their pools must therefore keep."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dra_daemon.backends.linux.pinning import threads_below
from dra_daemon.backends.systemd.bus import Bus, manager_call, property_call
from dra_daemon.backends.systemd.setting import cpus_in_mask
from dra_daemon.backends.systemd.tree import slices_around, unit_of
from dra_daemon.backends.systemd.units import Place
from dra_daemon.config.schema import OTHER, Config

_SCHED_DEADLINE = 6
_MOST_NAMED = 8


class Need(NamedTuple):
    unit: str
    slices: tuple[str, ...]
    cpus: frozenset[int]
    """It must have one of these. Empty if it must have every CPU, as under SCHED_DEADLINE."""


def ask_needs(bus: Bus) -> list[Need]:
    """Of the loaded services with `CPUAffinity=`."""
    (listed,) = bus.call([manager_call("ListUnitsByPatterns", "asas", [], ["*.service"])])
    units = [row[0] for row in listed.value or ()]
    masks = bus.call([property_call(unit, "CPUAffinity") for unit in units])
    pinned = {
        u: cpus for u, m in zip(units, masks, strict=True) if (cpus := cpus_in_mask(m.value or b""))
    }
    parents = bus.call([property_call(unit, "Slice") for unit in pinned])
    return [
        Need(unit, slices_around(parent.value or "-.slice"), cpus)
        for (unit, cpus), parent in zip(pinned.items(), parents, strict=True)
    ]


def deadline_needs(mount: Path) -> list[Need]:
    needs = []
    for folder, threads in threads_below(mount, [mount]):
        for thread in threads:
            with suppress(OSError):
                if os.sched_getscheduler(thread) & ~os.SCHED_RESET_ON_FORK == _SCHED_DEADLINE:
                    *outer, unit = (unit_of(Path(part)) for part in folder.relative_to(mount).parts)
                    needs.append(Need(unit, tuple(outer), frozenset()))
                    break
    return needs


class Pins:
    """One CPU for each unit that needs one, by pool."""

    def __init__(
        self,
        config: Config,
        places: Mapping[str, Place],
        needs: Iterable[Need],
        shared: frozenset[int],
    ) -> None:
        pools = {place.unit: name for name, place in places.items()}
        self._config, self._shared, self._places = config, shared, places
        self._cpus: dict[str, set[int]] = {}
        self._units: dict[str, list[str]] = {}
        for need in sorted(needs, key=lambda need: len(need.cpus)):
            pool = next((pools[u] for u in (*need.slices, need.unit) if u in pools), OTHER)
            if need.cpus >= shared or not (config.pool(pool).cpus and config.writes_to(pool)):
                continue
            if pool == OTHER and need.cpus and need.cpus.isdisjoint(shared):
                continue  # It keeps the isolated CPUs of its own AllowedCPUs=.
            self._units.setdefault(pool, []).append(need.unit)
            kept, usable = self._cpus.setdefault(pool, set()), need.cpus & shared
            if not usable:
                kept |= shared
            elif kept.isdisjoint(usable):
                kept.add(min(usable.difference(*self._cpus.values()) or usable))

    def of(self, pool: str) -> frozenset[int]:
        return frozenset(self._cpus.get(pool, ()))

    def problem(self) -> tuple[str, str] | None:
        """An exclusive pool that the pinned units leave no CPUs of its own, and the fix."""
        config = self._config
        exclusive = [
            name
            for name, place in self._places.items()
            if place.folder and config.pools[name].cpus and config.writes_to(name)
            if config.is_exclusive(name)
        ]
        free = len(self._shared.difference(*self._cpus.values()))
        for name in exclusive:
            own, others = self.of(name), [pool for pool in self._cpus if pool != name]
            free -= not own
            if own == self._shared:
                return name, self._explain([name])
            if in_the_way := [
                pool for pool in others if (own & self.of(pool) if own else free < 0)
            ]:
                return name, self._explain([name, *in_the_way])
        return None

    def _explain(self, pools: Sequence[str]) -> str:
        units = sorted({unit for pool in pools for unit in self._units.get(pool, ())})
        more = f" and {len(units) - _MOST_NAMED} more" if len(units) > _MOST_NAMED else ""
        return (
            f"it cannot have CPUs of its own, because {', '.join(units[:_MOST_NAMED])}{more} would "
            "not start without particular ones (CPUAffinity= or SCHED_DEADLINE). Remove that "
            "pinning, or let the pool share with `exclusive: false`."
        )
