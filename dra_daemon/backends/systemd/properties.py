"""The unit properties that dra has taken over: writing them, and giving them back."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.backends.linux.pinning import Pinning
from dra_daemon.backends.linux.topology import grantable_cpus
from dra_daemon.backends.ownership import Finding, OnRival, Ownership
from dra_daemon.backends.systemd.bus import Bus, manager_call, owner_call, unit_path
from dra_daemon.backends.systemd.drop_ins import DropIns
from dra_daemon.backends.systemd.raises import Raises, in_whole_pages
from dra_daemon.backends.systemd.setting import DEFAULTS, Setting
from dra_daemon.backends.systemd.tree import is_populated, running_units
from dra_daemon.backends.undo import Claim, Key, Original, UndoRecord
from dra_daemon.errors import DraError
from dra_daemon.units import format_cpu_list, parse_cpu_list

NO_UNIT = "systemd does not know its cgroup as a unit"
_RELOAD_TIMEOUT_S = 60.0
_MOST_PENDING = 32


class OwnedProperties(Ownership):
    """Its notes lie beside the drop-ins, where they cost no fsync and end with the boot."""

    def __init__(
        self, undo: UndoRecord, on_rival: OnRival, roots: Roots, bus: Bus, pinning: Pinning
    ) -> None:
        super().__init__(undo, on_rival)
        self._roots, self._bus, self._pinning = roots, bus, pinning
        self._drop_ins = DropIns(roots.root)
        self.raises = Raises(self, self._drop_ins, roots.mount)
        self._contested: set[Key] = set()
        self._awaiting_reload: set[Key] = set()
        self._reload_owed = False

    def write(
        self, wanted: Mapping[Setting, tuple[Path, str]], fence: bool = False
    ) -> dict[Setting, str]:
        """Set each, given its cgroup and value. Returns why, for those that did not take."""
        failed = self._claim_new({setting: folder for setting, (folder, _) in wanted.items()})
        sending = {setting: entry for setting, entry in wanted.items() if setting not in failed}
        for setting, (folder, value) in list(sending.items()):
            claim = self.claims[setting]
            if self.raises.raised_past(setting, value):
                # A rescue has overtaken this write. It fulfils a raise, and cancels a cut.
                del sending[setting]
                if float(value) < float(claim.value or 0):
                    failed[setting] = "it has needed a higher limit since"
                continue
            self._awaiting_reload.discard(setting)
            self._announce(setting, value, fence=fence)
            self.raises.raise_in_kernel(setting, folder, value)
            # Only where it must: systemctl warns about a new drop-in until the next daemon-reload.
            overridden = setting in self._contested or self._drop_ins.is_pinned(setting)
            if setting.resource != "memory" and (claim.original.value or overridden):
                self._drop_ins.pin(setting, value)
        refusals = self._set([(setting, *entry) for setting, entry in sending.items()])
        for setting, (folder, value) in sending.items():
            if why := refusals.get(setting) or self._confirm(setting, folder, value):
                failed[setting] = why
        # Any change to a unit makes systemd write all of its settings again.
        self.raises.keep_raised()
        return failed

    def restore(self, keep_cpus: bool = False) -> None:
        try:
            super().restore(keep_cpus)
        finally:
            # A reload after every crash would also reset the count by which systemd gives up.
            self.reload(only_for_values=keep_cpus)

    def reload(self, only_for_values: bool) -> None:
        """Ends a `release`: only now does systemd notice deleted drop-ins, and reread the rest."""
        if self._awaiting_reload or (self._reload_owed and not only_for_values):
            with self._pinning.kept([self._roots.mount]):
                (reply,) = self._bus.call([manager_call("Reload")], _RELOAD_TIMEOUT_S)
            if reply.refusal:
                raise DraError(f"systemd refuses a daemon-reload ({reply.refusal})")
            self._drop([key for key in self._awaiting_reload if key in self.claims])
            self._reload_owed = False

    def forget_ended(self, keep: Collection[str]) -> None:
        """Drop what is left of units that systemd has unloaded, such as template instances.

        One that is merely stopped stays claimed, since systemd remembers dra's value for it.
        """

        def unloaded(units: Collection[str]) -> set[str]:
            replies = self._bus.call([manager_call("GetUnit", "s", unit) for unit in units])
            answers = zip(units, replies, strict=True)
            return {unit for unit, reply in answers if "not loaded" in (reply.refusal or "")}

        known = [claim.original for claim in self.claims.values()]
        known += [rival.original for rival in self.rivals.values()]
        folders = {original.target: self._recorded_folder(original) for original in known}
        ended = unloaded([u for u in folders if u not in keep and not is_populated(folders[u])])
        for key in [key for key in self.claims if key[0] in ended]:
            if self.audit(key, contest=False) is Finding.OURS:
                self._drop_ins.put_back(self.claims[key].original)
        # One that has started meanwhile may have read dra's drop-in.
        ended = unloaded(ended)
        self._drop([key for key in self.claims if key[0] in ended], reread=False)
        self.forget_rivals(ended)
        for unit in ended:
            with suppress(OSError):  # A write that comes just after the end makes the cgroup anew.
                folders[unit].rmdir()

    def every_cpu(self) -> str:
        return format_cpu_list(grantable_cpus(self._roots))

    def close(self) -> None:
        self._bus.close()

    def _claim_new(self, folders: Mapping[Setting, Path]) -> dict[Setting, str]:
        """Returns why, for those that systemd would not show."""
        failed: dict[Setting, str] = {}
        cgroups = {
            setting: folder.relative_to(self._roots.mount)
            for setting, folder in folders.items()
            if setting not in self.claims
        }
        # Setting a property would make a unit of the folder, and reset all else in it.
        owners = self._bus.call([owner_call(cgroup) for cgroup in cgroups.values()])
        for setting, owner in zip(cgroups, owners, strict=True):
            if owner.value != unit_path(setting.unit):
                failed[setting] = NO_UNIT
        new, originals = [setting for setting in cgroups if setting not in failed], []
        for setting, reply in zip(new, self._bus.call([s.get_call() for s in new]), strict=True):
            if reply.refusal:
                failed[setting] = reply.refusal
            else:
                value = setting.from_bus(reply.value)
                originals.append(self._drop_ins.original(setting, value, cgroups[setting]))
        self.claim([*(self.claims[s].original for s in folders if s in self.claims), *originals])
        for original in originals:
            if "drop_in" in original.values:
                self._drop_ins.keep_copy(Setting(*original.key), original.values["drop_in"])
        return failed

    def _announce(self, setting: Setting, *values: str, fence: bool = False) -> None:
        """Note what is about to be sent, so that after a crash it is known for dra's own."""
        pending = tuple(dict.fromkeys((*values, *self.claims[setting].pending)))
        self.amend(setting, pending=pending[:_MOST_PENDING], fence=fence)

    def _set(self, writes: Sequence[tuple[Setting, Path, str]]) -> dict[Setting, str]:
        """Returns systemd's refusals."""
        cpusets = [folder for setting, folder, _ in writes if setting.resource == "cpu"]
        if not all((folder / "cpuset.cpus").exists() for folder in cpusets):
            cpusets = [self._roots.mount]  # The controller goes on for the units around it too.
        with self._pinning.kept(cpusets):
            replies = self._bus.call([setting.set_call(value) for setting, _, value in writes])
        return {
            w[0]: reply.refusal for w, reply in zip(writes, replies, strict=True) if reply.refusal
        }

    def _confirm(self, setting: Setting, folder: Path, value: str) -> str | None:
        """systemd answers with success even when the kernel has refused."""
        with self.lock:
            claim, live = self.claims[setting], setting.in_kernel(folder)
            if live not in (value, *claim.raised):
                return f"{setting.name}={value} was set, but the kernel shows {live!r}"
            raised = claim.raised if self.raises.raised_past(setting, value) else ()
            stamp = self._drop_ins.stamp(claim.original)
            self.amend(setting, value=value, stamp=stamp, pending=(), raised=raised)
        return None

    def _read(self, original: Original) -> str | None:
        folder = self._folder(original)
        return Setting(*original.key).in_kernel(folder) if folder else None

    def _shows_own(self, original: Original) -> bool:
        with self.lock:
            live = self._read(original)
            return live is None or self.claims[original.key].knows(live)

    def _examine(self, claim: Claim) -> Finding:
        original, drop_ins = claim.original, self._drop_ins
        setting = Setting(*original.key)
        if drop_ins.stamp(original) != claim.stamp:
            text = drop_ins.text(original)
            if text is None and "transient" in original.values and claim.stamp:
                return Finding.GONE
            as_before = text == original.values.get("drop_in") and (
                claim.pending or not claim.stamp
            )
            value = None if text is None or as_before else setting.value_in(text)
            if value is not None and value not in claim.pending:
                if not value and setting.resource == "cpu" and (folder := self._folder(original)):
                    # They meant to free the unit, but the kernel has kept dra's CPUs in force.
                    self._set([(setting, folder, self.every_cpu()), (setting, folder, "")])
                return Finding.TAKEN
        if drop_ins.set_elsewhere(original):
            drop_ins.put_back(original)
            return Finding.TAKEN
        if claim.value is None or claim.pending or self._shows_own(original):
            return Finding.OURS
        return self._explain_drift(claim)

    def _explain_drift(self, claim: Claim) -> Finding:
        original, setting = claim.original, Setting(*claim.original.key)
        (reply,) = self._bus.call([setting.get_call()])
        # By now systemd has finished whatever it was doing to the unit.
        live = self._read(original)
        if reply.refusal or self._shows_own(original):
            return Finding.OURS
        if self._drop_ins.stamp(original) != claim.stamp or self._drop_ins.set_elsewhere(original):
            self.amend(setting, value=None)
            return self._examine(self.claims[setting])
        loaded = setting.from_bus(reply.value)
        if loaded == claim.value:
            # Written behind systemd's back. Unless systemd is told, it will write dra's again.
            self._bus.call([setting.set_call(live or "")])
            return Finding.TAKEN
        if setting.resource != "cpu":  # A CPU list has been merged with dra's.
            original = replace(original, values=original.values | {"value": loaded})
            with suppress(OSError):  # Should the old value be restored, the reload corrects it.
                self.claim([original])
        self._contested.add(setting)
        self.amend(setting, original=original, value=None, raised=())
        return Finding.RELOADED

    def _describe_rival(self, original: Original) -> str:
        return f"somebody else has set {Setting(*original.key).name} of {original.target}"

    def _is_unset(self, original: Original) -> bool:
        live = Setting(*original.key).in_kernel(self._recorded_folder(original))
        widest = self.every_cpu() if original.resource == "cpu" else original.value
        as_before = live in (original.value, DEFAULTS[original.resource], widest)
        return as_before or self._drop_ins.set_nothing_new(original)

    def _put_back(self, originals: Sequence[Original]) -> dict[Key, Exception]:
        # A unit that is not running takes its values from the files, at the reload.
        running = {Setting(*o.key): folder for o in originals if (folder := self._folder(o))}
        values = {setting: self._plain_original(setting) for setting in running}
        for setting, value in values.items():
            with suppress(OSError):  # A full /run must not stop a restore.
                self._announce(setting, value, "")
            self.raises.raise_in_kernel(setting, running[setting], value)
        problems = self._set([(setting, running[setting], values[setting]) for setting in running])
        for setting, value in values.items():
            if (live := setting.in_kernel(running[setting])) not in (None, value):
                problems.setdefault(setting, f"the kernel shows {live!r} instead of {value!r}")
        # This switches the cpu controller off again. For CPU lists, only the reload can.
        unset = (s for s in running if s.resource == "weight" and not self.claims[s].original.value)
        problems |= self._set([(s, running[s], "") for s in unset if s not in problems])
        failures: dict[Key, Exception] = {
            setting: DraError(f"{setting.name} of {setting.unit}: {why}")
            for setting, why in problems.items()
            if is_populated(running[setting])
        }
        for original in originals:
            if original.key not in failures:
                self._drop_ins.put_back(original)
                if original.resource == "cpu" or original.key not in running:
                    self._awaiting_reload.add(original.key)
        return failures

    def _plain_original(self, setting: Setting) -> str:
        """As the kernel takes and shows it. Merely unsetting a property can leave dra's value."""
        value = self.claims[setting].original.value or DEFAULTS[setting.resource]
        if setting.resource == "cpu":
            grantable = grantable_cpus(self._roots)
            return format_cpu_list(parse_cpu_list(value) & grantable or grantable)
        return in_whole_pages(value) if setting.resource == "memory" else value

    def _restored(self, keys: Sequence[Key]) -> None:
        self._drop([key for key in keys if key not in self._awaiting_reload])

    def _recorded_folder(self, original: Original) -> Path:
        return self._roots.mount / original.values["cgroup"]

    def _folder(self, original: Original) -> Path | None:
        """None while the unit is not running. It may have been given another slice."""
        recorded = self._recorded_folder(original)
        if read_once(recorded / "cgroup.events"):
            return recorded
        return running_units(self._roots.mount).get(original.target)

    def _save_note(self, claim: Claim) -> None:
        self._drop_ins.save_note(claim)

    def _remove_note(self, key: Key) -> None:
        self._drop_ins.remove_own_files(Setting(*key))

    def _drop(self, keys: Sequence[Key], reread: bool = True) -> None:
        super()._drop(keys)
        self._contested.difference_update(keys)
        self._awaiting_reload.difference_update(keys)
        self._reload_owed |= reread and bool(keys)
