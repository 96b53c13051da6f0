"""The systemd backend against a stand-in. tests/guest has what needs the real one."""

import threading
import time
from contextlib import closing

import pytest

from dra_daemon.backends.interface import IDLE, SetCpus, SetWeight
from dra_daemon.backends.undo import FILE_NAME
from dra_daemon.errors import DraError, PolicyKeyError
from support.contract_test import SHARING, apply, sample_until
from support.linux_tree import write_files
from support.systemd_host import StandInStage

EVERY_CPU = frozenset(range(8))
FENCE = SetCpus("batch", frozenset({6, 7}))


@pytest.fixture
def stage(tmp_path):
    with closing(StandInStage(tmp_path)) as stage:
        yield stage


def write(backend, *writes):
    assert not apply(backend, *writes)[1]


def test_a_fence_moves_with_one_call_and_no_sync(stage, monkeypatch):
    backend, _ = stage.attach(**SHARING)
    write(backend, FENCE)
    stage.systemd.calls.clear()
    monkeypatch.delattr("os.fsync")
    write(backend, SetCpus("batch", frozenset({5, 6, 7})))
    assert stage.systemd.calls == ["SetUnitProperties"]
    assert {name.partition("/")[0] for name in stage.systemd.drop_in_names()} == {"batch.slice.d"}


@pytest.mark.parametrize("trouble", ["refused", "unheeded"])
def test_a_restore_that_does_not_take_fails_and_keeps_the_record(stage, trouble):
    before = stage.settings()
    stage.split(*stage.attach())
    getattr(stage.systemd, trouble).update({"Reload", "web.slice"})
    with pytest.raises(DraError, match=r"daemon-reload|AllowedCPUs of web"):
        stage.open().restore()
    assert (stage.state_dir / FILE_NAME).exists()
    getattr(stage.systemd, trouble).clear()
    stage.open().restore()
    assert (stage.settings(), stage.systemd.drop_in_names()) == (before, [])


def test_the_idle_class_ends_even_if_systemd_takes_no_write(stage):
    write(stage.attach(**SHARING)[0], SetWeight("batch", IDLE))
    stage.systemd.refused.add("SetUnitProperties")
    with pytest.raises(DraError, match="CPUWeight"):
        stage.open().restore(keep_cpus=True)
    assert stage.weight("batch") != IDLE
    stage.systemd.refused.clear()
    stage.open().restore()
    assert (stage.weight("batch"), stage.systemd.drop_in_names()) == (100, [])


def test_an_original_list_with_cpus_that_the_host_lacks_is_restored_as_far_as_it_goes(stage):
    stage.systemd.set_property("web.slice", "AllowedCPUs", "2-63")
    stage.split(*stage.attach())
    stage.open().restore()
    assert stage.cpus("web") == set(range(2, 8))
    assert stage.systemd.values["web.slice"]["AllowedCPUs"] == "2-63"


def test_dropping_a_pool_does_not_wait_for_the_daemon_reload(stage):
    backend, _ = stage.attach(**SHARING)
    write(backend, FENCE)
    attached = threading.Event()
    stage.systemd.on_reload = lambda: attached.wait(20)
    started_s = time.monotonic()
    backend.attach(stage.config(["web"], **SHARING))
    assert time.monotonic() - started_s < 4
    assert stage.cpus("batch") == EVERY_CPU
    attached.set()
    sample_until(backend, lambda _: not stage.systemd.drop_in_names())


def test_a_limit_given_as_a_percentage_is_a_second_writers(stage):
    backend, host = stage.attach()
    stage.split(backend, host)
    write_files(stage.systemd.drop_ins, {"web.slice.d/50-MemoryHighScale.conf": "MemoryHigh=50%"})
    write_files(stage.cgroup("web"), {"memory.high": 2**33})
    sample_until(backend, lambda sample: sample.host_changed)
    assert "MemoryHigh" in backend.attach(stage.config()).pools[0].stood_down


def test_a_unit_of_other_is_reported_while_a_second_writer_has_it(stage):
    backend, _ = stage.attach()
    write(backend, SetCpus("other", frozenset({0})))
    for value, reported in (("5", True), ("", False)):
        stage.systemd.set_property("system.slice", "AllowedCPUs", value)
        sample_until(backend, lambda sample: sample.host_changed)
        lacks = backend.attach(stage.config()).lacks
        assert any("system.slice" in lack for lack in lacks) == reported
    sample_until(backend, lambda _: stage.cpus("system.slice") == {0})


def test_a_fence_on_other_only_narrows_a_units_own_list(stage):
    stage.systemd.start("a.slice", AllowedCPUs="0-1")
    stage.systemd.start("b.slice", AllowedCPUs="4-6")
    stage.keys = {"pools": {"web": {"unit": "web.slice", "weight": 5}, "other": {"weight": 1}}}
    backend, _ = stage.attach(exclusive=False)
    holdings, _ = apply(backend, SetCpus("other", FENCE.cpus))
    assert holdings.cpus[-1] == FENCE.cpus
    assert [stage.cpus(f"{unit}.slice") for unit in ("a", "b", "system")] == [{0, 1}, {6}, {6, 7}]


def test_unloaded_units_leave_the_record_and_stopped_ones_keep_their_original(stage):
    for unit in ("job@1.service", "cron.service"):
        stage.systemd.start(f"system.slice/{unit}")
    stage.keys = {"pools": {"bus": {"unit": "dbus.service"}}}
    backend, _ = stage.attach()
    write(backend, SetCpus("other", frozenset({0})))
    stage.systemd.stop("job@1.service", unload=True)
    stage.systemd.stop("cron.service")
    sample_until(backend, lambda _: "job@" not in str(stage.systemd.drop_in_names()))
    assert "job@" not in (stage.state_dir / FILE_NAME).read_text()
    backend.restore()
    assert stage.systemd.values["cron.service"]["AllowedCPUs"] == ""


def test_a_folder_that_is_only_named_like_a_unit_is_never_set(stage):
    stage.tree.add_cgroup("sched.slice", cpus={1, 2})
    backend, _ = stage.attach()
    assert "/sched.slice is no systemd unit" in backend.inspect(stage.config()).lacks[-1]
    holdings, failures = apply(backend, SetCpus("other", frozenset({0})))
    assert (holdings.cpus[-1], failures, stage.cpus("sched.slice")) == ({0}, [], {1, 2})
    with pytest.raises(PolicyKeyError, match="did not make"):
        backend.inspect(stage.config(["sched"]))


def test_a_partitions_cpus_are_neither_shared_out_nor_restored_to_others(stage):
    stage.systemd.start("rt.slice", AllowedCPUs="6-7")
    partition = {"rt.slice/cpuset.cpus.partition": "root", "cpuset.cpus.effective": "0-5"}
    write_files(stage.tree.mount, partition)
    backend, host = stage.attach(["web", "rt"])
    assert [cpu.id for cpu in host.cpus] == list(range(6))
    assert "partition" in host.pools[1].stood_down
    backend.attach(stage.config(["web", "rt"]))
    assert [event.name for event in backend.sample().events] == ["stood_down"]
    assert apply(backend, SetCpus("rt", frozenset({1})))[1]
    backend.attach(stage.config())
    write(backend, SetCpus("other", frozenset({0})))
    backend.restore()
    assert (stage.cpus("rt.slice"), stage.cpus("system.slice")) == ({6, 7}, set(range(6)))


def test_pools_keep_a_cpu_for_each_pinned_unit_or_the_split_is_refused(stage):
    stage.systemd.start("system.slice/irq.service", affinity={2})
    stage.systemd.start("batch.slice/encode.service", affinity={2, 3})
    pinned = {pool.name: pool.pinned_cpus for pool in stage.attach()[1].pools}
    assert pinned == {"web": set(), "batch": {3}, "other": {2}}
    stage.systemd.start("web.slice/poll.service", affinity={2})
    with pytest.raises(PolicyKeyError, match=r"irq\.service, poll\.service"):
        stage.open().inspect(stage.config())
    assert stage.open().inspect(stage.config(**SHARING)).pools[0].pinned_cpus == {2}


@pytest.mark.parametrize(
    ("version", "files", "can_weigh", "lack"),
    [
        ("249.11-0ubuntu3", {}, True, "systemd 252"),
        ("257", {"cgroup/cgroup.controllers": "cpuset memory"}, False, "no cpu controller"),
        ("257", {"boot/config-": "CONFIG_RT_GROUP_SCHED=y"}, False, "RT_GROUP_SCHED"),
        ("257", {"proc/sys/kernel/osrelease": "5.10.0-9"}, True, "Linux 5.15"),
    ],
)
def test_a_missing_control_is_named_and_not_offered(stage, version, files, can_weigh, lack):
    stage.systemd.version = version
    write_files(stage.tree.root, files)
    for file in stage.tree.mount.glob("*/cpu.[iw]*") if files else ():
        file.unlink()  # The controller is off so far.
    host = stage.open().inspect(stage.config(**SHARING))
    assert (host.pools[0].can_weigh, host.pools[0].can_idle) == (can_weigh, False)
    assert [lack in text for text in host.lacks] == [True]
    assert not stage.open().inspect(stage.config()).lacks


def test_a_weight_in_a_new_override_is_what_a_restore_leaves(stage):
    backend, _ = stage.attach(**SHARING)
    write(backend, SetWeight("batch", IDLE))
    write_files(stage.systemd.drop_ins, {"batch.slice.d/override.conf": "CPUWeight=40"})
    stage.systemd.Reload()
    write(backend, SetWeight("batch", IDLE))
    stage.systemd.Reload()
    assert stage.weight("batch") == IDLE
    backend.restore(keep_cpus=True)
    assert stage.weight("batch") == 40


@pytest.mark.parametrize(
    ("cgroup", "keys", "started"),
    [
        ("web.slice/app.service", {}, {"web"}),
        ("web.slice/web-api.slice/app.service", {}, {"web"}),
        ("web.slice/run.scope", {}, set()),
        ("web.slice/app.service", SHARING, set()),
    ],
)
def test_a_service_that_starts_in_an_exclusive_pool_is_reported_once(stage, cgroup, keys, started):
    backend, _ = stage.attach(**keys)
    stage.systemd.start(cgroup)
    backend.wait(backend.now_s() + 0.05, False, False)
    assert [backend.sample().started for _ in range(2)] == [started, set()]


def test_a_write_behind_systemds_back_and_a_persistent_one_both_stay(stage):
    backend, host = stage.attach()
    stage.split(backend, host)
    write_files(stage.cgroup("batch"), {"cpuset.cpus": "2-4"})
    persistent = {
        "etc/systemd/system.control/web.slice.d/50-MemoryHigh.conf": f"MemoryHigh={2**29}"
    }
    write_files(stage.tree.root, persistent)
    stage.systemd.files["web.slice"]["MemoryHigh"] = str(2**29)
    write_files(stage.cgroup("web"), {"memory.high": 2**29})
    sample_until(
        backend, lambda _: all(p.stood_down for p in backend.attach(stage.config()).pools[:2])
    )
    backend.restore()
    assert stage.settings() == {"web": (EVERY_CPU, 2**29), "batch": ({2, 3, 4}, None)}
    assert not [name for name in stage.systemd.drop_in_names() if "dra" in name]
