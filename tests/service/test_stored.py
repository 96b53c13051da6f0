import os
import threading

import pytest

from dra_daemon.service.stored import StoredFile
from dra_daemon.service.threads import Saver
from dra_daemon.storage import set_aside, write_atomically


def test_a_write_replaces_the_file_whole_with_the_mode_asked(tmp_path):
    path = tmp_path / "file"
    write_atomically(path, b"old")
    with path.open("rb") as reader:
        write_atomically(path, b"new", 0o600)
        assert reader.read() == b"old"
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    with pytest.raises(TypeError):
        write_atomically(path, None)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"new")


def test_setting_aside_never_replaces_an_earlier_copy(tmp_path):
    for text in "abc":
        (tmp_path / "file").write_text(text)
        set_aside(tmp_path / "file")
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b'{"version":1,"content":{"a":',
        b'{"version":1,"content":{"\xff":1}}',
        b'{"version":1,"content":{"a":"text"}}',
        b'{"version":2,"content":{"a":1}}',
        b'{"version":1,"content":' + b"[" * 100_000,
    ],
    ids=["empty", "torn", "not-text", "wrong-type", "newer", "deep"],
)
def test_an_unusable_file_is_kept_and_reported(tmp_path, data):
    events = []
    file = StoredFile(tmp_path / "file.json", dict[str, int], events.append)
    file.path.write_bytes(data)
    assert file.load() is None
    file.save({"a": 2})
    assert file.load() == {"a": 2}
    assert [path.read_bytes() for path in tmp_path.glob("*.aside")] == [data]
    assert [event.name for event in events] == ["file_set_aside"]


def test_a_hung_disk_keeps_only_the_latest_job_and_recovery_is_reported():
    events, done, disk = [], [], threading.Event()
    saver = Saver(events.append)
    saver.save("history", disk.wait)
    for number in range(100):
        saver.save("models", lambda number=number: done.append(number))
    assert not saver.wait(0.01)
    disk.set()
    for job in (lambda: os.close(-1), lambda: os.close(-1), list):
        assert saver.wait(10)
        saver.save("models", job)
    saver.close(10)
    assert done == [99]
    assert [event.name for event in events] == ["save_failed", "save_recovered"]
