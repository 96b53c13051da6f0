"""The direct backends' promises, on a generated tree. tests/guest has what needs a kernel."""

import os
from contextlib import closing

import pytest
from msgspec.structs import replace

from dra_daemon.backends.interface import SetCpus, SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.undo import FILE_NAME
from dra_daemon.errors import PolicyKeyError
from dra_daemon.units import GIB, MIB
from support.contract_test import apply, sample_until
from support.linux_tree import write_files, write_sysfs
from support.stages import TreeStage

UNTOUCHED = (frozenset(), None)


@pytest.fixture
def stage(tmp_path):
    with closing(TreeStage(tmp_path)) as stage:
        yield stage


def refusal(stage, cgroup):
    """Skips the loader's own checks, as a program that builds its `Config` would."""
    config = stage.config(["web"])
    config = replace(config, pools={"web": replace(config.pools["web"], cgroup=cgroup)})
    with pytest.raises(PolicyKeyError) as raised:
        stage.open().inspect(config)
    assert raised.value.key == ("pools", "web", "cgroup")
    return raised.value.problem


def test_nothing_is_written_unless_the_original_is_on_disk(stage):
    backend, _ = stage.attach()
    stage.state_dir.write_text("a file where the folder should be")
    _, failures = apply(backend, SetCpus("web", frozenset({1})))
    assert "cannot be saved" in failures[0].cause
    assert stage.settings()["web"] == UNTOUCHED


def test_the_administrators_settings_are_a_ceiling_and_come_back(stage):
    stage.tree.add_cgroup("web", cpus={2, 3}, memory_high=2 * GIB)
    write_files(stage.tree.folder("batch"), {"memory.max": GIB})
    stage.split(*stage.attach())
    backend, host = stage.attach()
    assert [pool.memory_ceiling_bytes for pool in host.pools] == [2 * GIB, GIB]
    backend.restore()
    assert stage.settings() == {"web": ({2, 3}, 2 * GIB), "batch": UNTOUCHED}
    assert not (stage.state_dir / FILE_NAME).exists()


@pytest.mark.parametrize(
    ("theirs", "after"),
    [({"cpuset.cpus": "0-1"}, ({0, 1}, None)), ({"memory.high": GIB}, (frozenset(), GIB))],
)
def test_a_second_writer_keeps_the_pool_and_its_value(stage, theirs, after):
    backend, host = stage.attach()
    stage.split(backend, host)
    write_files(stage.tree.folder("web"), theirs)
    samples = sample_until(backend, lambda sample: sample.host_changed)
    events = [event for sample in (*samples, backend.sample()) for event in sample.events]
    assert [(event.name, event.fields["pool"]) for event in events] == [("stood_down", "web")]
    assert next(iter(theirs)) in backend.attach(stage.config()).pools[0].stood_down
    assert stage.memory_limit("web") == after[1]
    assert apply(backend, SetCpus("web", frozenset({4})))[1]
    backend.restore()
    assert stage.settings() == {"web": after, "batch": UNTOUCHED}


def test_a_second_writer_just_before_a_write_or_a_stop_is_not_overwritten(stage):
    backend, host = stage.attach()
    stage.split(backend, host)
    write_files(stage.tree.mount, {"web/cpuset.cpus": "0", "batch/cpuset.cpus": "1"})
    assert "something else" in apply(backend, SetCpus("web", frozenset({4})))[1][0].cause
    backend.restore()
    assert stage.settings() == {"web": ({0}, None), "batch": ({1}, None)}


@pytest.mark.parametrize("written_again", [False, True])
def test_a_recreated_cgroup_has_its_own_original(stage, written_again):
    backend, host = stage.attach()
    stage.split(backend, host)
    stage.remove("web")
    stage.tree.add_cgroup("web", cpus={0, 1}, memory_high=GIB)
    assert not backend.sample().measured[0]
    if written_again:
        stage.split(backend, backend.attach(stage.config()))
    backend.restore()
    assert stage.settings()["web"] == ({0, 1}, GIB)


def test_only_cpus_that_are_online_and_the_parents_are_shared(stage):
    stage.tree.add_cgroup("tenant", cpus={2, 3, 4, 5})
    stage.tree.add_cgroup("tenant/web")
    stage.keys = {"pools": {"web": {"cgroup": "/tenant/web"}}}
    backend, host = stage.attach()
    assert [cpu.id for cpu in host.cpus] == [2, 3, 4, 5]
    assert "only some of CPUs 2-5" in apply(backend, SetCpus("web", frozenset({7})))[1][0].cause

    write_sysfs(stage.tree.sysfs, stage.tree.cpus, offline={5})
    sample_until(backend, lambda sample: sample.host_changed)
    assert [cpu.id for cpu in backend.attach(stage.config()).cpus] == [2, 3, 4]
    write_files(stage.tree.folder("tenant"), {"cpuset.cpus": "0-3"})
    sample_until(backend, lambda sample: sample.host_changed)
    assert [cpu.id for cpu in backend.attach(stage.config()).cpus] == [0, 1, 2, 3]


def test_a_parent_with_only_some_cpus_is_no_change_of_host(stage):
    """The loop writes nothing while the host is said to have changed."""
    stage.tree.add_cgroup("tenant", cpus={2, 3, 4, 5})
    stage.tree.add_cgroup("tenant/web")
    stage.keys = {"dry_run": True, "pools": {"web": {"cgroup": "/tenant/web"}}}
    backend, _ = stage.attach()
    assert not backend.sample().host_changed
    write_sysfs(stage.tree.sysfs, stage.tree.cpus, offline={5})
    sample_until(backend, lambda sample: sample.host_changed)
    backend.attach(stage.config())
    assert not backend.sample().host_changed


def test_a_limit_below_what_cannot_be_freed_is_refused(stage):
    backend, _ = stage.attach()
    assert apply(backend, SetMemoryLimit("web", 16 * MIB))[1]
    assert stage.memory_limit("web") is None


def test_a_dry_run_refuses_even_a_write_that_it_is_handed(stage):
    backend, _ = stage.attach(dry_run=True)
    assert apply(backend, SetCpus("web", frozenset({1})))[1]
    assert apply(backend, shrinks=(ShrinkMemory("web", MIB),))[1]
    assert stage.settings()["web"] == UNTOUCHED
    assert (stage.tree.folder("web") / "memory.reclaim").read_text() == "\n"


@pytest.mark.parametrize("cgroup", ["/../outside", "/web/../../outside", "/link", "/", "/a\0b"])
def test_a_path_cannot_leave_the_tree(stage, cgroup):
    stage.tree.add_cgroup("../outside")
    stage.tree.folder("link").symlink_to("../outside")
    assert "is not a plain path below" in refusal(stage, cgroup)


def test_a_missing_cgroup_is_refused_unless_optional(stage):
    assert "Did you mean 'web'?" in refusal(stage, "/wbe")
    assert "there is no cgroup" in refusal(stage, "/" + "x" * 300)
    stage.remove("batch")
    host = stage.open().inspect(stage.config(pool_keys={"optional": True}))
    assert [pool.name for pool in host.pools] == ["web"]


def test_a_controller_that_is_off_is_named_with_the_command(stage):
    stage.tree.add_cgroup("a", cpus=range(8))
    stage.tree.add_cgroup("a/web")
    switch = stage.tree.folder("a") / "cgroup.subtree_control"
    switch.write_text("memory\n")
    assert f"`echo +cpuset | tee {switch}`" in refusal(stage, "/a/web")


@pytest.mark.parametrize("cgroup", ["/web.slice", "/a.slice/a-b.slice", "/a.slice/db.service"])
def test_a_cgroup_of_systemds_is_refused_with_the_line_to_use(stage, cgroup):
    stage.tree.add_cgroup("init.scope")
    stage.tree.add_cgroup(cgroup)
    assert f"`unit: {os.path.split(cgroup)[1]}`" in refusal(stage, cgroup)
