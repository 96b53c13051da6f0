"""The pool `other`: every unit beside the listed pools, set as it arrives."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from dra_daemon.backends.linux.cgroup import effective_cpus
from dra_daemon.backends.linux.files import KeptFile, Roots
from dra_daemon.backends.linux.topology import is_partition, set_apart_cpus
from dra_daemon.backends.linux.weights import weight_text
from dra_daemon.backends.systemd.properties import NO_UNIT, OwnedProperties
from dra_daemon.backends.systemd.setting import Setting
from dra_daemon.backends.systemd.tree import Layout, is_populated, unit_of
from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.units import format_cpu_list, parse_cpu_list

_RETRY_AFTER_S = 30.0
_NEVER_WEIGHED = ("init.scope", "dra.service")


def unconfined(unit: str, why: str) -> Event:
    message = f"{unit} is left as it is, and may run on the pools' CPUs: {why}"
    return Event("unconfined", message, {"unit": unit, "reason": why}, "warning")


class Other:
    """`follow`, `read` and `left_alone` are for the loop's thread, the rest for the write lane."""

    def __init__(self, owned: OwnedProperties, roots: Roots, tell: Callable[[Event], None]) -> None:
        self._owned, self._roots, self._tell = owned, roots, tell
        self._refused: Mapping[str, tuple[float, str]] = {}
        """Units that could not be set: until when they are not tried again, and why."""
        self.leftovers: frozenset[Path] = frozenset()
        """Empty cgroups of no running unit. They matter only once they have tasks."""
        self._apart: Mapping[Path, frozenset[int]] = {}
        """Units whose own lists keep them from being on exactly `cpus`, and where they are."""
        self._files: dict[Path, tuple[str, KeptFile]] = {}
        self._seen: tuple[object, ...] = ()
        self._live: frozenset[int] = frozenset()
        self.layout = Layout()
        self.shared: frozenset[int] = frozenset()
        """The CPUs that dra shares out."""
        self.cpus: frozenset[int] | None = None
        """Where the loop last put it; None while `other` is not dra's to confine."""
        self.weight: int | None = None
        """What the loop last gave each of its units."""
        self.strays = False
        """At the last `read`, some unit was not on `cpus`."""

    def follow(self, layout: Layout) -> None:
        if layout == self.layout:
            return
        self.layout = layout
        for folder in self._files.keys() - set(layout.siblings):
            self._files.pop(folder)[1].close()
        for folder in set(layout.siblings) - self._files.keys():
            self._files[folder] = unit_of(folder), KeptFile(folder / "cpuset.cpus.effective")

    def left_alone(self) -> dict[str, str]:
        """Units that dra would set and does not, each with the reason."""
        now_s = time.monotonic()
        reasons = {unit: why for unit, (until_s, why) in self._refused.items() if until_s > now_s}
        return reasons | {unit: rival.why for unit, rival in self._owned.rivals.items()}

    def read(self) -> frozenset[int]:
        """Where any of its units may run."""
        alone, apart, leftovers = self.left_alone(), self._apart, self.leftovers
        lists = {
            file.read() or folder.parent
            for folder, (unit, file) in self._files.items()
            if unit not in alone
            and folder not in leftovers
            and not (folder in apart and apart[folder] == self._parse(file.read()))
        }
        inherited = any(isinstance(entry, Path) for entry in lists)
        if inherited or (seen := (lists, self.cpus, self.shared)) != self._seen:
            self._seen = () if inherited else seen
            sets = {self._parse(entry) & self.shared for entry in lists} - {frozenset()}
            self._live = frozenset().union(*sets)
            self.strays = self.cpus is not None and not sets <= {self.cpus & self.shared}
        return self._live or self.cpus or self.shared

    def confine(self, cpus: frozenset[int], fence: bool) -> None:
        """Bring every unit to these CPUs, with one call for each that is elsewhere.

        A fence only narrows a unit's own list, where a split replaces it.
        """
        set_apart, wanted, apart = set_apart_cpus(self._roots), {}, {}
        for folder in self.layout.siblings:
            setting = Setting(unit_of(folder), "cpu")
            live, claim = setting.in_kernel(folder) or "", self._owned.claims.get(setting)
            own = parse_cpu_list(claim.original.value if claim else live)
            if (own and own <= set_apart) or is_partition(folder):
                continue
            if fence and own and not own >= cpus:
                given = apart[folder] = own & (cpus | set_apart) if own & cpus else own
            else:
                # Isolated CPUs that the administrator gave a unit stay with it.
                given = cpus if own >= self.shared else cpus | own & set_apart
            if fence and not claim and given >= (own or self.shared) & self.shared:
                continue
            value = format_cpu_list(given)
            if (value != live or (claim and claim.pending)) and self._may_write(setting, folder):
                wanted[setting] = folder, value
        self._write(wanted, fence)
        self.cpus, self._apart = cpus, apart
        if not fence:
            self.open_way(self.layout.ancestors)

    def weigh(self, weight: int) -> None:
        wanted, value = {}, weight_text(weight)
        for folder in self.layout.siblings:
            setting = Setting(unit_of(folder), "weight")
            if setting.unit in _NEVER_WEIGHED or setting.in_kernel(folder) == value:
                continue
            if self._may_write(setting, folder):
                wanted[setting] = folder, value
        self._write(wanted)
        self.weight = weight

    def open_way(self, ancestors: Iterable[Path]) -> None:
        """A cgroup gets only CPUs that its ancestors have, so widen any that is narrow."""
        for folder in ancestors:
            setting = Setting(unit_of(folder), "cpu")
            narrow = not self.shared <= effective_cpus(self._roots.mount, folder)
            if narrow and not is_partition(folder) and self._may_write(setting, folder):
                self._write({setting: (folder, self._owned.every_cpu())})

    def forget_absent(self) -> None:
        present = {unit_of(folder) for folder in (*self.layout.siblings, *self.layout.ancestors)}
        self._refused = {unit: entry for unit, entry in self._refused.items() if unit in present}
        self.leftovers = frozenset(f for f in self.leftovers if f.is_dir() and not is_populated(f))

    def close(self) -> None:
        self.follow(Layout())

    def _parse(self, entry: bytes | Path) -> frozenset[int]:
        if isinstance(entry, Path):
            return effective_cpus(self._roots.mount, entry)
        return parse_cpu_list(entry.decode())

    def _may_write(self, setting: Setting, folder: Path) -> bool:
        if not folder.is_dir() or folder in self.leftovers:
            return False
        self._owned.audit(setting)
        return setting.unit not in self.left_alone()

    def _write(self, wanted: dict[Setting, tuple[Path, str]], fence: bool = False) -> None:
        failed = self._owned.write(wanted, fence)
        failed = {setting: why for setting, why in failed.items() if wanted[setting][0].is_dir()}
        if failed and len(failed) >= len(self.layout.siblings):
            raise DraError(next(iter(failed.values())))
        # One odd unit must not stop every move that involves `other`.
        for setting, why in failed.items():
            if why == NO_UNIT and not is_populated(wanted[setting][0]):
                self.leftovers |= {wanted[setting][0]}
                continue
            until_s = math.inf if why == NO_UNIT else time.monotonic() + _RETRY_AFTER_S
            self._refused = {**self._refused, setting.unit: (until_s, why)}
            self._tell(unconfined(setting.unit, why))
