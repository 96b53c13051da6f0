from contextlib import closing

import pytest

from dra_daemon.backends.interface import SetCpus, SetMemoryLimit, ShrinkMemory
from support.contract_test import apply
from support.direct_contract_test import DirectContract
from support.guest import CGROUPS, MIB, oom_kills, sh
from support.guest_stages import Cgroup1Stage

FAMILY = ("web", "web/follows", "web/follows/too", "web/pinned")


@pytest.fixture
def stage(tmp_path):
    with closing(Cgroup1Stage(tmp_path)) as stage:
        yield stage


class TestCgroup1(DirectContract):
    pass


def test_descendants_move_with_their_pool_and_pins_come_back(stage):
    for cgroup in FAMILY[1:]:
        stage.create(cgroup)
    pin = stage.folders("web/pinned")[0] / "cpuset.cpus"
    pin.write_text("1")

    def move(backend, *cpus):
        assert not apply(backend, SetCpus("web", frozenset(cpus)))[1]
        assert [stage.cpus(cgroup) for cgroup in FAMILY[:3]] == [set(cpus)] * 3
        return stage.cpus("web/pinned")

    first, _ = stage.attach()
    assert move(first, 0, 1) == {1}
    assert move(first, 2, 3) == {2, 3}
    first.close()
    second, _ = stage.attach()
    assert move(second, 1, 2, 3) == {1}
    pin.write_text("3")
    assert move(second, 0, 1) == {0, 1}
    second.close()
    stage.open().restore()
    assert [stage.cpus(cgroup) for cgroup in FAMILY] == [{0, 1, 2, 3}] * 3 + [{3}]


def test_a_pool_whose_use_does_not_show_is_left_alone(stage):
    task = (stage.folders("web")[0] / "cgroup.procs").read_text()
    (CGROUPS / "cpuacct/cgroup.procs").write_text(task)  # As systemd does at a daemon-reload.
    backend, host = stage.attach()
    assert ["Delegate=yes" in (pool.stood_down or "") for pool in host.pools] == [True, False]
    assert apply(backend, SetCpus("web", frozenset({0})))[1]


def test_memory_is_measured_and_only_the_soft_limit_is_written(stage):
    folder = stage.folders("web")[2]
    (folder / "memory.limit_in_bytes").write_text(str(512 * MIB))
    fill = "dd if=/dev/zero bs=1M count=40 of="
    sh(f"echo $$ >{folder}/cgroup.procs; {fill}/dev/shm/held; {fill}/var/tmp/cache")
    kills = oom_kills()
    backend, host = stage.attach()
    assert host.pools[0].memory_ceiling_bytes == 512 * MIB
    memory = backend.sample().memory
    assert memory.used_bytes[0] / MIB == pytest.approx(80, abs=8)
    assert memory.unreclaimable_bytes[0] / MIB == pytest.approx(40, abs=8)
    assert "the limit stays" in apply(backend, SetMemoryLimit("web", 16 * MIB))[1][0].cause
    _, failures = apply(backend, shrinks=(ShrinkMemory("web", 64 * MIB),))
    if stage.has_memory_limits:
        assert (failures, stage.memory_limit("web")) == ([], 64 * MIB)
    else:
        assert backend.sample().host_changed
        host = backend.attach(stage.config())
        assert (host.memory_bytes, "moves only CPUs" in host.lacks[-1]) == (0, True)
        assert not backend.sample().host_changed
    assert int((folder / "memory.limit_in_bytes").read_text()) == 512 * MIB
    assert oom_kills() == kills
    sh("rm /dev/shm/held /var/tmp/cache")
