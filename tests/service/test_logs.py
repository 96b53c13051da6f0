import io
import json
import os
import pty
import re
import socket
import sys
import threading
import time
import types
from contextlib import closing
from pathlib import Path

import pytest

from dra_daemon.events import Event
from dra_daemon.service.logs import MOST_WAITING, Log, message_id

ROOT = Path(__file__).parents[2]
MOVE = Event("move", "moved to w\x1b[2J\neb 100%s", {"to": "w\neb", "units": 2, "dry_run": False})


def log_once(stream):
    with closing(Log(stream)) as log:
        return log(MOVE)


def test_a_pipe_gets_one_json_line_per_event():
    log_once(stream := io.StringIO())
    (line,) = stream.getvalue().splitlines()
    assert line.startswith('{"event": "move"')
    assert json.loads(line).items() >= {"message": MOVE.message, **MOVE.fields}.items()


def test_a_terminal_gets_the_message_as_text():
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stream:
        log_once(stream)
        shown = os.read(screen, 4096).decode()
    os.close(screen)
    assert r"moved to w\x1b[2J\neb 100%s" in shown


@pytest.fixture
def journal(tmp_path, monkeypatch):
    """A stream that counts as the journal, its socket, and the entries sent."""
    sent = []
    module = types.SimpleNamespace(sendv=lambda *fields: sent.append(fields))
    monkeypatch.setitem(sys.modules, "systemd.journal", module)
    monkeypatch.setattr("dra_daemon.service.logs.JOURNAL_SOCKET", str(tmp_path / "socket"))
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with listener, (tmp_path / "journal").open("w") as stream:
        listener.bind(str(tmp_path / "socket"))
        stat = os.fstat(stream.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{stat.st_dev}:{stat.st_ino}")
        yield stream, listener, sent


def test_a_journal_that_reads_nothing_is_sent_nothing_more(journal):
    stream, listener, sent = journal
    with closing(Log(stream)) as log:
        for _ in range(50):
            log(MOVE, limited=False)
        time.sleep(0.2)
        sent_while_stalled = len(sent)
        for _ in range(50):
            listener.recv(1)
    assert sent_while_stalled < 5
    assert len(sent) == 50


def test_the_journal_gets_fields_only_when_it_is_stderr(journal, tmp_path, monkeypatch):
    stream, _, sent = journal
    with (tmp_path / "file").open("w") as redirected:
        log_once(stream)
        log_once(redirected)
        monkeypatch.setitem(sys.modules, "systemd.journal", None)
        Log(stream).close()
    (fields,) = sent
    assert set(fields) == {
        rb"MESSAGE=moved to w\x1b[2J\neb 100%s",
        b"MESSAGE_ID=ecdfa898d5f15d0f83e3fd1d8397d244",
        b"PRIORITY=6",
        b"SYSLOG_IDENTIFIER=dra",
        b"DRA_EVENT=move",
        b"DRA_TO=w\neb",
        b"DRA_UNITS=2",
        b"DRA_DRY_RUN=false",
    }
    assert json.loads((tmp_path / "file").read_text())["event"] == "move"
    assert json.loads((tmp_path / "journal").read_text())["event"] == "journal_unavailable"


def test_repeated_trouble_is_limited_per_pool_and_counted():
    now_s = 0
    log = Log(stream := io.StringIO(), lambda: now_s)
    for now_s in range(61):
        log(Event("write_failed", f"attempt {now_s}", {"pool": "web"}, "warning"))
    log(Event("write_failed", "first", {"pool": "db"}, "warning"))
    log.close()
    lines = [json.loads(line) for line in stream.getvalue().splitlines()]
    failures = [(line["message"], line.get("suppressed")) for line in lines if "pool" in line]
    assert failures == [
        *((f"attempt {second}", None) for second in range(3)),
        ("attempt 60", 57),
        ("first", None),
    ]
    assert log.counts() == {"write_failed": 62}


def logged(events, then_s):
    now_s = 0
    log = Log(stream := io.StringIO(), lambda: now_s)
    for event in events:
        log(event)
    now_s = then_s
    log.sum_up()
    log(Event("last", "last"))
    log.close()
    return [json.loads(line) for line in stream.getvalue().splitlines()]


def test_a_busy_minute_is_a_few_moves_and_one_line_for_the_rest():
    def move(resource):
        return Event("move", "moved", {"resource": resource, "from": "batch", "to": "web"})

    *moves, summary, _ = logged([move("cpu")] * 733 + [move("memory")], then_s=60)
    assert [line["resource"] for line in moves] == ["cpu", "cpu", "cpu", "memory"]
    assert summary["message"].endswith("730 x move (730 cpu from batch to web)")


def test_each_unit_is_a_subject_but_ever_new_ones_do_not_flood():
    events = [Event("unconfined", "", {"unit": f"run-{n}.scope"}, "warning") for n in range(500)]
    *units, _, summary = logged(events, then_s=59)
    assert [line["unit"] for line in units] == [f"run-{n}.scope" for n in range(50)]
    assert summary["count"] == 450
    assert len(summary["message"]) < 200


def test_a_log_that_cannot_be_written_raises_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    stream = os.fdopen(writer, "w")
    assert log_once(stream)
    with pytest.raises(BrokenPipeError):
        stream.close()


def test_a_pipe_that_nobody_reads_holds_nothing_up_and_losses_are_counted():
    reader, writer = os.pipe()
    with os.fdopen(reader) as pipe, os.fdopen(writer, "w") as stream:
        log = Log(stream)
        logging = threading.Thread(
            target=lambda: [log(MOVE, limited=False) for _ in range(2 * MOST_WAITING)]
        )
        logging.start()
        logging.join(20)
        assert not logging.is_alive()
        threading.Thread(target=lambda: (log.close(), stream.close())).start()
        events = [json.loads(line) for line in pipe]
    lost = sum(event["lost"] for event in events if event["event"] == "log_overflow")
    assert lost > 0
    assert lost + sum(event["event"] == "move" for event in events) == 2 * MOST_WAITING


def test_every_event_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "dra_daemon").rglob("*.py"))
    names = set(re.findall(r'\bEvent\(\s*"(\w+)"', source))
    page = (ROOT / "docs/logs.md").read_text()
    assert "move" in names
    assert {name for name in names if f"`{name}`" not in page} == set()
    assert message_id("move") in page
