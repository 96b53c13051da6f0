import datetime
import os

import numpy as np
import pytest
from msgspec.structs import replace

from dra_daemon.config.schema import History
from dra_daemon.errors import DraError
from dra_daemon.service.client import flush_history
from dra_daemon.service.history.files import SegmentFiles
from dra_daemon.service.history.format import COLUMNS, Chunk, Setting, encode_frame, segments
from dra_daemon.service.history.past import parse_moment
from dra_daemon.service.history.reader import read_history
from dra_daemon.units import GIB
from support.daemon import POOLS, eventually


def append(files, first_s, pools=("web",), limits=History()):  # noqa: B008
    """A minute in which each pool's busy CPUs are the length of its name."""
    times = np.column_stack([first_s + np.arange(60.0), np.ones(60)])
    values = np.random.default_rng(0).random((len(COLUMNS), len(pools), 60), np.float32)
    values[0] = [[len(pool)] for pool in pools]
    setting = Setting(pools, 8, 0, 1, 1, "dra", "live")
    chunk = Chunk(setting, times.tobytes(), values.tobytes(), [], [])
    files.append(encode_frame(chunk, first_s, first_s + 59), first_s + 59, limits)


def test_a_dry_run_records_demand_both_allocations_moves_and_values(site):
    site.write(speed=0)
    daemon = site.run("--dry-run", "--duration", "200")
    recording = read_history(site.state_dir)
    assert recording.pools == tuple(POOLS)
    assert recording.elapsed_s.sum() == pytest.approx(200, abs=2)
    assert recording.elapsed_s.max() < 2
    assert np.allclose(np.diff(recording.time_s), recording.elapsed_s[1:], atol=1e-3)
    assert recording.cpu_busy[:, 1].max() > 2
    assert (recording.weight == [8, 1]).all()
    assert len(np.unique(recording.cpus, axis=0)) > 1
    assert len(np.unique(recording.live_cpus, axis=0)) == 1
    assert np.isnan(recording.memory_limit_bytes).all()
    assert [(span.setting.mode, span.setting.host_cpus) for span in recording.spans] == [
        ("dry-run", 8)
    ]
    moves = [timed.event.message for timed in recording.events if timed.event.name == "move"]
    logged = [event["message"] for event in daemon.events("move")]
    assert logged == moves[:3]
    assert [event["moves"] for event in daemon.events("left_out")] == [len(moves) - 3]
    assert len(recording.explanations) >= 4
    assert recording.explanations[-1].markets[0].pools[0].curve


def test_a_flush_shows_the_memory_of_a_daemon_that_has_just_started(site):
    (site.folder / "demand.csv").write_text("time,pool,cpu,memory\n0,web,1,2GiB\n9999,web,1,2GiB\n")
    site.write(
        memory_block="256MiB",
        simulation={"cpus": 8, "memory": "8GiB", "trace": "demand.csv", "speed": 10},
        pools={"web": {"memory": {"min": "3GiB", "max": "3GiB"}}},
    )
    site.start()
    flush_history(site.runtime_dir)
    recording = read_history(site.state_dir)
    assert recording.spans[0].setting.host_memory_bytes == 8 * GIB
    assert recording.memory_limit_bytes[-1, 0] == 3 * GIB
    assert recording.memory_working_set_bytes[-1, 0] == pytest.approx(2 * GIB, rel=0.05)
    assert "3GiB-3GiB" in site.dra("status")
    assert "Memory, in units of 256MiB" in site.dra("explain", "web")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_any_user_may_read_it_whatever_the_umask(site):
    site.write(speed=0)
    site.run("--duration", "5", umask=0o077)
    os.seteuid(65534)
    try:
        assert read_history(site.state_dir).pools == tuple(POOLS)
    finally:
        os.seteuid(0)


def test_pools_may_change_and_a_span_may_be_chosen(tmp_path):
    files = SegmentFiles(tmp_path / "history")
    append(files, 0, ("web", "db"))
    append(files, 60, ("batch", "web"))
    recording = read_history(tmp_path, 59, 60)
    assert recording.pools == ("batch", "web", "db")
    np.testing.assert_array_equal(recording.cpu_busy, [[np.nan, 3, 2], [5, 3, np.nan]])
    assert [span.rows for span in recording.spans] == [slice(0, 1), slice(1, 2)]


@pytest.mark.parametrize("tail", [b"", b"\0" * 5000, b"\xff" * 5000], ids=["cut", "zeros", "junk"])
def test_a_torn_tail_loses_only_its_own_chunk(tmp_path, tail):
    files = SegmentFiles(tmp_path / "history")
    append(files, 0)
    append(files, 60)
    (segment,) = segments(tmp_path / "history")
    segment.write_bytes(segment.read_bytes()[:-100] + tail)
    append(SegmentFiles(tmp_path / "history"), 120)
    assert read_history(tmp_path).time_s.tolist() == [*range(60), *range(120, 180)]


def test_age_and_size_are_bounded_across_restarts(tmp_path):
    folder = tmp_path / "history"
    small = replace(History(), max_size=50_000)
    for minute in range(200):
        if minute % 70 == 0:
            files = SegmentFiles(folder)
        append(files, minute * 60, limits=small)
        assert sum(map(os.path.getsize, segments(folder))) <= small.max_size
    assert sum(map(os.path.getsize, segments(folder))) > 0.8 * small.max_size
    append(SegmentFiles(folder), 200 * 60, limits=replace(History(), keep=300))
    time_s = read_history(tmp_path).time_s
    assert (time_s[0], time_s[-1]) == (195 * 60, 200 * 60 + 59)


def test_a_newer_format_is_named_and_never_appended_to(tmp_path):
    with pytest.raises(DraError, match="no history"):
        read_history(tmp_path)
    newer = tmp_path / "history/0000000007.seg"
    newer.parent.mkdir()
    newer.write_bytes(b"dra history 3\nunknown")
    with pytest.raises(DraError, match="newer dra"):
        read_history(tmp_path)
    append(SegmentFiles(newer.parent), 0)
    assert read_history(tmp_path).unreadable == (newer,)
    assert newer.read_bytes() == b"dra history 3\nunknown"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("03:07", "2026-05-04 03:07"),
        ("3:07:09", "2026-05-04 03:07:09"),
        ("23:30", "2026-05-03 23:30"),
        ("2026-01-02 03:07", "2026-01-02 03:07"),
        ("2026-01-02T03:07Z", "2026-01-02 03:07+00:00"),
    ],
)
def test_a_time_of_day_means_its_last_occurrence(text, expected):
    now = datetime.datetime(2026, 5, 4, 9)
    assert parse_moment(text, now) == datetime.datetime.fromisoformat(expected).timestamp()


def test_a_time_outside_the_history_is_told_its_nearer_end(site):
    site.write(speed=0)
    site.run("--duration", "5")
    start_s = read_history(site.state_dir).time_s[0]
    with pytest.raises(DraError, match="starts at"):
        read_history(site.state_dir, until_s=start_s - 60)
    with pytest.raises(DraError, match="ends at"):
        read_history(site.state_dir, since_s=start_s + 60)


def test_what_could_not_be_written_is_written_later(site):
    site.state_dir.mkdir()
    obstacle = site.state_dir / "history"
    obstacle.touch()
    daemon = site.start()
    flush_history(site.runtime_dir)
    daemon.await_event("save_failed")
    obstacle.unlink()
    eventually(lambda: flush_history(site.runtime_dir) or daemon.events("save_recovered"))
    assert "split" in [timed.event.name for timed in read_history(site.state_dir).events]
