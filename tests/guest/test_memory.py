"""No pool is killed or left frozen by a limit that dra chose. Sizes are MiB."""

import os
import time
from statistics import median

import pytest

from support.guest import MIB, counter, oom_kills, sh, until
from support.guest_memory import Load, held, limit, sparse_file

HOST = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
SMALL = 900
SMALL_HOST = {"reserve": {"memory": f"{HOST - SMALL}MiB"}}


def manage(guest, pools, **settings):
    plain = {"cpus": "off", "memory": {}}
    listed = {name: {"unit": f"{name}.slice", **plain, **own} for name, own in pools.items()}
    guest.start_dra({"pools": listed, **settings})
    until(lambda: all(map(limit, pools)))


def stalled(guest):
    return {(event["pool"], event["priority"]) for event in guest.events("memory_stalled")}


@pytest.fixture(autouse=True)
def nothing_is_killed(guest):
    guest.slices("db.slice", "batch.slice", "web.slice")
    kills = oom_kills()
    yield
    assert oom_kills() == kills


@pytest.fixture
def swap():
    sh("fallocate -l 512M /swap; chmod 600 /swap; mkswap /swap; swapon /swap")
    yield
    sh("systemctl stop db.slice batch.slice; swapoff /swap; rm /swap")


@pytest.mark.parametrize("swapping", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_database_keeps_answering_beside_an_endless_leak(guest, request, swapping):
    if swapping:
        request.getfixturevalue("swap")
    Load(guest, "db", "heap 128")
    queries = Load(guest, "db", f"reread {sparse_file(guest, 'db', 160)} 0.005")
    manage(guest, {"db": {"memory": {"min": "512MiB"}}, "batch": {}})
    until(lambda: held("db", "file") > 155)
    answers_before, _, _ = queries.rates()

    leak = Load(guest, "batch", "leak 400")
    until(lambda: time.sleep(1) or stalled(guest), 90)
    answers, refaults, _ = queries.rates(4)
    print(f"answers a second: {answers_before:.0f} before, {answers:.0f} beside {leak.done} MiB")
    assert stalled(guest) == {("batch", "3")}
    assert leak.done > HOST - 512 - 512 - 128
    assert limit("db") >= 512
    assert held("db", "anon") > 128
    assert held("db", "file") > 155
    assert refaults == 0
    assert answers > answers_before / 2

    guest.stop(leak.unit)
    until(lambda: guest.events("memory_recovered"))


def allocation_s(guest, pool):
    return Load(guest, pool, "huge 1024").done / 1e6


def test_spare_memory_is_there_before_huge_pages_need_it(guest):
    manage(guest, {"db": {}, "batch": {}})
    huge_faults = int(sh("awk '/thp_fault_alloc/ {print $2}' /proc/vmstat"))
    allocation_s(guest, "db")
    assert int(sh("awk '/thp_fault_alloc/ {print $2}' /proc/vmstat")) > huge_faults + 400
    assert counter("db.slice", "memory.events", "high") == 0


def slowdowns(guest, pools, runs, **settings):
    alone_s = [allocation_s(guest, "db") for _ in range(3)][1:]
    manage(guest, {pool: {} for pool in pools}, **settings)
    time.sleep(2)
    managed_s = [allocation_s(guest, "db") for _ in range(runs)]
    guest.stop("dra")
    alone_s.append(allocation_s(guest, "db"))
    print(f"{len(pools)} pools: {alone_s} s alone, {managed_s} s with dra")
    return [took_s / median(alone_s) for took_s in managed_s]


@pytest.mark.slow
def test_time_to_allocate_huge_pages(guest):
    assert median(slowdowns(guest, ["db", "batch"], 5)) <= 1.25


@pytest.mark.slow
def test_time_to_allocate_past_the_limit_between_two_looks(guest):
    """A third of the spare is under 1 GiB, and only pressure wakes dra."""
    [slowdown] = slowdowns(guest, ["db", "batch", "web"], 1, interval="10s")
    assert slowdown <= 2.5


@pytest.mark.slow
def test_tmpfs_draws_memory_and_is_never_squeezed(guest):
    manage(guest, {"db": {"weight": 10}, "batch": {}}, **SMALL_HOST)
    assert limit("batch") < 560
    filling = Load(guest, "batch", f"fill {guest.write('/dev/shm/held', '')} 560")
    until(lambda: filling.done == 560, 60)
    Load(guest, "db", f"reread {sparse_file(guest, 'db', 500)}")
    for _ in range(60):
        assert limit("batch") > 560 + 32
        time.sleep(0.1)
    assert held("batch", "shmem") >= 559
    assert limit("db") > 200


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "weight"), [("stream {} 60", 10), ("reread {} 0.02", 1)])
def test_a_useful_cache_wins_against_a_streamer_or_a_thrasher(guest, mode, weight):
    manage(guest, {"db": {}, "batch": {"weight": weight}}, **SMALL_HOST)
    rival = Load(
        guest, "batch", mode.format(sparse_file(guest, "endless", 100_000 if weight > 1 else 6000))
    )
    until(lambda: held("batch", "file") > 350, 60)
    queries = Load(guest, "db", f"reread {sparse_file(guest, 'db', 560)}")
    took_s = until(lambda: held("db", "file") > 540, 90)
    shares = []
    for _ in range(4):
        answers, refaults, _ = queries.rates()
        shares.append(refaults / answers)
    print(f"cached after {took_s:.0f} s; share of reads refaulted: {shares}")
    assert sum(shares) / len(shares) < 0.05
    assert rival.rates()[0] > 1
    assert not stalled(guest)


@pytest.mark.slow
def test_with_swap_a_heap_in_use_ends_up_in_memory(guest, swap):
    manage(guest, {"db": {}, "batch": {"weight": 10}}, **SMALL_HOST)
    Load(guest, "batch", f"stream {sparse_file(guest, 'endless', 100_000)} 60")
    assert limit("db") < 608
    heap = Load(guest, "db", "heap 608 100")
    until(lambda: heap.done == 608 and held("db", "anon") > 600, 45)
    assert heap.rates(5)[2] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("on_exhaustion", ["raise", "hold"])
def test_when_no_pool_can_give(guest, on_exhaustion):
    first = Load(guest, "db", "heap 512")
    until(lambda: first.done == 512)
    manage(guest, {"db": {}, "batch": {}}, on_exhaustion=on_exhaustion, **SMALL_HOST)
    second = Load(guest, "batch", "heap 512 100")
    if on_exhaustion == "raise":
        until(lambda: second.done == 512)
        assert second.rates()[2] < 0.1
        assert not stalled(guest)
    else:
        until(lambda: stalled(guest) == {("batch", "3")})
        assert second.done < 512
        assert limit("db") + limit("batch") <= SMALL
    assert first.rates()[2] < 0.1
