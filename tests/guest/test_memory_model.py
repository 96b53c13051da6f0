"""The simulator's memory model against a real kernel, with no dra running. Sizes are MiB."""

import time

import pytest

from dra_daemon.config.simulation import Simulation, Workload
from dra_sim.memory.pool import Habits
from support.guest import MIB, cgroup_of, sh, until
from support.guest_memory import Load, held, sparse_file

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def pool(guest):
    guest.slices("db.slice")


def set_limit(mib):
    sh(f"systemctl set-property --runtime db.slice MemoryHigh={mib}M")
    time.sleep(1)


def modelled(wanted_mib, limit_mib, **workload):
    habits = Habits.of(Workload(memory_tasks=1, **workload), Simulation(1))
    pages = habits.warm(wanted_mib * MIB, limit_mib * MIB)
    for _ in range(100):
        pages, outcome = habits.step(pages, wanted_mib * MIB, limit_mib * MIB)
    return outcome


def test_refaults_follow_the_share_of_a_file_that_does_not_fit(guest):
    path = guest.write("/var/tmp/data", "")
    sh(f"dd if=/dev/zero of={path} bs=1M count=160 oflag=direct")
    reader = Load(guest, "db", f"reread {path} 0.002")
    until(lambda: held("db", "file") > 159)
    full_speed, refaults, _ = reader.rates()
    assert refaults == 0
    print(f"\nactive: {held('db', 'active_file'):.0f} of {held('db', 'file'):.0f} MiB")
    for limit_mib in (145, 105, 55):
        set_limit(limit_mib)
        reads, refaults, pressure = reader.rates()
        model = modelled(160, held("db", "file"), cache_ratio=1.0, reuse=160 / full_speed)
        missed = model.refaults_per_s / MIB / (full_speed * model.speed)
        print(
            f"limit {limit_mib}, kernel/model: missed {refaults / reads:.2f}/{missed:.2f}, speed "
            f"{reads / full_speed:.2f}/{model.speed:.2f}, PSI {pressure:.2f}/{model.pressure:.2f}"
        )
        assert refaults / reads == pytest.approx(missed, abs=0.06)
        assert pressure > 0.002

    started_s = time.monotonic()
    (cgroup_of("db.slice") / "memory.reclaim").write_text("32M")
    print(f"reclaim: {32 / (time.monotonic() - started_s):.0f} MiB/s")


def test_a_streamer_fills_its_limit_and_stalls_without_refaults(guest):
    set_limit(100)
    streamer = Load(guest, "db", f"stream {sparse_file(guest, 'endless', 100_000)} 60")
    until(lambda: streamer.done > 150)
    reads, refaults, pressure = streamer.rates()
    model = modelled(4, 100, stream_rate=reads * MIB)
    print(f"\nstreamer, kernel/model: PSI {pressure:.2f}/{model.pressure:.2f}")
    assert refaults == model.refaults_per_s == 0
    assert 0.002 < pressure < 0.5
    assert held("db", "inactive_file") > 80


def test_a_heap_at_its_limit_all_but_stops(guest):
    set_limit(100)
    leak = Load(guest, "db", "leak 100")
    until(lambda: held("db", "anon") > 95)
    time.sleep(3)
    growth, _, pressure = leak.rates(4)
    model = modelled(400, 100)
    print(f"\nfrozen, kernel/model: PSI {pressure:.2f}/{model.pressure:.2f}, {growth:.1f} MiB/s")
    assert growth < 5
    assert pressure == pytest.approx(model.pressure, abs=0.15)
