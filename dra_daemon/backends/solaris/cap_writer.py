"""Keep track of the pools' memory caps, change them, and put them back."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence

from dra_daemon.backends.ownership import Finding, OnRival, Ownership
from dra_daemon.backends.solaris.caps import Capped, Usage, read_usage, write_cap
from dra_daemon.backends.solaris.commands import Commands
from dra_daemon.backends.undo import Claim, Key, Original, UndoRecord
from dra_daemon.errors import DraError
from dra_daemon.units import KIB, format_size


class CapWriter(Ownership):
    """`refresh` may run on any thread; the rest that changes anything, on the write lane."""

    def __init__(self, commands: Commands, undo: UndoRecord, on_rival: OnRival) -> None:
        super().__init__(undo, on_rival, ["memory"])
        self._commands = commands
        self._watched: Collection[Capped] = ()
        self._writable: Collection[Capped] = ()
        self._reading = threading.Lock()
        self._read_s = 0.0
        self.usage: Mapping[Capped, Usage] = {}
        self.paging_bytes_per_s: Mapping[Capped, float] = {}

    def take_over(self, watched: Collection[Capped], writable: Collection[Capped]) -> None:
        unread, self._watched = set(watched) - set(self._watched), watched
        surplus = [key for key in self.claims if _capped(key) not in writable]
        if unread or surplus:
            self.look_for_rivals()
        self.release(surplus.__contains__)
        self._writable = writable

    def refresh(self) -> None:
        with self.lock:
            claimed = list(map(_capped, self.claims))
        # Readings take seconds. One at a time, an old one never replaces a newer.
        with self._reading:
            before, usage = self.usage, read_usage(self._commands, {*self._watched, *claimed})
            elapsed_s, self._read_s = time.monotonic() - self._read_s, time.monotonic()
            self.paging_bytes_per_s = {
                c: max(usage[c].paged_out_bytes - before[c].paged_out_bytes, 0) / elapsed_s
                for c in usage.keys() & before.keys()
            }
            self.usage = usage

    def original_bytes(self, capped: Capped, live: Usage) -> int | None:
        claim = self.claims.get(_key(capped))
        return (int(claim.original.value) or None) if claim else live.cap_bytes

    def has_drifted(self) -> bool:
        with self.lock:
            return any(self._read(claim.original) != claim.value for claim in self.claims.values())

    def look_for_rivals(self) -> None:
        self.refresh()
        for key in list(self.claims):
            self.audit(key, contest=_capped(key) in self._writable)

    def set(self, caps_bytes: Mapping[Capped, int]) -> None:
        self.look_for_rivals()
        caps = {capped: max(cap // KIB, 1) * KIB for capped, cap in caps_bytes.items()}
        for capped, cap in caps.items():
            live = self.usage.get(capped)
            if live is None or capped not in self._writable or target_of(capped) in self.rivals:
                raise DraError(f"dra may not change {capped.kind} {capped.name}, or it is gone")
            if cap < min(live.resident_bytes, live.cap_bytes or live.resident_bytes):
                raise DraError(
                    f"it holds {format_size(live.resident_bytes)}, too much for a cap of "
                    f"{format_size(cap)}; the cap stays"
                )
        self.claim(
            Original(
                *_key(capped),
                {"value": str(self.usage[capped].cap_bytes or 0)},
                outlives_boot=capped.kind == "project",  # projmod edits /etc/project.
            )
            for capped in caps
            if _key(capped) not in self.claims
        )
        self._write(caps)

    def restore(self, keep_cpus: bool = False) -> None:
        if self.claims:
            self.look_for_rivals()
        super().restore(keep_cpus)

    def _read(self, original: Original) -> str | None:
        live = self.usage.get(_capped(original.key))
        return str(live.cap_bytes or 0) if live else None

    def _examine(self, claim: Claim) -> Finding:
        """A zone that has restarted is back at its original cap, which is nobody's doing."""
        finding, original = super()._examine(claim), claim.original
        restarted = _capped(original.key).kind == "zone" and self._is_unset(original)
        return Finding.GONE if finding is Finding.TAKEN and restarted else finding

    def _describe_rival(self, original: Original) -> str:
        return f"something else changed the cap of {original.target}"

    def _put_back(self, originals: Sequence[Original]) -> dict[Key, Exception]:
        self._write({_capped(original.key): int(original.value) or None for original in originals})
        return {}

    def _write(self, caps: Mapping[Capped, int | None]) -> None:
        with self.writing(map(_key, caps)):
            for capped, cap in caps.items():
                if cap != self.usage[capped].cap_bytes:
                    write_cap(self._commands, capped, cap)
        for capped, cap in caps.items():
            if capped in self.usage and self.usage[capped].cap_bytes != cap:
                raise DraError(f"the cap of {capped.kind} {capped.name} did not change")


def target_of(capped: Capped) -> str:
    return f"{capped.kind} {capped.name}"


def _key(capped: Capped) -> Key:
    return target_of(capped), "memory"


def _capped(key: Key) -> Capped:
    return Capped(*key[0].split(" "))
