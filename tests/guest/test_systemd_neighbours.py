"""Other people's cgroups and tasks come through dra as they were."""

import os
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from dra_daemon.backends.interface import SetCpus
from dra_daemon.backends.systemd import SystemdBackend
from dra_daemon.config.load import load
from dra_daemon.errors import PolicyKeyError
from support.contract_test import apply, sample_until
from support.guest import CGROUPS, POLICY, RUNTIME_DROP_INS, cgroup_of, cpus, sh, show, until

STATE = Path("/var/lib/dra")
POOLS = {"web": {"unit": "web.slice", "weight": 10}, "batch": {"unit": "batch.slice"}}


@pytest.fixture
def backend(guest):
    guest.slices("web.slice", "batch.slice")
    with closing(SystemdBackend(STATE)) as backend:
        yield backend
        backend.restore()


def configure(guest, pools=POOLS, **keys):
    guest.policy({"pools": pools, **keys})
    return load(POLICY).config


def move(backend, **lists):
    assert not apply(backend, *(SetCpus(pool, frozenset(own)) for pool, own in lists.items()))[1]


def affinity(unit):
    return os.sched_getaffinity(int(show(unit, "MainPID")))


def test_pinning_outlasts_a_fence_and_a_crash(guest, backend):
    unlisted = guest.run("exec sleep infinity", CPUAffinity=1, Type="exec")
    inside = guest.run("exec sleep infinity", "batch.slice", CPUAffinity="2 3", Type="exec")
    assert backend.attach(configure(guest)).pools[1].pinned_cpus == {2}
    for fence, left in (({3, 4}, {3}), ({2, 3, 4}, {2, 3}), ({6, 7}, {6, 7})):
        move(backend, batch=fence)
        assert (affinity(unlisted), affinity(inside)) == ({1}, left)
    with closing(SystemdBackend(STATE)) as survivor:
        survivor.restore()
    assert (affinity(unlisted), affinity(inside)) == ({1}, {2, 3})


@pytest.mark.slow
def test_a_split_that_would_keep_units_from_starting_is_refused(guest, backend):
    deadline = "exec chrt -d --sched-runtime 1000000 --sched-period 100000000 0 sleep infinity"
    unit = guest.run(deadline)
    until(lambda: sh(f"chrt -p {show(unit, 'MainPID')}").count("DEADLINE"))
    with pytest.raises(PolicyKeyError, match=unit):
        backend.inspect(configure(guest, exclusive=True))
    assert backend.inspect(configure(guest))


@pytest.mark.slow
def test_a_handmade_slice_keeps_its_settings(guest, backend):
    own = CGROUPS / "sched.slice"
    job = own / "job.scope"
    job.mkdir(parents=True)
    # Passing the controllers on is what keeps systemd from switching them off at the root.
    sh(f"echo +cpuset +memory | tee {CGROUPS}/cgroup.subtree_control {own}/cgroup.subtree_control")
    theirs = {"cpuset.cpus": "1-3\n", "memory.max": f"{2**29}\n"}
    with subprocess.Popen(["sleep", "infinity"]) as task:
        try:
            for name, text in (theirs | {"job.scope/cgroup.procs": str(task.pid)}).items():
                (own / name).write_text(text)
            config = configure(guest, exclusive=True)
            assert "/sched.slice is no systemd unit" in backend.inspect(config).lacks[-1]
            backend.attach(config)
            move(backend, other={0})
            assert cpus("init.scope") == {0}
            backend.restore()
            assert {name: (own / name).read_text() for name in theirs} == theirs
        finally:
            task.kill()
    job.rmdir()
    own.rmdir()


@pytest.mark.slow
def test_a_partition_stays_valid(guest, backend):
    guest.slices("rt.slice", AllowedCPUs="6-7")
    guest.run("exec sleep infinity", "rt.slice")
    partition = cgroup_of("rt.slice") / "cpuset.cpus.partition"
    partition.write_text("isolated")
    try:
        host = backend.attach(configure(guest, exclusive=True))
        assert [cpu.id for cpu in host.cpus] == list(range(6))
        move(backend, other={0}, web={1, 2}, batch={3})
        backend.restore()
        assert (partition.read_text(), cpus("rt.slice")) == ("isolated\n", {6, 7})
        assert cpus("init.scope") == cpus("web.slice") == set(range(6))
    finally:
        partition.write_text("member")


@pytest.mark.slow
def test_finished_template_instances_leave_nothing_behind(guest, backend):
    guest.service("db.service", "exec sleep infinity")
    guest.service("job@.service", "exec sleep 1", start=False, Slice="system.slice")
    backend.attach(configure(guest, {"db": {"unit": "db.service"}}, exclusive=True))
    move(backend, other={0})

    def is_recorded():
        return "job@" in (STATE / "undo.json").read_text()

    sh("systemctl start job@{1..5}")
    sample_until(backend, lambda _: is_recorded())
    sample_until(backend, lambda _: not (is_recorded() or list(RUNTIME_DROP_INS.glob("job@*"))))
    assert not list(CGROUPS.glob("system.slice/job@*"))


@pytest.mark.slow
def test_a_service_that_starts_in_an_exclusive_pool_is_reported(guest, backend):
    guest.service("app.service", "exec sleep infinity", Slice="web.slice")
    backend.attach(configure(guest, exclusive=True))
    assert not backend.sample().started
    sh("systemctl restart app.service")
    started_s = time.monotonic()
    backend.wait(started_s + 30, False, False)
    assert time.monotonic() - started_s < 10
    assert [backend.sample().started for _ in range(2)] == [{"web"}, set()]
