"""Kernel weights and fences on systemd units: through the backend alone, then the service."""

import os
import signal
from contextlib import closing
from pathlib import Path

import pytest

from dra_daemon.backends.interface import IDLE, Ancestor, SetCpus, SetWeight
from dra_daemon.backends.systemd import SystemdBackend
from dra_daemon.config.load import load
from support.contract_test import apply
from support.guest import CGROUPS, POLICY, cpus, offline, settings, sh, show, until, weight

EVERY_CPU = set(range(8))
POOLS = {"web": {"unit": "web.slice", "weight": 10}, "batch": {"unit": "batch.slice"}}


@pytest.fixture
def backend(guest):
    guest.slices("web.slice", "batch.slice")
    guest.run("exec sleep infinity", "batch.slice")
    with closing(SystemdBackend(Path("/var/lib/dra"))) as backend:
        yield backend
        backend.restore()


def attach(guest, backend, pools=POOLS, **keys):
    guest.policy({"pools": pools, **keys})
    return {pool.name: pool for pool in backend.attach(load(POLICY).config).pools}


def write(backend, *writes):
    assert not apply(backend, *writes)[1]


@pytest.mark.slow
def test_weights_and_a_fence_touch_nothing_else_and_are_put_back(guest, backend):
    before, controllers = settings(), (CGROUPS / "cgroup.subtree_control").read_text()
    facts = attach(guest, backend)
    assert facts["batch"].can_idle
    assert not facts["other"].can_weigh
    fence = SetCpus("batch", frozenset({6, 7}))
    write(backend, SetWeight("web", 1000), SetWeight("batch", IDLE), fence)
    assert (weight("web.slice"), weight("batch.slice"), cpus("batch.slice")) == (1000, IDLE, {6, 7})
    assert cpus("web.slice") == cpus("init.scope") == EVERY_CPU
    write(backend, SetWeight("batch", 7))
    sh("systemctl daemon-reload")
    assert weight("batch.slice") == 7

    write(backend, SetWeight("batch", IDLE))
    backend.restore(keep_cpus=True)
    assert (weight("web.slice"), weight("batch.slice"), cpus("batch.slice")) == (1000, 100, {6, 7})
    backend.restore()
    assert settings() == before
    assert (CGROUPS / "cgroup.subtree_control").read_text() == controllers
    assert show("web.slice", "CPUWeight") == "[not set]"


@pytest.mark.slow
def test_an_administrators_weight_and_list_come_back_when_pools_change_kind(guest, backend):
    sh("systemctl set-property --runtime web.slice CPUWeight=300 AllowedCPUs=0-5")
    before = settings()
    attach(guest, backend)
    write(backend, SetWeight("web", 1000), SetWeight("batch", IDLE))
    attach(guest, backend, exclusive=True)
    assert (weight("web.slice"), weight("batch.slice")) == (300, 100)
    lists = {"web": {1}, "batch": {2}, "other": {0}}
    write(backend, *(SetCpus(pool, frozenset(own)) for pool, own in lists.items()))
    assert attach(guest, backend)["web"].allowed_cpus == set(range(6))
    until(lambda: settings() == before)


@pytest.mark.slow
def test_a_listed_other_is_weighed_and_fenced_unit_by_unit(guest, backend):
    guest.service("db.service", "exec sleep infinity")
    before = settings()
    pools = {"db": {"unit": "db.service", "weight": 5}, "other": {"weight": 1}}
    facts = attach(guest, backend, pools)
    assert facts["db"].ancestors == (Ancestor("system.slice", 100),)
    assert facts["other"].can_weigh
    write(backend, SetWeight("other", 20), SetCpus("other", frozenset({7})))
    assert weight("dbus.service") == weight("web.slice") == 20
    assert weight("init.scope") == weight("system.slice") == 100
    assert (cpus("dbus.service"), cpus("db.service")) == ({7}, EVERY_CPU)
    assert apply(backend, SetWeight("other", IDLE))[1]
    facts = attach(guest, backend, {"system": {"unit": "system.slice"}})
    assert facts["system"].can_weigh
    assert not facts["system"].can_idle
    until(lambda: settings() == before)


def test_the_service_shares_five_pools_on_two_cpus_and_lets_go_after_a_kill(guest):
    """Its sandbox must also let it put back the pinning that a closing fence erases."""
    weights = {"web": 50, "db": 8, "api": 8, "ci": 3, "batch": 1}
    guest.slices(*(f"{name}.slice" for name in weights))
    pinned = guest.run("exec sleep infinity", CPUAffinity=1, User="nobody", Type="exec")
    guest.write("/etc/systemd/system/dra.service.d/test.conf", "[Service]\nRestartSec=1h\n")
    sh("systemctl daemon-reload")
    with offline(*range(2, 8)):
        before, controllers = settings(), (CGROUPS / "cgroup.subtree_control").read_text()
        pools = {name: {"unit": f"{name}.slice", "weight": n} for name, n in weights.items()}
        pools["web"]["cpus"] = {"min": 1}
        guest.start_dra({"pools": pools})
        until(lambda: len(cpus("batch.slice")) == 1 and weight("web.slice") > weight("db.slice"))
        until(lambda: weight("db.slice") > weight("ci.slice") > weight("batch.slice"))
        assert cpus("web.slice") == cpus("init.scope") == {0, 1}
        assert os.sched_getaffinity(int(show(pinned, "MainPID"))) == {1}

        os.kill(int(show("dra", "MainPID")), signal.SIGKILL)
        until(lambda: show("dra", "SubState") == "auto-restart", 60)
        assert (weight("batch.slice"), len(cpus("batch.slice"))) == (100, 1)
        guest.stop("dra")
        until(lambda: settings() == before, 60)
        assert (CGROUPS / "cgroup.subtree_control").read_text() == controllers


@pytest.mark.slow
def test_services_restart_and_count_cpus_as_without_dra(guest):
    guest.slices("web.slice", "batch.slice")
    guest.service("app.service", "nproc >/run/seen; exec sleep infinity", Slice="web.slice")
    for cpu in range(8):
        guest.service(f"on{cpu}.service", "exec sleep infinity", CPUAffinity=cpu, Type="exec")
    guest.service(
        "in.service", "exec sleep infinity", CPUAffinity=1, Type="exec", Slice="batch.slice"
    )
    guest.start_dra({"pools": POOLS | {"web": POOLS["web"] | {"cpus": {"min": 6}}}})
    until(lambda: len(cpus("batch.slice")) <= 2)
    sh("rm /run/seen; systemctl restart app on{0..7} in")
    until(lambda: sh("cat /run/seen || true") == "8")
    guest.stop("dra")
    masks = [os.sched_getaffinity(int(show(f"on{cpu}", "MainPID"))) for cpu in range(8)]
    assert masks == [{cpu} for cpu in range(8)]
