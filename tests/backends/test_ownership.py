"""Second writers and restores, which every Linux backend handles with the same record."""

import json
import shutil
from contextlib import closing

import pytest

from dra_daemon.backends.interface import IDLE, SetCpus, SetWeight
from dra_daemon.backends.undo import FILE_NAME
from dra_daemon.errors import DraError
from dra_daemon.service.recovery import restore_recorded
from dra_daemon.units import GIB
from support.contract_test import SHARING, SharingContract, apply, sample_until
from support.linux_tree import LinuxTree, write_files
from support.stages import TreeStage
from support.systemd_host import StandInStage

FENCE = SetCpus("batch", frozenset({6, 7}))


@pytest.fixture(params=[TreeStage, StandInStage], ids=["cgroup2", "systemd"])
def stage(request, tmp_path):
    with closing(request.param(tmp_path)) as stage:
        yield stage


@pytest.fixture
def tree_stage(tmp_path):
    with closing(TreeStage(tmp_path)) as stage:
        yield stage


class TestSharing(SharingContract):
    pass


def administer(stage, pool, cpus):
    if isinstance(stage, StandInStage):
        stage.systemd.set_property(f"{pool}.slice", "AllowedCPUs", cpus)
    else:
        write_files(stage.cgroup(pool), {"cpuset.cpus": cpus})


def attach_again(stage, backend):
    """Returns batch's facts, and the events up to now."""
    samples = sample_until(backend, lambda sample: sample.host_changed and not sample.writing)
    facts = backend.attach(stage.config(**SHARING)).pools[1]
    return facts, [event.name for sample in (*samples, backend.sample()) for event in sample.events]


@pytest.mark.parametrize("ending", ["value gone", "retake"])
def test_a_second_writer_has_its_pool_for_as_long_as_its_value_lasts(stage, ending):
    backend, _ = stage.attach(**SHARING)
    assert not apply(backend, SetWeight("batch", IDLE), FENCE)[1]
    administer(stage, "batch", "4-7")
    facts, events = attach_again(stage, backend)
    assert (bool(facts.stood_down), events) == (True, ["stood_down"])
    assert stage.weight("batch") == 100
    assert apply(backend, FENCE)[1]

    if ending == "retake":
        backend.retake()
        facts = backend.attach(stage.config(**SHARING)).pools[1]
        assert facts.allowed_cpus == {4, 5, 6, 7}
    else:
        administer(stage, "batch", "0-7")
        facts, events = attach_again(stage, backend)
        assert events == ["took_over"]
    assert not facts.stood_down
    assert not apply(backend, FENCE)[1]
    backend.restore()
    assert stage.cpus("batch") == set(range(4 if ending == "retake" else 0, 8))


def test_a_list_set_on_a_pool_that_dra_never_fenced_is_its_new_bound(stage):
    backend, _ = stage.attach(**SHARING)
    backend.sample()
    administer(stage, "batch", "0-1")
    facts, events = attach_again(stage, backend)
    assert (facts.allowed_cpus, facts.stood_down, events) == ({0, 1}, None, [])


@pytest.mark.parametrize("restarted", [False, True])
def test_a_value_set_after_dra_died_survives_the_restore(stage, restarted):
    before = stage.settings()
    backend, host = stage.attach()
    stage.split(backend, host)
    backend.close()
    administer(stage, "web", "2-3")
    if restarted:
        stage.split(*stage.attach())
    stage.open().restore()
    assert stage.settings() == before | {"web": ({2, 3}, None)}


@pytest.mark.parametrize("damage", ["{", None])
def test_the_notes_stand_in_for_a_damaged_or_lost_record(stage, damage):
    before = stage.settings()
    stage.split(*stage.attach())
    record = stage.state_dir / FILE_NAME
    record.write_text(damage) if damage else record.unlink()
    stage.open().restore()
    assert stage.settings() == before


def test_a_damaged_record_with_no_second_copy_is_an_error(tmp_path):
    (tmp_path / FILE_NAME).write_text("{")
    with pytest.raises(DraError, match="may still be in force"):
        restore_recorded(tmp_path)


def test_a_restore_goes_to_the_tree_that_was_written_to(tree_stage, tmp_path, monkeypatch):
    before = tree_stage.settings()
    tree_stage.split(*tree_stage.attach())
    (tree_stage.state_dir / FILE_NAME).write_text("{")
    for name, path in LinuxTree(tmp_path / "another").environment.items():
        monkeypatch.setenv(name, path)
    assert restore_recorded(tree_stage.state_dir)
    assert tree_stage.settings() == before
    assert not restore_recorded(tree_stage.state_dir)


@pytest.mark.parametrize("trouble", ["another tree", "unreadable"])
def test_a_setting_that_cannot_be_read_is_not_taken_for_gone(tree_stage, tmp_path, trouble):
    stage = tree_stage
    stage.split(*stage.attach())
    if trouble == "another tree":
        stage.tree.mount.rename(tmp_path / "moved")
        stage.tree = LinuxTree(tmp_path / "host")
    else:
        (stage.cgroup("web") / "memory.high").unlink()
        (stage.cgroup("web") / "memory.high").mkdir()
    with pytest.raises(DraError, match=r"DRA_CGROUP_ROOT|cannot read"):
        stage.open().restore()
    originals = json.loads((stage.state_dir / FILE_NAME).read_text())["originals"]
    assert ("/web", "memory") in [(entry["target"], entry["resource"]) for entry in originals]


def test_moves_go_on_and_are_restored_when_their_notes_cannot_be_saved(tree_stage):
    stage = tree_stage
    write_files(stage.cgroup("web"), {"memory.high": GIB})
    before = stage.settings()
    backend, host = stage.attach()
    stage.split(backend, host)
    shutil.rmtree(stage.state_dir / "written")
    (stage.state_dir / "written").touch()
    assert not apply(backend, FENCE)[1]
    stage.open().restore()
    assert stage.settings() == before


def test_a_failed_check_for_second_writers_is_reported(tree_stage):
    stage = tree_stage
    backend, host = stage.attach()
    stage.split(backend, host)
    (stage.cgroup("web") / "memory.high").unlink()
    (stage.cgroup("web") / "memory.high").mkdir()
    administer(stage, "batch", "0")
    sample_until(backend, lambda sample: "upkeep_failed" in [event.name for event in sample.events])


def test_a_change_of_host_noted_during_an_attach_is_not_lost(stage):
    backend, _ = stage.attach()
    backend._note_host_change()
    backend.attach(stage.config())
    assert backend.sample().host_changed
