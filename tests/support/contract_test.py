"""What every backend must do. Subclass `Contract` and give it a `stage` fixture.

A stage is a host with at least four CPUs and the pools `web` and `batch`, seen from outside the
backend. The name of this file makes pytest explain its failed assertions.
"""

from abc import ABC, abstractmethod

import pytest
import yaml

from dra_daemon.backends.interface import (
    IDLE,
    Change,
    SetCpus,
    SetMemoryLimit,
    SetWeight,
    ShrinkMemory,
    Wake,
)
from dra_daemon.config.load import load
from dra_daemon.control.loop import Loop
from dra_daemon.units import MIB

POOLS = ("web", "batch")
SHARING = {"exclusive": False, "pool_keys": {}}
"""For `Stage.config`, whose pools are otherwise exclusive."""


class Stage(ABC):
    keys = {}  # noqa: RUF012 (never changed)
    """Top-level keys of the policy file."""
    has_memory_limits = True
    confines_unlisted = False
    """A pool that leaves the policy joins `other`."""

    def __init__(self, folder):
        self.folder, self.state_dir = folder, folder / "state"
        self._opened = []

    @abstractmethod
    def target(self, pool):
        """The keys that name the pool in a policy file."""

    @abstractmethod
    def new_backend(self): ...

    @abstractmethod
    def cpus(self, pool):
        """Where the pool's tasks may run."""

    @abstractmethod
    def memory_limit(self, pool): ...

    def weight(self, pool):
        """The kernel weight, on a host whose pools can share."""
        raise NotImplementedError

    @abstractmethod
    def load(self, pool, threads):
        """Keep this many threads busy in the pool, and none in the other."""

    @abstractmethod
    def remove(self, pool): ...

    @abstractmethod
    def create(self, pool): ...

    def policy(self, pools=POOLS, pool_keys=None, **keys):
        """Write the policy file, and return its path."""
        if pool_keys is None:
            pool_keys = {"memory": {"min": "64MiB"}}
        policy = {
            "exclusive": True,
            "state_dir": str(self.state_dir),
            "runtime_dir": str(self.folder / "run"),
            "pools": {name: {**self.target(name), **pool_keys} for name in pools},
        }
        path = self.folder / "dra.yaml"
        path.write_text(yaml.safe_dump(policy | self.keys | keys, sort_keys=False))
        return path

    def config(self, *arguments, **keys):
        return load(self.policy(*arguments, **keys)).config

    def open(self):
        self._opened.append(self.new_backend())
        return self._opened[-1]

    def attach(self, *arguments, **keys):
        backend = self.open()
        return backend, backend.attach(self.config(*arguments, **keys))

    def split(self, backend, host):
        """Give web the last CPU and batch the two before it, and limit both pools' memory."""
        *_, first, second, last = (cpu.id for cpu in host.cpus)
        cpus = frozenset({last}), frozenset({first, second})
        limits = (256 * MIB, 128 * MIB) if self.has_memory_limits else (None, None)
        writes = [SetCpus("batch", cpus[1]), SetCpus("web", cpus[0])]
        writes += map(SetMemoryLimit, POOLS, filter(None, limits))
        holdings, failures = apply(backend, *writes)
        assert not failures
        assert (holdings.cpus[:2], holdings.memory_limit_bytes[:2]) == (cpus, limits)
        return dict(zip(POOLS, zip(cpus, limits, strict=True), strict=True))

    def settings(self):
        return {pool: (self.cpus(pool), self.memory_limit(pool)) for pool in POOLS}

    def close(self):
        for backend in self._opened:
            backend.close()


def pause(backend, seconds):
    deadline_s = backend.now_s() + seconds
    while backend.wait(deadline_s, False, False) is not Wake.TIMER:
        if backend.now_s() >= deadline_s:
            return


def sample_until(backend, condition, limit_s=30):
    """All the samples up to the first that meets the condition."""
    samples, deadline_s = [backend.sample()], backend.now_s() + limit_s
    while not condition(samples[-1]):
        assert backend.now_s() < deadline_s, samples[-1]
        backend.wait(backend.now_s() + 0.1, False, False)
        samples.append(backend.sample())
    return samples


def apply(backend, *writes, shrinks=()):
    """Returns the holdings once all has ended, and the failures on the way."""
    backend.submit(Change(writes, shrinks))
    samples = sample_until(backend, lambda sample: not (sample.writing or sample.shrinking))
    return samples[-1].holdings, [failure for sample in samples for failure in sample.failures]


def run_until(loop, condition, limit_s=60):
    for _ in range(limit_s * 4):
        loop.run(0.25)
        if condition():
            return
    pytest.fail(f"not within {limit_s} s: {loop.last}")


class Contract:
    def test_inspecting_describes_the_host_and_changes_nothing(self, stage):
        backend, _ = stage.attach()
        before = stage.settings()
        host = backend.inspect(stage.config())
        assert [pool.name for pool in host.pools] in (["web", "batch"], ["web", "batch", "other"])
        assert stage.cpus("web") | stage.cpus("batch") <= {cpu.id for cpu in host.cpus}
        assert host.memory_bytes > 512 * MIB
        assert stage.settings() == before

    def test_a_sample_shows_who_is_busy_and_how_many_wait(self, stage):
        backend, host = stage.attach()
        stage.split(backend, host)
        stage.load("web", 5)
        pause(backend, 0.2)
        before = backend.sample()
        pause(backend, 1.1)
        sample = backend.sample()
        assert sample.measured.all()
        assert sample.elapsed_s == pytest.approx(sample.time_s - before.time_s)
        assert sample.cpu_busy[:2] == pytest.approx([1, 0], abs=0.3)
        assert sample.cpu_waiting[0] > 2.5
        assert sample.cpu_waiting[1] < 1
        assert 0 <= sample.memory.working_set_bytes[0] <= sample.memory.used_bytes[0]
        assert sample.holdings is before.holdings

    def test_moves_reach_the_host_and_read_back(self, stage):
        backend, host = stage.attach()
        assert stage.split(backend, host) == stage.settings()
        kept, given = (frozenset({cpu}) for cpu in sorted(stage.cpus("batch")))
        grown = stage.cpus("web") | given
        holdings, failures = apply(backend, SetCpus("batch", kept), SetCpus("web", grown))
        assert not failures
        assert (stage.cpus("web"), stage.cpus("batch")) == holdings.cpus[:2] == (grown, kept)
        if stage.has_memory_limits:
            holdings, failures = apply(backend, shrinks=(ShrinkMemory("web", 192 * MIB),))
            assert not failures
            assert stage.memory_limit("web") == holdings.memory_limit_bytes[0] == 192 * MIB

    def test_a_refused_write_is_reported_and_drops_the_rest_of_its_change(self, stage):
        backend, host = stage.attach()
        before = stage.split(backend, host)
        refused = SetCpus("web", frozenset())
        rest = SetCpus("batch", frozenset({min(stage.cpus("batch"))}))
        _, failures = apply(backend, refused, rest)
        assert [failure.write for failure in failures] == [refused]
        assert failures[0].cause
        assert stage.settings() == before
        assert not apply(backend, rest)[1]
        assert stage.cpus("batch") == rest.cpus

    def test_a_pool_can_vanish_and_come_back(self, stage):
        backend, host = stage.attach()
        stage.split(backend, host)
        stage.remove("batch")
        sample = sample_until(backend, lambda sample: sample.host_changed)[-1]
        assert sample.measured[0]
        assert not sample.measured[1]
        assert apply(backend, SetCpus("batch", stage.cpus("web")))[1]
        assert "batch" not in [pool.name for pool in backend.attach(stage.config()).pools]
        assert not apply(backend, SetCpus("web", stage.cpus("web") | {host.cpus[-2].id}))[1]

        stage.create("batch")
        sample_until(backend, lambda sample: sample.host_changed)
        host = backend.attach(stage.config())
        assert stage.split(backend, host) == stage.settings()

    def test_a_later_process_restores_what_an_earlier_one_changed(self, stage):
        first, host = stage.attach()
        before = stage.settings()
        moved = stage.split(first, host)
        first.close()
        second, _ = stage.attach()
        assert stage.settings() == moved
        assert stage.split(second, host) == moved
        second.close()

        stage.open().restore(keep_cpus=True)
        assert stage.settings() == {pool: (moved[pool][0], before[pool][1]) for pool in POOLS}
        for _ in range(2):
            stage.open().restore()
            assert stage.settings() == before

    def test_a_pool_that_leaves_the_policy_is_restored_and_a_dry_run_restores_all(self, stage):
        backend, host = stage.attach()
        before = stage.settings()
        moved = stage.split(backend, host)
        backend.attach(stage.config(["web"]))
        cpus, limit = before["batch"]
        if stage.confines_unlisted:
            cpus -= moved["web"][0]
            assert not apply(backend, SetCpus("other", cpus))[1]
        assert stage.settings()["batch"] == (cpus, limit)
        assert stage.memory_limit("web") == moved["web"][1]
        backend.attach(stage.config(dry_run=True))
        assert stage.settings() == before

    def test_a_dry_run_decides_and_writes_nothing(self, stage):
        loop = Loop(stage.open(), stage.config(dry_run=True))
        before = stage.settings()
        stage.load("web", 5)

        def would_favour_web():
            would_be = loop.last and loop.last.allocation.cpus
            return would_be and len(would_be[0]) > len(would_be[1]) > 0

        run_until(loop, would_favour_web)
        loop.run(0.3)
        assert stage.settings() == before
        assert not list(stage.state_dir.glob("*"))

    def test_load_draws_cpus_and_a_stop_restores(self, stage):
        backend = stage.open()
        loop = Loop(backend, stage.config())
        before = stage.settings()
        for busy, idle in (POOLS, POOLS[::-1]):

            def drawn(busy=busy, idle=idle):
                more, fewer = stage.cpus(busy), stage.cpus(idle)
                return len(more) > len(fewer) and more.isdisjoint(fewer)

            stage.load(busy, 5)
            run_until(loop, drawn)
        backend.restore()
        assert stage.settings() == before

    def test_an_interrupt_ends_a_wait(self, stage):
        backend, _ = stage.attach()
        backend.interrupt()
        assert backend.wait(backend.now_s() + 30, True, True) is Wake.INTERRUPT


class SharingContract:
    """For backends whose pools can share CPUs."""

    @staticmethod
    def share(stage):
        """Make web heavy, and put batch in the idle class behind a fence."""
        backend, host = stage.attach(**SHARING)
        assert all(pool.can_weigh and pool.can_idle for pool in host.pools[:2])
        fence = SetCpus("batch", frozenset({host.cpus[-1].id}))
        holdings, failures = apply(backend, SetWeight("web", 700), SetWeight("batch", IDLE), fence)
        assert not failures
        assert holdings.cpus[1] == stage.cpus("batch") == fence.cpus
        assert (stage.weight("web"), stage.weight("batch")) == (700, IDLE)
        return backend

    @staticmethod
    def state(stage):
        return {pool: (stage.cpus(pool), stage.weight(pool)) for pool in POOLS}

    def test_weights_and_a_fence_reach_the_host_and_are_restored(self, stage):
        before = self.state(stage)
        backend = self.share(stage)
        assert stage.cpus("web") == before["web"][0]
        for weight in (3, IDLE):
            assert not apply(backend, SetWeight("batch", weight))[1]
            assert stage.weight("batch") == weight
        backend.restore()
        assert self.state(stage) == before

    def test_a_crash_keeps_the_fence_and_leaves_the_idle_class(self, stage):
        before = self.state(stage)
        self.share(stage).close()
        held = self.state(stage) | {"batch": (stage.cpus("batch"), 100)}
        stage.open().restore(keep_cpus=True)
        assert self.state(stage) == held
        stage.attach(**SHARING)[0].close()
        assert self.state(stage) == held
        stage.open().restore()
        assert self.state(stage) == before

    def test_a_change_of_kind_restores_what_the_other_kind_wrote(self, stage):
        before = self.state(stage)
        backend = self.share(stage)
        host = backend.attach(stage.config())
        assert [stage.weight(pool) for pool in POOLS] == [100, 100]
        stage.split(backend, host)
        backend.close()
        stage.attach(**SHARING)
        assert self.state(stage) == before
