"""Traces as people export them."""

import pytest

from dra_daemon.errors import InputError
from dra_daemon.units import GIB
from dra_sim.trace_file import BATCH_ROWS, read_trace

CLEAN = "time,pool,cpu\n0,web,1.5\n0,batch,2\n0.2,web,3\n0.4,batch,0\n"
EXPECTED = [[1.5, 2], [1.5, 2], [3, 2], [3, 2]]


def read(tmp_path, text, **options):
    path = tmp_path / "demand.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_trace(path, ["web", "batch"], **options)


def timed(*times):
    return "time,pool,cpu\n{0},web,1.5\n{0},batch,2\n{1},web,3\n{2},batch,0\n".format(*times)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("1.5", '"1,5"').upper(),
        CLEAN.replace("\n", "\n\n,,\n# a remark, with, commas\n"),
        "sep=,\nDemand on host 7\n\n" + CLEAN.rstrip(),
        CLEAN + CLEAN,
        'CPU,Host,Pool,Timestamp\n0,a,batch,0.4\n3,"b,\nc",web,0.2\n2,,batch,0\n1.5,,"web",0\n',
        CLEAN + "0.1,web,\n0.1,batch,null\n0.3,web,NaN\n0.3,batch\n",
        timed(0, 0.16, 0.44),
        timed("2026/03/01 23:59:59.8", "2026/03/02", "2026/3/2 0:00:00.2"),
        timed(1700000000, 1700000000.2, 1700000000.4),
        timed(1700000000000, 1700000000200, 1700000000400),
        timed("2026-03-01T23:59:59.8", "2026-03-02", "2026-03-02 00:00:00.200"),
        timed("2026-03-01T09:00:00Z", "2026-03-01T10:00:00.2+01:00", "2026-03-01T09:00:00.4Z"),
    ],
)
def test_the_same_as_a_clean_file(tmp_path, text):
    trace = read(tmp_path, text)
    assert (trace.pools, trace.remarks) == (("web", "batch"), ())
    assert trace.cpu.window(0, trace.steps).tolist() == EXPECTED


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "no column is named time"),
        (CLEAN.encode("utf-16"), 1, "UTF-8"),
        ("A title\ntime,pool,load\n0,web,1\n", 2, "no column is named cpu"),
        ("time,pool,cpu,CPU\n", 1, "two columns"),
        ("time,pool,cpu\n\n", 1, "no rows"),
        ("time,pool,cpu\n0,web,1\n", 2, "lasts no time"),
        (CLEAN + "\n1,wbe,1\n", 7, "'wbe' is not in the policy"),
        (CLEAN + "1,\x1b[2J,1\n", 6, r"'\x1b[2J'"),
        (CLEAN + "1,web,lots\n", 6, "'lots' is not a number"),
        (CLEAN + "1,web,inf\n", 6, "not a number"),
        (CLEAN + "1,web,50%\n", 6, "not a number"),
        (timed("2026/03/02", "2026/13/02", "2026/03/04"), 4, "neither seconds"),
        (CLEAN + "1,web,-1\n", 6, "0 or more"),
        (CLEAN + "1,web,1,5\n", 6, "4 values under 3 columns"),
        (CLEAN + '"1,200",web,1\n', 6, "ambiguous"),
        ("time;pool;cpu\n0;web;1,5\n1.200;web;1\n", 3, "ambiguous"),
        (CLEAN + "01/02/2024,web,1\n", 6, "neither seconds nor ISO 8601"),
        (CLEAN + "#N/A,web,1\n", 6, "neither seconds"),
        (CLEAN + "Total,,6.5\n", 6, "is empty"),
        (timed(46082.375, 46082.376, 46082.4), 2, "day numbers"),
        (CLEAN + "inf,web,1\n", 6, "neither seconds"),
        (CLEAN + "2026-03-01T09:00:00,web,1\n", 6, "use one form"),
        (timed("2026-03-01T09:00Z", "2026-03-01T09:01", "2026-03-01T09:02Z"), 4, "no time zone"),
        (CLEAN + "1700000000,web,1\n", 6, "over 366 days"),
        (CLEAN + "0.2,web,4\n", 6, "line 4 gives this pool another value"),
        (CLEAN + '1,"web,1\n2,web,1\n3,web,1\n', 6, "quote"),
        (CLEAN + "1,web,1\n" * BATCH_ROWS + "x,web,1\n", BATCH_ROWS + 6, "neither seconds"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_error_names_the_line_and_the_cause(tmp_path, text, line, cause):
    with pytest.raises(InputError) as error:
        read(tmp_path, text)
    assert f"demand.csv, line {line}: " in str(error.value)
    assert cause in str(error.value)


def test_a_pool_is_idle_until_its_first_row_and_other_needs_no_entry(tmp_path):
    trace = read(tmp_path, "time,pool,cpu\n0,other,1\n0.1,web,2\n0.2,web,0\n")
    assert trace.pools == ("web", "batch", "other")
    assert trace.cpu.window(0, 2).tolist() == [[0, 0, 1], [2, 0, 1]]


def test_an_accent_may_be_a_separate_character(tmp_path):
    (tmp_path / "demand.csv").write_text(CLEAN.replace("web", "cafe\u0301"))
    trace = read_trace(tmp_path / "demand.csv", ["caf\u00e9", "batch"])
    assert trace.cpu.window(0, trace.steps).tolist() == EXPECTED


def test_dates_set_the_wall_clock(tmp_path):
    trace = read(tmp_path, timed("2026-03-01T09:00Z", "2026-03-01T09:01Z", "2026-03-01T09:02Z"))
    assert trace.wall_start_s == 1772355600


def test_memory_is_bytes_or_a_size_and_holds_through_empty_cells(tmp_path):
    text = f"time,pool,cpu,memory\n0,web,1,2GiB\n0.1,web,1,\n0.2,web,1,{GIB}\n0.3,web,1\n"
    memory = read(tmp_path, text, with_memory=True).memory
    assert memory.window(0, 3)[:, 0].tolist() == [2 * GIB, 2 * GIB, GIB]
    as_in_a_policy = read(tmp_path, text.replace("2GiB", "2Gi"), with_memory=True).memory
    assert as_in_a_policy.window(0, 1)[0, 0] == 2 * GIB
    with pytest.raises(InputError, match="line 2: memory is in bytes"):
        read(tmp_path, "time,pool,cpu,memory\n0,web,1,4\n1,web,1,2\n", with_memory=True)
