"""A small in-memory host, and a backend for it made of the real write lanes and undo record."""

from dataclasses import dataclass, field

import numpy as np

from dra_daemon.backends.interface import (
    IDLE,
    Ancestor,
    Cpu,
    Holdings,
    Host,
    MemorySample,
    PoolFacts,
    Sample,
    SetCpus,
    SetWeight,
    ShrinkMemory,
    Wake,
)
from dra_daemon.backends.linux.weights import weight_text
from dra_daemon.backends.ownership import Ownership
from dra_daemon.backends.undo import IDLE_CLASS, Original, UndoRecord
from dra_daemon.backends.worker import Worker, one_by_one
from dra_daemon.backends.writable import Writable, control_of
from dra_daemon.config.load import load
from dra_daemon.units import GIB, format_cpu_list, parse_cpu_list

STEP_S = 0.1


def policy_file(folder, text, exclusive=True):
    path = folder / "dra.yaml"
    path.write_text(f"exclusive: {exclusive}\n{text}")
    return load(path).config


@dataclass
class Group:
    """One pool, as a kernel keeps it."""

    cpus: frozenset
    limit: int | None = None
    weight: int | None = None
    ancestors: tuple = ()
    threads: float = 0.0
    anonymous: float = 0.0
    wanted_anonymous: float = 0.0
    cache: float = 0.0
    wanted_cache: float = 0.0
    present: bool = True
    stood_down: str | None = None

    @property
    def used(self):
        return self.anonymous + self.cache

    @property
    def frozen(self):
        return self.limit is not None and self.limit <= self.anonymous < self.wanted_anonymous

    def step(self, bytes_per_step):
        room = np.inf if self.limit is None else max(self.limit, self.anonymous)
        self.anonymous = min(self.wanted_anonymous, self.anonymous + bytes_per_step, room)
        self.cache = min(self.wanted_cache, self.cache + bytes_per_step, room - self.anonymous)


@dataclass
class Machine:
    """Subclasses inject faults through `step`, `write` and `may_work`."""

    groups: dict
    online: frozenset
    memory_bytes: int = 16 * GIB
    threads_per_core: int = 1
    bytes_per_step: float = GIB / 50
    unmanaged_bytes: float = 0.0
    wall_offset_s: float = 1_700_000_000.0
    steps: int = 0
    changed: bool = False
    writes: list = field(default_factory=list)

    @classmethod
    def unsplit(cls, names, cpus=8, **options):
        online = frozenset(range(cpus))
        return cls({name: Group(online) for name in names}, online, **options)

    def counts(self):
        return {name: len(self.effective(name)) for name in self.groups}

    def effective(self, name):
        return self.groups[name].cpus & self.online or self.online

    def is_split(self):
        sets = [self.effective(name) for name, group in self.groups.items() if group.present]
        return sum(map(len, sets)) == len(frozenset().union(*sets))

    def settings(self):
        return {
            name: (group.cpus, group.limit, group.weight) for name, group in self.groups.items()
        }

    def served(self, names):
        """The CPUs that each pool gets: each CPU goes to those who want it, by kernel weight."""
        groups = [self.groups[name] for name in names]
        unmet = np.array([group.threads * group.present for group in groups], float)
        if self.is_split():
            return np.minimum(unmet, [len(self.effective(name)) for name in names])
        weights = np.array([{None: 100, IDLE: 0.3}.get(g.weight, g.weight) for g in groups], float)
        allowed = np.array([[cpu in self.effective(n) for cpu in self.online] for n in names])
        wanted, free = unmet.copy(), np.ones(len(self.online))
        for _ in range(len(names) + 1):
            claims = allowed * (weights * (unmet > 1e-9) / allowed.sum(axis=1))[:, None]
            offers = claims / np.maximum(claims.sum(axis=0), 1e-12) * free
            taken = offers * np.minimum(unmet / np.maximum(offers.sum(axis=1), 1e-12), 1)[:, None]
            unmet, free = unmet - taken.sum(axis=1), free - taken.sum(axis=0)
        return wanted - unmet

    def delays(self, names, busy):
        """Waiting for other reasons than a lack of CPUs."""
        return 0.0

    def step(self):
        self.steps += 1
        for group in self.groups.values():
            group.step(self.bytes_per_step)

    def may_work(self):
        return True

    def submitted(self, change):
        pass

    def write(self, write):
        group = self.groups[write.pool]
        if not group.present:
            raise OSError("no such group")
        self.writes.append(write)
        if isinstance(write, SetCpus):
            group.cpus = write.cpus
        elif isinstance(write, SetWeight):
            group.weight = write.weight
        else:
            shrink = isinstance(write, ShrinkMemory)
            group.limit = max(write.limit_bytes, int(group.anonymous) if shrink else 0)
            group.step(0)


class OwnedGroups(Ownership):
    def __init__(self, state_dir, groups):
        super().__init__(UndoRecord(state_dir, "machine", "this boot"), lambda _pool, _why: None)
        self._groups = groups

    def live(self, name, control):
        group = self._groups[name]
        if control == "cpu":
            return format_cpu_list(group.cpus)
        if control == "weight":
            return "" if group.weight is None else weight_text(group.weight)
        return str(group.limit or "")

    def _read(self, original):
        return self.live(*original.key)

    def _describe_rival(self, original):
        return f"something else set {original.target}"

    def _put_back(self, originals):
        for original in originals:
            group, value = self._groups[original.target], original.value
            if original.resource == "cpu":
                group.cpus = parse_cpu_list(value)
            elif original.resource == "weight":
                group.weight = IDLE if value == IDLE_CLASS else int(value) if value else None
            else:
                group.limit = int(value) if value else None
        return {}


class MachineBackend:
    def __init__(self, state_dir, machine):
        self.machine = machine
        self.owned, self._writable = OwnedGroups(state_dir, machine.groups), Writable()
        self.worker = Worker(one_by_one(self._apply), threaded=False)
        self._sampled_s = self.now_s()
        self._holdings = None
        self._interrupted = False

    def inspect(self, config):
        machine = self.machine
        per_core = machine.threads_per_core
        return Host(
            tuple(Cpu(cpu, cpu // per_core) for cpu in sorted(machine.online)),
            machine.memory_bytes,
            tuple(
                PoolFacts(
                    name,
                    stood_down=machine.groups[name].stood_down,
                    allowed_cpus=self._original_cpus(name),
                    ancestors=tuple(map(Ancestor, machine.groups[name].ancestors)),
                    can_weigh=True,
                    can_idle=name != "other",
                )
                for name in dict.fromkeys([*config.pools, "other"])
                if name in machine.groups and machine.groups[name].present
            ),
        )

    def attach(self, config):
        host = self.inspect(config)
        self._names = [pool.name for pool in host.pools]
        self._managed = np.array([bool(config.pool(name).memory) for name in self._names], bool)
        self.machine.changed = False
        self._writable = Writable.of(config, {name: name for name in [*config.pools, "other"]})
        self.owned.release(lambda key: self._writable.is_surplus(self.owned.claims[key], False))
        return host

    def retake(self):
        self.owned.forget_rivals(self.owned.rivals)

    def now_s(self):
        return self.machine.steps * STEP_S

    def sample(self):
        machine, progress = self.machine, self.worker.progress()
        groups = [machine.groups[name] for name in self._names]
        cpus = tuple(map(machine.effective, self._names))
        holdings = Holdings(
            cpus, tuple(group.limit for group in groups), tuple(g.weight for g in groups)
        )
        if holdings != self._holdings:
            self._holdings = holdings
        present = np.array([group.present for group in groups], bool)
        threads = np.array([group.threads for group in groups]) * present
        busy = machine.served(self._names)
        levels = [(group.used, group.anonymous, group.frozen) for group in groups]
        used, anonymous, frozen = np.array(levels, float).reshape(-1, 3).T * self._managed * present
        elapsed_s, self._sampled_s = self.now_s() - self._sampled_s, self.now_s()
        return Sample(
            self.now_s(),
            machine.wall_offset_s + self.now_s(),
            elapsed_s,
            present,
            busy,
            np.maximum(threads - busy, 0) + machine.delays(self._names, busy),
            self._holdings,
            MemorySample(used, anonymous, anonymous, used * 0, frozen, machine.unmanaged_bytes),
            progress.writing,
            progress.shrinking,
            progress.failures,
            progress.events,
            machine.changed,
        )

    def submit(self, change):
        self.machine.submitted(change)
        self.worker.submit(change)

    def wait(self, deadline_s, on_cpu_pressure, on_memory_pressure):
        while not self._interrupted:
            for lane in (self.worker.write_lane, self.worker.shrink_lane):
                while self.machine.may_work() and lane.step():
                    pass
            self.machine.step()
            if self.now_s() >= deadline_s - 1e-6:
                return Wake.TIMER
            if self.machine.changed:
                return Wake.CHANGE
        self._interrupted = False
        return Wake.INTERRUPT

    def interrupt(self):
        self._interrupted = True

    def restore(self, keep_cpus=False):
        self.worker.cancel()
        self.owned.restore(keep_cpus)

    def close(self):
        self.worker.close()

    def _original_cpus(self, name):
        claim = self.owned.claims.get((name, "cpu"))
        return parse_cpu_list(claim.original.value) if claim else self.machine.groups[name].cpus

    def _apply(self, write):
        key = write.pool, control_of(write)
        self.owned.audit(key, contest=False)
        if key not in self.owned.claims:
            self.owned.claim([Original(*key, {"value": self.owned.live(*key)})])
        with self.owned.writing([key], fence=not self._writable.split):
            self.machine.write(write)
