"""Kernel weights and fences on systemd units, set through the backend alone."""

from contextlib import closing
from pathlib import Path

import pytest

from dra_daemon.backends.interface import IDLE, Ancestor, SetCpus, SetWeight
from dra_daemon.backends.systemd import SystemdBackend
from dra_daemon.config.load import load
from support.contract_test import apply
from support.guest import CGROUPS, POLICY, cpus, settings, sh, show, until, weight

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


def test_a_change_of_kind_restores_what_the_other_kind_wrote(guest, backend):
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
