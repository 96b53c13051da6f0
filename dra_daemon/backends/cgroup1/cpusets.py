"""Change a version 1 cpuset together with its descendants, which it must contain at all times.

A descendant that has all its parent's CPUs follows the parent. One that has fewer is pinned: it
keeps what the parent has of its pin, or follows while the parent has none of it.
"""

import errno
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from dra_daemon.backends.direct.files import read_file, write_file
from dra_daemon.units import format_cpu_list, parse_cpu_list

CPUS_FILE = "cpuset.cpus"
_MOST_PASSES = 5
_RACES = (errno.EBUSY, errno.ENOENT, errno.ENODEV)
"""A descendant came or went between looking and writing."""


class _Cpuset(NamedTuple):
    folder: Path
    inode: str
    cpus: frozenset[int]


class CpusetTree:
    """Pins are CPU lists by inode; an empty one follows."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._left: dict[str, frozenset[int]] = {}
        """Each descendant's CPUs as dra left them, so that a new pin shows."""

    def move(
        self,
        cpus: frozenset[int],
        online: frozenset[int],
        pins: Mapping[str, str],
        record: Callable[[dict[str, str]], None],
    ) -> None:
        """`record` is given the pins before any write that would hide them."""
        inheritable: dict[Path, set[frozenset[int]]] = {}
        for passes_left in reversed(range(_MOST_PASSES)):
            cpusets = self._scan()
            if not cpus and len(cpusets) > 1:
                raise OSError(errno.ENOSPC, "a cpuset with descendants cannot be empty")
            for cpuset in cpusets:
                inheritable.setdefault(cpuset.folder, set()).add(cpuset.cpus)
            pins = {
                child.inode: self._pin(child, pins, inheritable[child.folder.parent], online)
                for child in cpusets[1:]
            }
            record(pins)
            self._left = {cpuset.inode: cpuset.cpus for cpuset in cpusets}
            wanted = {self._top: cpus}
            for child in cpusets[1:]:
                parent = wanted[child.folder.parent]
                wanted[child.folder] = parse_cpu_list(pins[child.inode]) & parent or parent
            if all(cpuset.cpus == wanted[cpuset.folder] for cpuset in cpusets):
                return
            try:
                self._write(cpusets, wanted)
            except OSError as error:
                if error.errno not in _RACES or not passes_left:
                    raise

    def _scan(self) -> list[_Cpuset]:
        """Parents come first. A descendant without CPUs is not set up yet, and is left alone."""
        cpusets = []
        for name, children, _ in os.walk(self._top):
            folder = Path(name)
            setting = read_file(folder / CPUS_FILE)
            if setting and (setting.text or folder == self._top):
                cpusets.append(_Cpuset(folder, setting.inode, parse_cpu_list(setting.text)))
            else:
                children.clear()
        return cpusets

    def _pin(
        self,
        child: _Cpuset,
        pins: Mapping[str, str],
        inheritable: set[frozenset[int]],
        online: frozenset[int],
    ) -> str:
        if child.inode in pins and self._left.get(child.inode, child.cpus) & online == child.cpus:
            return pins[child.inode]
        return "" if child.cpus in inheritable else format_cpu_list(child.cpus)

    def _write(self, cpusets: list[_Cpuset], wanted: Mapping[Path, frozenset[int]]) -> None:
        """Parents grow first and shrink last."""
        parents = {cpuset.folder.parent for cpuset in cpusets}
        steps = [(c, c.cpus | wanted[c.folder]) for c in cpusets if c.folder in parents]
        steps += [(cpuset, wanted[cpuset.folder]) for cpuset in reversed(cpusets)]
        for cpuset, cpus in steps:
            if cpus != self._left[cpuset.inode]:
                write_file(cpuset.folder / CPUS_FILE, format_cpu_list(cpus))
                self._left[cpuset.inode] = cpus
