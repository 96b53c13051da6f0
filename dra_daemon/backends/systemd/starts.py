"""Notice services as they start in exclusive pools, since many count their CPUs only then."""

from collections.abc import Mapping
from pathlib import Path

from dra_daemon.backends.interface import Wake
from dra_daemon.backends.systemd.tree import CgroupWatcher, slices_within


class Starts:
    """A service gets a new cgroup at each start, before its first process runs."""

    def __init__(self) -> None:
        self.watcher = CgroupWatcher()
        self._pools: Mapping[Path, str] = {}
        self._started: set[str] = set()

    def follow(self, pools: Mapping[Path, str]) -> None:
        self._pools = pools
        for folder in pools:
            self.watcher.watch(slices_within(folder) or [folder.parent])

    def on_event(self, _happened: int) -> Wake | None:
        before = len(self._started)
        for folder in self.watcher.arrivals():
            levels = (folder, *folder.parents)
            if pool := next((self._pools[at] for at in levels if at in self._pools), None):
                slices = slices_within(folder)
                self.watcher.watch(slices)
                # A service may have come with its slice, before that was watched.
                if folder.suffix == ".service" or any(any(at.glob("*.service")) for at in slices):
                    self._started.add(pool)
        return Wake.CHANGE if len(self._started) > before else None

    def take(self) -> frozenset[str]:
        started, self._started = frozenset(self._started), set()
        return started
