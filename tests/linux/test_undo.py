import json

import pytest

from dra_daemon.backends.undo import FILE_NAME, Original, UndoRecord, recorded_backend
from dra_daemon.errors import DraError

WEB = Original("web.slice", "cpu", {"value": "0-3"})


def test_a_restart_keeps_the_first_original(tmp_path):
    UndoRecord(tmp_path, "systemd", "boot").remember([WEB])
    UndoRecord(tmp_path, "systemd", "boot").remember([Original(*WEB.key, {"value": "1"})])
    record = UndoRecord(tmp_path, "systemd", "boot")
    assert record.originals == {WEB.key: WEB}
    assert recorded_backend(tmp_path) == "systemd"
    record.forget([WEB.key])
    assert recorded_backend(tmp_path) is None


def test_a_reboot_ends_all_but_lasting_settings(tmp_path):
    cap = Original("project", "memory", {}, outlives_boot=True)
    UndoRecord(tmp_path, "solaris", "first").remember([WEB, cap])
    assert UndoRecord(tmp_path, "solaris", "second").originals == {cap.key: cap}


def test_what_could_not_be_saved_is_not_recorded(tmp_path):
    (tmp_path / "file").touch()
    record = UndoRecord(tmp_path / "file" / "state", "systemd", "boot")
    with pytest.raises(OSError, match="stays as it is"):
        record.remember([WEB])
    assert not record.originals


@pytest.mark.parametrize("damage", [b"", b"\xff\0", b'{"version": 1}', b"[]"])
def test_a_damaged_record_is_set_aside(tmp_path, damage):
    (tmp_path / FILE_NAME).write_bytes(damage)
    assert recorded_backend(tmp_path) is None
    events = []
    UndoRecord(tmp_path, "systemd", "boot", events.append).remember([WEB])
    assert [event.name for event in events] == ["undo_damaged"]
    assert [path.read_bytes() for path in tmp_path.glob("*.aside")] == [damage]


def test_records_of_other_backends_and_newer_versions_are_never_overwritten(tmp_path):
    UndoRecord(tmp_path, "cgroup2", "boot").remember([WEB])
    with pytest.raises(DraError, match="dra restore"):
        UndoRecord(tmp_path, "systemd", "boot")
    (tmp_path / FILE_NAME).write_text(json.dumps({"version": 3}))
    with pytest.raises(DraError, match="newer"):
        UndoRecord(tmp_path, "systemd", "boot")
