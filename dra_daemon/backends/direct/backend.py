"""Find the pools' cgroups, and write their settings."""

import errno
import math
import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from dra_daemon.backends.direct.files import (
    below,
    given_roots,
    read_file,
    why_missing,
    write_weight,
)
from dra_daemon.backends.direct.owned import OwnedFiles, recorded_roots
from dra_daemon.backends.interface import (
    IDLE,
    Holdings,
    Host,
    PoolFacts,
    SetCpus,
    SetMemoryLimit,
    SetWeight,
    ShrinkMemory,
    Write,
)
from dra_daemon.backends.linux import weights
from dra_daemon.backends.linux.base import CgroupV2Backend
from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.linux.pinning import Pinning
from dra_daemon.backends.linux.sampler import Target
from dra_daemon.backends.notices import second_writer
from dra_daemon.backends.ownership import Finding
from dra_daemon.backends.undo import Control, Key, Original, recorded_originals
from dra_daemon.backends.writable import Writable, control_of
from dra_daemon.config.schema import Config, Pool
from dra_daemon.errors import DraError, NoPermissionError, PolicyKeyError
from dra_daemon.events import Event
from dra_daemon.units import format_cpu_list, parse_cpu_list

_RETRY_GAP_S = 10.0
_NO_LONGER_POSSIBLE = (errno.ENOSPC, errno.EACCES, errno.EINVAL)
"""A cpuset with tasks cannot be empty again; under version 1 it cannot exceed its parent."""


class DirectBackend(CgroupV2Backend):
    """Cgroups are named by their path below the mount. Subclasses know one version's files."""

    def __init__(self, state_dir: Path, roots: Roots | None = None) -> None:
        super().__init__(state_dir, roots or Roots(**given_roots()))
        self._config: Config | None = None
        self._unusable: dict[str, str | None] = {}
        """Pools to keep an eye on: what is wrong with each, or None if it is missing."""
        self._parents: dict[Path, frozenset[int]] = {}
        self._reviewed: Holdings | None = None
        self._retry_due_s = math.inf
        self._writable = Writable()

    @abstractmethod
    def _describe(self, pools: tuple[PoolFacts, ...], cgroup: str | None) -> Host:
        """The whole host. `cgroup` is one to probe for what cannot be measured."""

    @abstractmethod
    def _needed_folders(self, pool: Pool) -> list[Path]: ...

    @abstractmethod
    def _obstacle(self, pool: Pool, writes: bool) -> str | None:
        """Why dra cannot manage this existing cgroup, and the fix."""

    @abstractmethod
    def _why_leave_alone(self, pool: Pool) -> str | None:
        """What somebody else does to this cgroup, so that dra should only measure it."""

    @abstractmethod
    def _why_no_weight(self, cgroup: str) -> str | None: ...

    @abstractmethod
    def _own_cgroup(self) -> Path:
        """Where the cpu controller has dra, below the mount."""

    @abstractmethod
    def file(self, cgroup: str, control: Control) -> Path: ...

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
                problem = obstacle or why_missing(self._needed_folders(config.pools[name]))
                raise PolicyKeyError(("pools", name, "cgroup"), problem)
        return host

    def attach(self, config: Config) -> Host:
        host, self._unusable, self._parents = self._survey(config)
        cgroups = {facts.name: config.pools[facts.name].cgroup or "" for facts in host.pools}
        barred = {
            facts.name: facts.stood_down
            for facts in host.pools
            if facts.stood_down and not self._rival_of(cgroups[facts.name])
        }
        self._tell_of_barred(barred)
        writable = Writable.of(config, {name: cgroups[name] for name in cgroups.keys() - barred})
        if self._config is None:
            self._require_access(key for key in writable.keys if key[1] != "weight")
        self._worker.finish(partial(self._take_over, config, writable))
        targets = [
            Target(name, below(self._roots.mount, cgroup), config.pools[name].memory is not None)
            for name, cgroup in cgroups.items()
        ]
        self._watch(host, targets)
        self._reviewed = None
        return host

    def retake(self) -> None:
        if owned := self._owned_if_readable():
            owned.forget_rivals(owned.rivals)

    def restore(self, keep_cpus: bool = False) -> None:
        roots = recorded_roots(recorded_originals(self._state_dir), self._roots)
        if self._config is None and roots != self._roots:
            with closing(type(self)(self._state_dir, roots)) as where_it_ran:
                return where_it_ran._restore(keep_cpus)
        return self._restore(keep_cpus)

    def _restore(self, keep_cpus: bool) -> None:
        self._worker.cancel()
        self._worker.finish(partial(self._owned.restore, keep_cpus))

    @cached_property
    def _owned(self) -> OwnedFiles:
        return OwnedFiles(self._undo, self._on_rival, self._roots, self)

    @cached_property
    def _pinning(self) -> Pinning:
        return Pinning(self._roots, self._state_dir)

    def _owned_if_readable(self) -> OwnedFiles | None:
        with suppress(PermissionError, DraError):  # Without root, or beside another backend.
            return self._owned
        return None

    def _rival_of(self, cgroup: str) -> str | None:
        owned = self._owned_if_readable()
        return owned.why_left_alone(cgroup) if owned else None

    def _on_rival(self, cgroup: str, why: str | None) -> None:
        for name, pool in self._config.pools.items() if self._config else ():
            if pool.cgroup == cgroup:
                self._worker.tell(second_writer(name, why))
        self._note_host_change()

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
            facts.append(self._facts(name, pool, obstacle))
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
        shared = [config.pools[pool.name] for pool in facts if config.shares(pool.name)]
        lacks = dict.fromkeys((*host.lacks, *filter(None, map(self._why_no_idle_class, shared))))
        host = Host(cpus or host.cpus, host.memory_bytes, tuple(facts), lacks=tuple(lacks))
        return host, unusable, parents

    def _facts(self, name: str, pool: Pool, obstacle: str | None) -> PoolFacts:
        cgroup = pool.cgroup or ""
        high = self._original_value((cgroup, "memory")) if pool.memory else None
        facts = PoolFacts(
            name,
            memory_ceiling_bytes=None if high is None else self._memory_ceiling(cgroup, high),
            stood_down=self._rival_of(cgroup) or obstacle or self._why_leave_alone(pool),
            allowed_cpus=parse_cpu_list(self._original_value((cgroup, "cpu")) or ""),
        )
        if self._why_no_weight(cgroup):
            return facts
        folder, inside = self.file(cgroup, "weight").parent, Path(cgroup.lstrip("/"))
        return replace(
            facts,
            ancestors=weights.ancestors_of(folder.parents[len(inside.parts) - 1], folder),
            can_weigh=True,
            can_idle=not (
                self._why_no_idle_class(pool) or self._own_cgroup().is_relative_to(inside)
            ),
        )

    def _why_no_idle_class(self, pool: Pool) -> str | None:
        if why := self._why_no_weight(pool.cgroup or ""):
            return why
        idle = self.file(pool.cgroup or "", "weight").with_name("cpu.idle")
        return None if idle.exists() else weights.NO_IDLE_CLASS

    def _as_it_is_now(self, host: Host) -> Host:
        assert self._config
        pools = self._config.pools
        if not self._parents_meet():
            return host
        facts = (self._facts(p.name, pools[p.name], self._unusable.get(p.name)) for p in host.pools)
        return replace(host, pools=tuple(facts))

    def _condition(self, pool: Pool, writes: bool) -> tuple[bool, str | None]:
        """Whether the pool exists, and what stands in dra's way."""
        try:
            folders = self._needed_folders(pool)
        except DraError as error:
            return False, str(error)
        exists = all(map(os.path.isdir, folders))
        return exists, self._obstacle(pool, writes) if exists else None

    def _original_value(self, key: Key) -> str | None:
        """What the administrator set, whether or not dra has replaced it since."""
        owned = self._owned_if_readable()
        claim = owned.claims.get(key) if owned else None
        with suppress(OSError):
            if live := read_file(self.file(*key)):
                same = claim and claim.original.values["inode"] == live.inode
                return claim.original.value if claim and same else live.text
        return None

    def _require_access(self, keys: Iterable[Key]) -> None:
        for file in (self.file(*key) for key in keys):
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
        if owned := self._owned_if_readable():
            owned.review_rivals()
            changed = self._reviewed is not self._sampler.holdings
            if (changed or time.monotonic() >= self._retry_due_s) and not self._worker.writing:
                self._reviewed, self._retry_due_s = self._sampler.holdings, math.inf
                if suspects := [key for key in self._writable.keys if self._has_drifted(key)]:
                    # The loop must not write over a value before it is known whose it is.
                    self._worker.run(partial(self._look_for_rivals, suspects), writing=True)

    def _parents_meet(self) -> bool:
        return not self._parents or bool(frozenset.intersection(*self._parents.values()))

    def _has_drifted(self, key: Key) -> bool:
        if (claim := self._owned.claims.get(key)) is None:
            return False
        with suppress(OSError):
            return self._owned.read_live(key) != (claim.original.values["inode"], claim.value)
        return True

    def _reclaim(self, shrink: ShrinkMemory, cancelled: Callable[[], bool]) -> None:
        def is_barred() -> bool:
            pool = self._config.pools.get(shrink.pool) if self._config else None
            key = (pool.cgroup or "" if pool else "", "memory")
            return key not in self._writable.keys or bool(self._rival_of(key[0]))

        super()._reclaim(shrink, lambda: cancelled() or is_barred())

    # The rest runs on the write lane.

    def _take_over(self, config: Config, writable: Writable) -> None:
        if os.access(self._state_dir, os.W_OK):
            owned = self._owned
            owned.attached = True
            for key in writable.keys - self._writable.keys:
                # What was set while no dra was watching is no rival's value, but the new original.
                with suppress(OSError):
                    owned.audit(key, contest=False)
            self._writable = writable
            self._let_go()
        self._config, self._writable = config, writable

    def _look_for_rivals(self, keys: list[Key]) -> None:
        for key in keys:
            try:
                self._audit(key)
            except Exception as error:
                self._retry_due_s = time.monotonic() + _RETRY_GAP_S
                self._worker.tell_upkeep_failed(error)

    def _audit(self, key: Key) -> None:
        if self._owned.audit(key) is not Finding.OURS:
            # A cgroup that came back new may have new limits of the administrator's.
            self._note_host_change()
            self._let_go()

    def _let_go(self) -> None:
        owned = self._owned
        try:
            owned.release(
                lambda k: self._writable.is_surplus(owned.claims[k], k[0] in owned.rivals)
            )
        except DraError as error:
            self._worker.tell(Event("restore_failed", str(error), level="error"))

    def _apply(self, write: Write) -> None:
        assert self._config
        folder = self._folder(write.pool)
        cgroup = self._config.pools[write.pool].cgroup or ""
        key: Key = (cgroup, control_of(write))
        if key not in self._writable.keys:
            raise DraError("the policy does not let dra write this setting")
        self._audit(key)
        if why := self._rival_of(cgroup):
            raise DraError(why)
        if isinstance(write, SetCpus):
            usable = self._usable_cpus(folder.parent)
            # The kernel would take these, and then run the pool on all its parent's CPUs.
            if not write.cpus or not write.cpus <= usable:
                raise DraError(f"it can have only some of CPUs {format_cpu_list(usable)}")
        self._owned.take(key)
        with self._owned.writing([key], fence=not self._writable.split):
            if isinstance(write, SetCpus):
                with self._pinning.kept([folder]):
                    self._write_cpus(cgroup, write.cpus)
                if (granted := self._usable_cpus(folder)) != write.cpus:
                    raise DraError(f"the kernel gave it CPUs {format_cpu_list(granted)} instead")
            elif isinstance(write, SetWeight):
                in_shares = self.file(*key).name == "cpu.shares" and write.weight != IDLE
                number = weights.shares_for(write.weight) if in_shares else write.weight
                write_weight(self.file(*key), weights.weight_text(number))
            else:
                self._write_memory(cgroup, write)

    def put_back(self, original: Original) -> None:
        cgroup = original.target
        if original.resource == "memory":
            self._write_memory(cgroup, original.value)
        elif original.resource == "weight":
            write_weight(self.file(*original.key), original.value)
        else:
            folder, cpus = below(self._roots.mount, cgroup), parse_cpu_list(original.value)
            with self._pinning.kept([folder]):
                try:
                    self._write_cpus(cgroup, cpus, restoring=True)
                except OSError as error:
                    if error.errno not in _NO_LONGER_POSSIBLE:
                        raise
                    usable = self._usable_cpus(folder.parent)
                    self._write_cpus(cgroup, cpus & usable or usable, restoring=True)
