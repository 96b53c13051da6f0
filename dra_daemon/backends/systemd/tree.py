"""Units as systemd lays them out in the cgroup tree, which can be read without asking it."""

import ctypes
import os
import struct
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dra_daemon.backends.linux.files import read_once

_WORKLOADS = (".slice", ".service", ".scope")
_MOSTLY_EMPTY = (".mount", ".socket", ".swap")
_IN_CREATE, _IN_DELETE, _IN_IGNORED = 0x100, 0x200, 0x8000
_INOTIFY_EVENT = struct.Struct("iIII")


class Layout(NamedTuple):
    """Everything that is not a listed pool."""

    ancestors: tuple[Path, ...] = ()
    """Slices that hold a pool, outermost first. Narrowing one would narrow the pool."""
    siblings: tuple[Path, ...] = ()
    """The units beside the pools and their ancestors. Together they are `other`."""
    foreign: tuple[Path, ...] = ()
    """Cgroups in the same places that have tasks, but are no unit."""


def unit_of(folder: Path) -> str:
    """systemd puts `_` before a name that could be taken for a cgroup file, such as cpu.slice."""
    return folder.name.removeprefix("_")


def running_units(mount: Path) -> dict[str, Path]:
    """Only slices hold the system's units. Below a service, names are somebody else's."""
    found: dict[str, Path] = {}
    slices = [mount]
    while slices:
        children = [child for child in _children(slices.pop()) if _is_in_place(mount, child)]
        found |= {unit_of(child): child for child in children if child.suffix in _WORKLOADS}
        slices += [child for child in children if child.suffix == ".slice"]
    return found


def slices_within(folder: Path) -> list[Path]:
    """Itself too, if it is one."""
    slices = [folder] if folder.suffix == ".slice" else []
    for outer in slices:
        slices += [child for child in _children(outer) if child.suffix == ".slice"]
    return slices


def slices_around(slice_name: str) -> tuple[str, ...]:
    """`a-b.slice` gives `a.slice`, then itself."""
    parts = [part for part in slice_name.removesuffix(".slice").split("-") if part]
    return tuple("-".join(parts[:depth]) + ".slice" for depth in range(1, len(parts) + 1))


def survey(mount: Path, pools: Collection[str], around_pools: Collection[str]) -> Layout:
    levels = [mount]
    siblings: list[Path] = []
    foreign: list[Path] = []
    for level in levels:
        for child in _children(level, leaving_out=pools):
            if unit_of(child) in around_pools:
                levels.append(child)
            elif child.suffix in _WORKLOADS and _is_in_place(mount, child):
                siblings.append(child)
            elif is_populated(child):
                (siblings if child.suffix in _MOSTLY_EMPTY else foreign).append(child)
    return Layout(tuple(levels[1:]), tuple(siblings), tuple(foreign))


def is_populated(folder: Path) -> bool:
    return b"populated 1" in read_once(folder / "cgroup.events")


@lru_cache(maxsize=1024)
def _is_in_place(mount: Path, folder: Path) -> bool:
    """A slice's name says which slice it is in. One found elsewhere is somebody's own folder."""
    if folder.suffix != ".slice":
        return True
    parent = () if folder.parent == mount else (unit_of(folder.parent),)
    return slices_around(unit_of(folder))[-2:-1] == parent


def _children(folder: Path, leaving_out: Collection[str] = ()) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir())
        return [_child(folder, name) for name in names if name.removeprefix("_") not in leaving_out]
    except FileNotFoundError:
        return []


@lru_cache(maxsize=1024)
def _child(folder: Path, name: str) -> Path:
    """Making, hashing and comparing new paths would take most of a survey's time."""
    return folder / name


class CgroupWatcher:
    """An inotify descriptor, readable once a cgroup comes or goes in a watched folder."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self.descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, Path] = {}

    def watch(self, folders: Iterable[Path]) -> bool:
        """False if the host is out of watches."""
        add, mask = self._libc.inotify_add_watch, _IN_CREATE | _IN_DELETE
        watches = {add(self.descriptor, bytes(folder), mask): folder for folder in folders}
        self._folders |= watches
        return -1 not in watches

    def arrivals(self) -> list[Path]:
        """The cgroups made since the last call."""
        data, made = b"", []
        with suppress(OSError):
            data = os.read(self.descriptor, 65536)
        offset = 0
        while offset < len(data):
            watch, happened, _, length = _INOTIFY_EVENT.unpack_from(data, offset)
            offset += _INOTIFY_EVENT.size + length
            if happened & _IN_CREATE and (folder := self._folders.get(watch)):
                made.append(folder / os.fsdecode(data[offset - length : offset].rstrip(b"\0")))
            elif happened & _IN_IGNORED:
                self._folders.pop(watch, None)
        return made

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
