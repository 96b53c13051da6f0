from contextlib import closing

import pytest

from dra_daemon.backends.interface import SetMemoryLimit, ShrinkMemory
from dra_daemon.control.loop import Loop
from dra_daemon.errors import PolicyKeyError
from support.contract_test import apply, run_until
from support.direct_contract_test import DirectContract
from support.guest import MIB, sh
from support.guest_stages import Cgroup2Stage


@pytest.fixture
def stage(tmp_path):
    with closing(Cgroup2Stage(tmp_path)) as stage:
        yield stage


class TestCgroup2(DirectContract):
    pass


def test_only_a_delegated_subtree_is_accepted_under_systemd(stage):
    sh("systemd-run -q -u plain sleep infinity")
    sh("mkdir /sys/fs/cgroup/system.slice/plain.service/own")
    backend = stage.open()
    for cgroup, unit in {
        "/system.slice": "system.slice",
        "/system.slice/tenant.service": "tenant.service",
        "/system.slice/plain.service/own": "plain.service",
    }.items():
        stage.keys = {"pools": {"web": {"cgroup": cgroup}}}
        with pytest.raises(PolicyKeyError, match=f"`unit: {unit}`"):
            backend.inspect(stage.config())
    sh("systemctl stop plain")


def test_pools_share_out_a_parent_that_has_only_some_cpus(stage):
    sh("systemctl set-property --runtime tenant.service AllowedCPUs=2-7")
    try:
        backend = stage.open()
        loop = Loop(backend, stage.config(reserve={"cpus": 0}))  # There are only three cores.
        stage.load("web", 5)
        run_until(loop, lambda: len(stage.cpus("web")) > len(stage.cpus("batch")))
        assert stage.cpus("web").isdisjoint(stage.cpus("batch"))
        assert stage.cpus("web") | stage.cpus("batch") <= set(range(2, 8))
        backend.restore()
        assert stage.cpus("web") == stage.cpus("batch") == set(range(2, 8))
    finally:
        sh("systemctl set-property --runtime tenant.service AllowedCPUs=0-7")


@pytest.mark.slow
def test_a_shrink_frees_cache_first(stage):
    folder = stage.folders("web")[0]
    sh(f"echo $$ >{folder}/cgroup.procs; dd if=/dev/zero of=/var/tmp/cache bs=1M count=120; sync")
    backend, _ = stage.attach()
    assert not apply(backend, SetMemoryLimit("web", 256 * MIB))[1]
    assert backend.sample().memory.used_bytes[0] > 100 * MIB
    assert not apply(backend, shrinks=(ShrinkMemory("web", 64 * MIB),))[1]
    assert int((folder / "memory.current").read_text()) <= stage.memory_limit("web") == 64 * MIB
