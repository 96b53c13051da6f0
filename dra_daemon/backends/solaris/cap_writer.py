"""Keep track of the pools' memory caps, change them, and put them back."""

import threading
import time
from collections.abc import Callable, Collection, Mapping

from dra_daemon.backends.solaris.caps import Capped, Usage, read_usage, write_cap
from dra_daemon.backends.solaris.commands import Commands
from dra_daemon.backends.undo import Key, Original, UndoRecord
from dra_daemon.errors import DraError
from dra_daemon.units import KIB, format_size


class CapWriter:
    """`refresh` may run on any thread; the rest that changes anything, on the write lane."""

    def __init__(
        self, commands: Commands, undo: UndoRecord, on_rival: Callable[[Capped, str], None]
    ) -> None:
        self._commands, self._undo, self._on_rival = commands, undo, on_rival
        self._watched: Collection[Capped] = ()
        self._expected: dict[Capped, int | None] = {}
        """Each writable cap as dra last left it."""
        self._lock = threading.Lock()
        self._read_s = 0.0
        self.usage: Mapping[Capped, Usage] = {}
        self.paging_bytes_per_s: Mapping[Capped, float] = {}

    def take_over(self, watched: Collection[Capped], writable: Collection[Capped]) -> None:
        self.restore(keep=writable)
        unread, self._watched = set(watched) - set(self._watched), watched
        if unread:
            self.refresh()
        # A zone that has halted boots with the cap of its configuration.
        usage = self.usage
        if halted := [c for c in self._recorded(but=usage) if c.kind == "zone"]:
            self._undo.forget(map(_key, halted))
        self._expected = {
            c: self._expected.get(c, usage[c].cap_bytes) for c in writable if c in usage
        }

    def refresh(self, also: Collection[Capped] = ()) -> None:
        # Readings take seconds. One at a time, an old one never replaces a newer.
        with self._lock:
            before, usage = self.usage, read_usage(self._commands, {*self._watched, *also})
            elapsed_s, self._read_s = time.monotonic() - self._read_s, time.monotonic()
            self.paging_bytes_per_s = {
                c: max(usage[c].paged_out_bytes - before[c].paged_out_bytes, 0) / elapsed_s
                for c in usage.keys() & before.keys()
            }
            self.usage = usage

    def original_bytes(self, capped: Capped, live: Usage) -> int | None:
        original = self._undo.originals.get(_key(capped))
        return (int(original.values["cap"]) or None) if original else live.cap_bytes

    def unexpected(self) -> list[Capped]:
        """A zone that has restarted is back at its original cap, which is nobody's doing."""
        usage = self.usage
        return [
            capped
            for capped, cap in list(self._expected.items())
            if capped in usage
            and usage[capped].cap_bytes != cap
            and not (
                capped.kind == "zone"
                and _key(capped) in self._undo.originals
                and usage[capped].cap_bytes == self.original_bytes(capped, usage[capped])
            )
        ]

    def look_for_rivals(self, also: Collection[Capped] = ()) -> None:
        self.refresh(also)
        for capped in self.unexpected():
            del self._expected[capped]
            self._undo.forget([_key(capped)])
            self._on_rival(capped, f"something else changed the cap of {capped.kind} {capped.name}")

    def set(self, caps_bytes: Mapping[Capped, int]) -> None:
        self.look_for_rivals()
        caps = {capped: max(cap // KIB, 1) * KIB for capped, cap in caps_bytes.items()}
        for capped, cap in caps.items():
            live = self.usage.get(capped)
            if live is None or capped not in self._expected:
                raise DraError(f"dra may not change {capped.kind} {capped.name}, or it is gone")
            if cap < min(live.resident_bytes, live.cap_bytes or live.resident_bytes):
                raise DraError(
                    f"it holds {format_size(live.resident_bytes)}, too much for a cap of "
                    f"{format_size(cap)}; the cap stays"
                )
        self._undo.remember(
            Original(
                *_key(capped),
                {"cap": str(self.usage[capped].cap_bytes or 0)},
                outlives_boot=capped.kind == "project",  # projmod edits /etc/project.
            )
            for capped in caps
        )
        self._write(caps)

    def restore(self, keep: Collection[Capped] = ()) -> None:
        if not self._recorded(keep):
            return
        self.look_for_rivals(also=self._recorded(keep))
        recorded, usage = self._recorded(keep), self.usage
        self._write({c: self.original_bytes(c, usage[c]) for c in recorded if c in usage})
        self._undo.forget(map(_key, recorded))

    def _recorded(self, but: Collection[Capped]) -> list[Capped]:
        targets = (target for target, resource in self._undo.originals if resource == "memory")
        return [capped for t in targets if (capped := Capped(*t.split(" "))) not in but]

    def _write(self, caps: Mapping[Capped, int | None]) -> None:
        try:
            for capped, cap in caps.items():
                if cap != self.usage[capped].cap_bytes:
                    write_cap(self._commands, capped, cap)
                    if capped in self._expected:
                        self._expected[capped] = cap
        finally:
            self.refresh(also=caps)
            for capped in self._expected.keys() & caps.keys() & self.usage.keys():
                self._expected[capped] = self.usage[capped].cap_bytes
        for capped, cap in caps.items():
            if capped in self.usage and self.usage[capped].cap_bytes != cap:
                raise DraError(f"the cap of {capped.kind} {capped.name} did not change")


def _key(capped: Capped) -> Key:
    return f"{capped.kind} {capped.name}", "memory"
