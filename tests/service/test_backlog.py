import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dra_daemon.config.schema import Backlog, Config, Pool
from dra_daemon.service.backlog import Backlogs, read_queue_length
from dra_daemon.service.sources import MAX_SOURCE_BYTES
from dra_daemon.storage import write_atomically
from support.daemon import POOLS, eventually

PAGE = b"""# TYPE jobs gauge
jobs{queue="mail",zone="a"} 3
jobs{queue="mail",zone="b"} 4 1700000000000\r
jobs{queue="a \\"b\\", c}"} 10
jobs_done_total 500
not even a metric
broken NaN"""


@pytest.fixture(scope="module")
def server():
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/slow":
                released.wait()
                return
            body = {"/number": b"12\n", "/huge": b"#" * (MAX_SOURCE_BYTES + 1)}.get(self.path, PAGE)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/number")
            self.send_header("Content-Length", len(body) + (self.path == "/cut"))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        released.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "metric", "expected"),
    [
        ("/", "jobs", 17),
        ("/", 'jobs{queue="mail"}', 7),
        ("/", 'jobs{zone="b", queue="mail"}', 4),
        ("/", 'jobs{queue="a \\"b\\", c}"}', 10),
        ("/", "jobs_done_total", 500),
        ("/number", None, 12),
    ],
)
def test_a_url_gives_the_sum_of_the_matching_series(server, path, metric, expected):
    assert read_queue_length(Backlog(url=server + path, metric=metric))[0] == expected


@pytest.mark.parametrize(
    ("path", "metric", "complaint"),
    [
        ("/", "job", "has no job"),
        ("/", 'jobs{queue="post"}', "has no jobs"),
        ("/", "jobs{", "not a name"),
        ("/", "broken", "must be from 0"),
        ("/", None, "just one number"),
        ("/huge", "jobs", "larger than"),
        ("/cut", "jobs", "cut short"),
        ("/moved", None, "status 302"),
    ],
)
def test_a_bad_page_is_refused(server, path, metric, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_queue_length(Backlog(url=server + path, metric=metric))


def test_a_file_holds_a_fresh_number_or_metrics(tmp_path):
    source = Backlog(file=tmp_path / "queue")
    source.file.write_bytes(b"\xef\xbb\xbf 7.5\r\n")
    assert read_queue_length(source)[0] == 7.5
    source.file.write_bytes(PAGE)
    assert read_queue_length(Backlog(file=source.file, metric="jobs"))[0] == 17
    for content in (b"", b"-1", b"inf", b"secret"):
        source.file.write_bytes(content)
        with pytest.raises(ValueError, match="must") as refusal:
            read_queue_length(source)
        assert "secret" not in str(refusal.value)
    os.utime(source.file, (0, 0))
    with pytest.raises(ValueError, match="beyond max_age"):
        read_queue_length(source)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="regular file"):
        read_queue_length(Backlog(file=tmp_path / "pipe"))


def test_slow_and_stale_sources_are_left_out_and_reported_once(server, tmp_path):
    events = []
    backlogs = Backlogs(events.append)
    sources = {
        "slow": Backlog(url=f"{server}/slow", max_age=0.2),
        "stale": Backlog(file=tmp_path / "queue", max_age=0.3),
        "good": Backlog(url=f"{server}/number"),
    }
    backlogs.configure(Config({name: Pool(backlog=source) for name, source in sources.items()}))
    eventually(lambda: backlogs() == {"good": 12} and len(events) == 2)
    time.sleep(0.2)
    eventually(lambda: write_atomically(tmp_path / "queue", b"5") or backlogs().get("stale") == 5)
    backlogs.close()
    assert sorted((event.fields["pool"], event.name) for event in events) == [
        ("slow", "backlog_failed"),
        ("stale", "backlog_failed"),
        ("stale", "backlog_recovered"),
    ]


def test_a_backlog_counts_as_waiting_in_the_daemon(site):
    (site.folder / "queue").write_text("400")
    site.write(pools=POOLS | {"web": {"backlog": {"file": "queue", "max_age": "1h"}}})
    site.start()
    eventually(lambda: site.pool("web")["waiting"] >= 399)
    assert site.pool("web")["backlog"] == 400
