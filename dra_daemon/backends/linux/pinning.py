"""Before Linux 6.2, any change to a cpuset erases its tasks' own pinning. This puts it back."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from dra_daemon.backends.linux.cgroup import effective_cpus
from dra_daemon.backends.linux.files import Roots, read_once
from dra_daemon.storage import write_atomically
from dra_daemon.units import parse_cpu_list

_REMEMBERED_SINCE = (6, 2)


class _Pin(msgspec.Struct, frozen=True):
    cpus: frozenset[int]
    cgroup: str
    left: frozenset[int] | None = None
    """The affinity that dra left, so that a new pin shows. None in the middle of a write."""


class _Stored(msgspec.Struct, frozen=True):
    boot_id: str
    pins: dict[int, _Pin]
    version: int = 1


class Pinning:
    """As in later kernels, a thread runs on those of its CPUs that its cpuset has, or else on all.

    Pins that a cpuset hides are kept in a file, for whoever restores after a crash.
    """

    def __init__(self, roots: Roots, state_dir: Path) -> None:
        self._roots, self._path = roots, state_dir / "pinning.json"
        self._needed = () < roots.kernel_version() < _REMEMBERED_SINCE
        self._hidden: dict[int, _Pin] = {}
        with suppress(OSError, msgspec.DecodeError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)
            self._hidden = stored.pins if stored.boot_id == roots.boot_id() else {}

    @contextmanager
    def kept(self, folders: Iterable[Path]) -> Iterator[None]:
        """Around a write that may change the cpusets in and below `folders`."""
        if not self._needed:
            yield
            return
        tops = tuple(folders)
        elsewhere = {
            thread: pin
            for thread, pin in self._hidden.items()
            if not any(map(Path(pin.cgroup).is_relative_to, tops))
        }
        pins = dict(self._pins(tops))
        self._save(elsewhere | pins)
        try:
            yield
        finally:
            self._save(elsewhere | dict(self._apply(pins)))

    def _pins(self, tops: Iterable[Path]) -> Iterator[tuple[int, _Pin]]:
        for folder, threads in threads_below(self._roots.mount, tops):
            granted = self._granted(folder)
            for thread in threads:
                with suppress(OSError):
                    live, known = os.sched_getaffinity(thread), self._hidden.get(thread)
                    if known and known.cgroup == str(folder) and known.left in (None, live):
                        yield thread, _Pin(known.cpus, known.cgroup)
                    elif not live >= granted:
                        yield thread, _Pin(frozenset(live), str(folder))

    def _apply(self, pins: dict[int, _Pin]) -> Iterator[tuple[int, _Pin]]:
        """Yields the pins that no longer show in their threads' affinity."""
        granted = {name: self._granted(Path(name)) for name in {p.cgroup for p in pins.values()}}
        for thread, pin in pins.items():
            allowed = granted[pin.cgroup]
            wanted = pin.cpus & allowed or allowed
            with suppress(OSError):  # It has ended, or dra lacks CAP_SYS_NICE.
                if os.sched_getaffinity(thread) != wanted:
                    os.sched_setaffinity(thread, wanted)
                if not pin.cpus < allowed:
                    yield thread, _Pin(pin.cpus, pin.cgroup, wanted)

    def _granted(self, folder: Path) -> frozenset[int]:
        version_1 = parse_cpu_list(read_once(folder / "cpuset.effective_cpus").decode())
        online = read_once(self._roots.sysfs / "devices/system/cpu/online").decode()
        return version_1 or effective_cpus(self._roots.mount, folder) or parse_cpu_list(online)

    def _save(self, pins: dict[int, _Pin]) -> None:
        before, self._hidden = self._hidden, pins
        with suppress(OSError):  # A full disk must not stop a move or a restore.
            if not pins:
                self._path.unlink()
            elif pins != before:
                data = msgspec.json.encode(_Stored(self._roots.boot_id(), pins))
                write_atomically(self._path, data, durable=False)


def threads_below(mount: Path, tops: Iterable[Path]) -> Iterator[tuple[Path, list[int]]]:
    """By cgroup, leaving out the root's own, which are the kernel's."""
    for top in tops:
        for name, _, files in os.walk(top):
            listing = Path(name, "cgroup.threads" if "cgroup.threads" in files else "tasks")
            with suppress(OSError):
                # A thread in another PID namespace is listed as 0.
                threads = list(filter(None, map(int, listing.read_bytes().split())))
                if threads and listing.parent != mount:
                    yield listing.parent, threads
