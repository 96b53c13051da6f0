"""The pool `other`: every unit beside the listed pools, confined as it arrives."""

import math
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from dra_daemon.backends.linux.cgroup import effective_cpus
from dra_daemon.backends.linux.files import KeptFile, Roots
from dra_daemon.backends.systemd.claims import Claims, Finding
from dra_daemon.backends.systemd.setting import Setting, weight_text
from dra_daemon.backends.systemd.tree import Layout, unit_of
from dra_daemon.errors import DraError
from dra_daemon.events import Event
from dra_daemon.units import format_cpu_list, parse_cpu_list

_RETRY_AFTER_S = 30.0
NEVER_WEIGHED = ("init.scope", "dra.service")


class Other:
    """`follow` and `read` are for the loop's thread, the rest for the write lane."""

    def __init__(self, claims: Claims, roots: Roots, tell: Callable[[Event], None]) -> None:
        self._claims, self._roots, self._tell = claims, roots, tell
        self._left_alone_until_s: dict[str, float] = {}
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

    def read(self) -> frozenset[int]:
        """Where any of its units may run."""
        now_s, alone = time.monotonic(), self._left_alone_until_s
        lists = {
            file.read() or folder.parent
            for folder, (unit, file) in self._files.items()
            if alone.get(unit, 0) <= now_s
        }
        inherited = any(isinstance(entry, Path) for entry in lists)
        if inherited or (seen := (lists, self.cpus, self.shared)) != self._seen:
            self._seen = () if inherited else seen
            sets = {self._parse(entry) & self.shared for entry in lists} - {frozenset()}
            self._live = frozenset().union(*sets)
            self.strays = self.cpus is not None and sets != {self.cpus & self.shared}
        return self._live or self.cpus or self.shared

    def confine(self, cpus: frozenset[int], fence: bool) -> None:
        """Bring every unit to these CPUs, with one call for each that is elsewhere."""
        layout, now_s = self.layout, time.monotonic()
        self._claims.forget_ended()
        present = {unit_of(folder) for folder in (*layout.siblings, *layout.ancestors)}
        self._left_alone_until_s = {
            unit: until_s
            for unit, until_s in self._left_alone_until_s.items()
            if until_s > now_s and unit in present
        }
        wanted = {}
        for folder in layout.siblings:
            setting = Setting(unit_of(folder), "cpu")
            if value := self._value_for(setting, folder, cpus):
                wanted[setting] = folder, value
        self._write(wanted, fence)
        self.cpus = cpus
        if not fence:
            self.open_way(layout.ancestors)

    def weigh(self, weight: int) -> None:
        self._claims.forget_ended()
        wanted, value = {}, weight_text(weight)
        for folder in self.layout.siblings:
            setting = Setting(unit_of(folder), "weight")
            if setting.unit in NEVER_WEIGHED or setting.in_kernel(folder) == value:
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
            if narrow and self._may_write(setting, folder):
                self._write({setting: (folder, self._claims.every_cpu())})

    def close(self) -> None:
        self.follow(Layout())

    def _parse(self, entry: bytes | Path) -> frozenset[int]:
        if isinstance(entry, Path):
            return effective_cpus(self._roots.mount, entry)
        return parse_cpu_list(entry.decode())

    def _value_for(self, setting: Setting, folder: Path, cpus: frozenset[int]) -> str | None:
        """None if nothing needs writing."""
        live, note = setting.in_kernel(folder) or "", self._claims.notes.get(setting)
        # Isolated CPUs that the administrator gave a unit stay with it.
        own = parse_cpu_list(note.original.values["value"] if note else live)
        isolated = own & self._isolated() if own and not own >= self.shared else frozenset()
        if own and own == isolated:
            return None
        value = format_cpu_list(cpus | isolated)
        settled = value == live and not (note and note.pending)
        return None if settled or not self._may_write(setting, folder) else value

    def _isolated(self) -> frozenset[int]:
        return parse_cpu_list((self._roots.sysfs / "devices/system/cpu/isolated").read_text())

    def _may_write(self, setting: Setting, folder: Path) -> bool:
        if setting.unit in self._left_alone_until_s or not folder.is_dir():
            return False
        if self._claims.audit(setting, folder) is Finding.TAKEN:
            self._leave_alone(setting, f"somebody else has set its {setting.name}", math.inf)
            return False
        return True

    def _write(self, wanted: dict[Setting, tuple[Path, str]], fence: bool = False) -> None:
        failed = self._claims.write(wanted, fence)
        failed = {setting: why for setting, why in failed.items() if wanted[setting][0].is_dir()}
        if failed and len(failed) >= len(self.layout.siblings):
            raise DraError(next(iter(failed.values())))
        # One odd unit must not stop every move that involves `other`.
        for setting, why in failed.items():
            self._leave_alone(setting, why, _RETRY_AFTER_S)

    def _leave_alone(self, setting: Setting, why: str, duration_s: float) -> None:
        self._left_alone_until_s[setting.unit] = time.monotonic() + duration_s
        message = f"{setting.unit} is not confined, and may run on the pools' CPUs: {why}"
        self._tell(Event("unconfined", message, {"unit": setting.unit, "reason": why}, "warning"))
