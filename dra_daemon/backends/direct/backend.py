"""Find the pools' cgroups, write their settings, notice other writers, and put everything back."""

import errno
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import filterfalse
from pathlib import Path

from dra_daemon.backends.direct.files import Setting, below, given_roots, read_setting
from dra_daemon.backends.interface import (
    Holdings,
    Host,
    PoolFacts,
    SetCpus,
    SetMemoryLimit,
    ShrinkMemory,
    Write,
)
from dra_daemon.backends.linux.base import CgroupV2Backend
from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.linux.sampler import Target
from dra_daemon.backends.undo import Key, Original
from dra_daemon.config.schema import Config, Pool
from dra_daemon.config.wording import closest
from dra_daemon.errors import DraError, NoPermissionError, PolicyKeyError
from dra_daemon.events import Event, Resource
from dra_daemon.units import format_cpu_list, parse_cpu_list


class DirectBackend(CgroupV2Backend):
    """Cgroups are named by their path below the mount. Subclasses know one version's files."""

    def __init__(self, state_dir: Path, roots: Roots | None = None) -> None:
        super().__init__(state_dir, roots or Roots(**given_roots()))
        self._config: Config | None = None
        self._unusable: dict[str, str | None] = {}
        """Pools to keep an eye on: what is wrong with each, or None if it is missing."""
        self._parents: dict[Path, frozenset[int]] = {}
        self._reviewed = Holdings((), ())
        self._writable: dict[Key, str] = {}
        """The pool of each setting that dra may write."""
        self._expected: dict[Key, Setting] = {}
        """Each setting as dra last left it. Only the write lane changes these two."""

    @abstractmethod
    def _describe(self, pools: tuple[PoolFacts, ...], cgroup: str | None) -> Host:
        """The whole host. `cgroup` is one to probe for what cannot be measured."""

    @abstractmethod
    def _needed_folders(self, pool: Pool) -> list[Path]: ...

    @abstractmethod
    def _obstacle(self, pool: Pool, writes: bool) -> str | None:
        """Why dra cannot manage this existing cgroup, and the fix."""

    @abstractmethod
    def _file(self, cgroup: str, resource: Resource) -> Path: ...

    @abstractmethod
    def _usable_cpus(self, folder: Path) -> frozenset[int]: ...

    @abstractmethod
    def _memory_ceiling(self, cgroup: str, original: str) -> int | None: ...

    @abstractmethod
    def _write_cpus(self, cgroup: str, cpus: frozenset[int], restoring: bool = False) -> None: ...

    @abstractmethod
    def _write_memory(self, cgroup: str, limit: SetMemoryLimit | ShrinkMemory | str) -> None:
        """Write a limit and read it back. Text is an original, to be written as it is."""

    def inspect(self, config: Config) -> Host:
        host, unusable, _ = self._survey(config)
        for name, obstacle in unusable.items():
            if obstacle or not config.pools[name].optional:
                problem = obstacle or self._missing(config.pools[name])
                raise PolicyKeyError(("pools", name, "cgroup"), problem)
        return host

    def attach(self, config: Config) -> Host:
        host, self._unusable, self._parents = self._survey(config)
        pools = {facts.name: config.pools[facts.name] for facts in host.pools}
        writable = {
            key: name
            for name, pool in pools.items()
            if config.writes_to(name) and name not in self._unusable
            for key in _keys(pool)
        }
        if self._config is None:
            self._require_access(writable)
        self._worker.finish(partial(self._take_over, config, writable))
        targets = [
            Target(name, below(self._roots.mount, pool.cgroup or ""), pool.memory is not None)
            for name, pool in pools.items()
        ]
        self._watch(host, targets)
        self._reviewed = self._sampler.holdings
        return host

    def restore(self, keep_cpus: bool = False) -> None:
        self._worker.cancel()
        self._worker.finish(
            lambda: self._put_back(
                key for key in self._undo.originals if not (keep_cpus and key[1] == "cpu")
            )
        )

    def _survey(
        self, config: Config
    ) -> tuple[Host, dict[str, str | None], dict[Path, frozenset[int]]]:
        """The host, the pools that cannot be used, and the CPUs of the others' parents."""
        facts, unusable, parents = [], dict[str, str | None](), dict[Path, frozenset[int]]()
        for name, pool in config.pools.items():
            exists, obstacle = self._condition(pool, config.writes_to(name))
            if obstacle or not exists:
                unusable[name] = obstacle
            if not exists:
                continue
            why = self._stood_down.get(name, obstacle)
            ceiling = self._original_ceiling(pool.cgroup or "") if pool.memory else None
            facts.append(PoolFacts(name, memory_ceiling_bytes=ceiling, stood_down=why))
            parent = below(self._roots.mount, pool.cgroup or "").parent
            if pool.cpus and parent not in parents:
                parents[parent] = self._usable_cpus(parent)
        host = self._describe(tuple(facts), config.pools[facts[0].name].cgroup if facts else None)
        # A CPU can move between pools only if all their parents have it.
        cpus = tuple(cpu for cpu in host.cpus if all(cpu.id in own for own in parents.values()))
        if not cpus:
            apart = (
                f"the pools' parents ({', '.join(map(str, parents))}) have no CPU in common; "
                "widen their cpuset.cpus"
            )
            unusable |= {pool.name: apart for pool in facts}
            facts = [PoolFacts(pool.name, stood_down=apart) for pool in facts]
        return (
            Host(cpus or host.cpus, host.memory_bytes, tuple(facts), lacks=host.lacks),
            unusable,
            parents,
        )

    def _condition(self, pool: Pool, writes: bool) -> tuple[bool, str | None]:
        """Whether the pool exists, and what stands in dra's way."""
        try:
            folders = self._needed_folders(pool)
        except DraError as error:
            return False, str(error)
        exists = all(map(os.path.isdir, folders))
        return exists, self._obstacle(pool, writes) if exists else None

    def _missing(self, pool: Pool) -> str:
        folder = next(filterfalse(os.path.isdir, self._needed_folders(pool)), Path())
        _, siblings, _ = next(os.walk(folder.parent), ("", list[str](), list[str]()))
        meant = closest(folder.name, siblings)
        hint = f"Did you mean {meant!r}? Otherwise create it" if meant else "Create it"
        return f"there is no cgroup {str(folder)!r}. {hint}, or set `optional: true`."

    def _original_ceiling(self, cgroup: str) -> int | None:
        live = read_setting(self._file(cgroup, "memory"))
        if live is None:
            return None
        original = self._originals().get((cgroup, "memory"))
        same = original and original.values["inode"] == live.inode
        return self._memory_ceiling(
            cgroup, original.values["text"] if original and same else live.text
        )

    def _originals(self) -> Mapping[Key, Original]:
        try:
            return self._undo.originals
        except PermissionError:  # A dry run or a check without root.
            return {}

    def _require_access(self, keys: Iterable[Key]) -> None:
        for file in (self._file(*key) for key in keys):
            if not os.access(file, os.W_OK):
                raise NoPermissionError(
                    f"dra may not write {file}. Run it as root or as the cgroup's owner, with the "
                    "cgroup tree mounted writable; or use --dry-run."
                )

    def _review(self) -> None:
        assert self._config
        config = self._config
        if any(cpus != self._usable_cpus(parent) for parent, cpus in self._parents.items()):
            self._host_changed = True
        for name, obstacle in self._unusable.items():
            exists, now = self._condition(config.pools[name], config.writes_to(name))
            if exists != (name in self._folders) or (now != obstacle and self._parents_meet()):
                self._host_changed = True
        before, self._reviewed = self._reviewed, self._sampler.holdings
        if before is not self._reviewed and (suspects := self._unexpected(config, before)):
            self._worker.run(partial(self._look_for_rivals, suspects), writing=True)

    def _parents_meet(self) -> bool:
        return not self._parents or bool(frozenset.intersection(*self._parents.values()))

    def _unexpected(self, config: Config, before: Holdings) -> list[Key]:
        """Settings that have changed to something that dra did not write."""
        now, changed = self._reviewed, dict[Key, str]()
        for row, name in enumerate(self._folders):
            cgroup = config.pools[name].cgroup or ""
            if now.cpus[row] != before.cpus[row]:
                changed[cgroup, "cpu"] = format_cpu_list(now.cpus[row])
            if now.memory_limit_bytes[row] != before.memory_limit_bytes[row]:
                changed[cgroup, "memory"] = str(now.memory_limit_bytes[row])
        unknown = Setting("", "")
        return [
            key
            for key, text in changed.items()
            if key in self._writable and self._expected.get(key, unknown).text != text
        ]

    def _reclaim(self, shrink: ShrinkMemory, cancelled: Callable[[], bool]) -> None:
        super()._reclaim(shrink, lambda: cancelled() or shrink.pool not in self._writable.values())

    # The rest runs on the write lane.

    def _take_over(self, config: Config, writable: dict[Key, str]) -> None:
        self._config = config
        if os.access(self._state_dir, os.W_OK):
            self._let_go(key for key in self._originals() if key not in writable)
        self._writable = writable
        self._expected = {key: self._expected[key] for key in self._expected.keys() & writable}
        for key in writable.keys() - self._expected.keys():
            # Whoever has just made a cgroup may be about to give it its first CPUs.
            if (live := read_setting(self._file(*key))) and live.text:
                self._expected[key] = live

    def _look_for_rivals(self, keys: list[Key]) -> None:
        for key in keys:
            live = self._read_unless_rivalled(key)
            # A cgroup that came back new may have new limits of the administrator's.
            if live is None or key not in self._expected:
                self._note_host_change()

    def _read_unless_rivalled(self, key: Key) -> Setting | None:
        """The live setting. If it is someone else's, it stays theirs, and so does the pool."""
        file = self._file(*key)
        live, expected = read_setting(file), self._expected.get(key)
        if live is None or expected is None or live.inode != expected.inode:
            self._expected.pop(key, None)
            return live
        if live == expected or (key[1] == "cpu" and self._unplugged(expected.text, live.text)):
            self._expected[key] = live
            return live
        del self._expected[key]
        self._undo.forget([key])
        if (pool := self._writable.get(key)) and pool not in self._stood_down:
            self._stand_down(pool, f"something else set {file} to {live.text or 'nothing'}")
            # Nobody would raise a limit of dra's from now on.
            self._let_go([(key[0], "memory")])
        return None

    def _unplugged(self, before: str, now: str) -> bool:
        """Version 1 drops a CPU that goes offline from every cpuset."""
        online = parse_cpu_list((self._roots.sysfs / "devices/system/cpu/online").read_text())
        return parse_cpu_list(now) == parse_cpu_list(before) & online

    def _apply(self, write: Write) -> None:
        assert self._config
        folder = self._folder(write.pool)
        cgroup = self._config.pools[write.pool].cgroup or ""
        key: Key = (cgroup, "cpu" if isinstance(write, SetCpus) else "memory")
        if key not in self._writable:
            raise DraError("the policy does not let dra write this setting")
        live = self._read_unless_rivalled(key)
        if live is None:
            raise DraError(self._stood_down.get(write.pool, "its cgroup or controller is gone"))
        if isinstance(write, SetCpus):
            usable = self._usable_cpus(folder.parent)
            # The kernel would take these, and then run the pool on all its parent's CPUs.
            if not write.cpus or not write.cpus <= usable:
                raise DraError(f"it can have only some of CPUs {format_cpu_list(usable)}")
        original = self._undo.originals.get(key)
        if original is None or original.values["inode"] != live.inode:
            self._undo.revise([Original(*key, live._asdict())])
        try:
            if isinstance(write, SetCpus):
                self._write_cpus(cgroup, write.cpus)
            else:
                self._write_memory(cgroup, write)
        finally:
            if written := read_setting(self._file(*key)):
                self._expected[key] = written
        if isinstance(write, SetCpus) and (granted := self._usable_cpus(folder)) != write.cpus:
            raise DraError(f"the kernel gave it CPUs {format_cpu_list(granted)} instead")

    def _let_go(self, keys: Iterable[Key]) -> None:
        try:
            self._put_back(keys)
        except DraError as error:
            self._worker.tell(Event("restore_failed", str(error), level="error"))

    def _put_back(self, keys: Iterable[Key]) -> None:
        """Memory goes first. A cpuset may be refused until a sibling has let go of its CPUs."""
        left = sorted(keys, key=lambda key: key[1] == "cpu")
        while left:
            failures = {}
            for key in left:
                try:
                    self._put_one_back(key)
                except (OSError, DraError) as error:
                    failures[key] = error
            self._undo.forget(key for key in left if key not in failures)
            if len(failures) == len(left):
                raise _restore_error(failures)
            left = list(failures)

    def _put_one_back(self, key: Key) -> None:
        original = self._undo.originals.get(key)
        live = original and self._read_unless_rivalled(key)
        if original and live and live.inode == original.values["inode"]:
            self._expected.pop(key, None)
            if key[1] == "memory":
                self._write_memory(key[0], original.values["text"])
            else:
                self._restore_cpus(key[0], parse_cpu_list(original.values["text"]))

    def _restore_cpus(self, cgroup: str, cpus: frozenset[int]) -> None:
        try:
            self._write_cpus(cgroup, cpus, restoring=True)
        except OSError as error:
            if error.errno not in _NO_LONGER_POSSIBLE:
                raise
            usable = self._usable_cpus(below(self._roots.mount, cgroup).parent)
            self._write_cpus(cgroup, cpus & usable or usable, restoring=True)


_NO_LONGER_POSSIBLE = (errno.ENOSPC, errno.EACCES, errno.EINVAL)
"""A cpuset with tasks cannot be empty again; under version 1 it cannot exceed its parent."""


def _keys(pool: Pool) -> list[Key]:
    managed: dict[Resource, object] = {"cpu": pool.cpus, "memory": pool.memory}
    return [(pool.cgroup or "", resource) for resource, limits in managed.items() if limits]


def _restore_error(failures: Mapping[Key, Exception]) -> DraError:
    causes = "; ".join(
        getattr(error, "strerror", None) or str(error) for error in failures.values()
    )
    denied = all(isinstance(error, PermissionError) for error in failures.values())
    kind = NoPermissionError if denied else DraError
    return kind(f"Some settings are not restored: {causes}. Run `dra restore` again as root.")
