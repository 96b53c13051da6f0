"""dra follows a host that changes, and gets along with others who write to it."""

import time
from pathlib import Path

import pytest

from support.guest import (
    MIB,
    SLICES,
    cgroup_of,
    cpus,
    disjoint,
    is_managed,
    is_split,
    memory_high,
    settings,
    sh,
    show,
    stopped,
    three_pools,
    until,
)

pytestmark = pytest.mark.slow


def assert_load_draws_cpus(guest, units=SLICES):
    unit = min(SLICES, key=lambda unit: len(cpus(unit)))
    had = len(cpus(unit))
    load = guest.burn(unit, 4)
    until(lambda: len(cpus(unit)) > had and is_split(units))
    guest.stop(load)
    assert show("dra", "NRestarts") == "0"


@pytest.fixture
def before(guest):
    """The settings before dra, which is now managing three slices."""
    guest.slices(*SLICES)
    original = settings()
    guest.start_dra(three_pools())
    until(is_managed)
    return original


def test_other_writers_keep_their_pools_and_their_values(guest, before):
    sh("systemctl set-property --runtime web.slice AllowedCPUs=0,7")
    sh("systemctl set-property db.slice MemoryHigh=333M")
    (cgroup_of("batch.slice") / "cpuset.cpus").write_text("2-4")
    until(lambda: {event["pool"] for event in guest.events("stood_down")} == {"web", "db", "batch"})
    until(lambda: memory_high("web.slice") is None)

    def theirs():
        return cpus("web.slice"), memory_high("db.slice"), cpus("batch.slice")

    load = guest.burn("web.slice", 4)
    time.sleep(2)
    assert theirs() == ({0, 7}, 333 * MIB, {2, 3, 4})
    guest.stop("dra", load)
    assert theirs() == ({0, 7}, 333 * MIB, {2, 3, 4})
    assert cpus("db.slice") == cpus("system.slice") == set(range(8))
    assert not [name for name in settings() if "dra" in name]


def test_a_value_set_just_before_the_stop_is_kept(guest, before):
    sh("systemctl kill -s STOP dra")
    given = show("web.slice", "AllowedCPUs")
    sh(f"systemctl set-property --runtime web.slice AllowedCPUs='{given}'")
    sh("systemctl set-property --runtime system.slice AllowedCPUs=5-7")
    guest.stop("dra")
    assert show("web.slice", "AllowedCPUs") == given
    assert cpus("system.slice") == {5, 6, 7}
    assert cpus("db.slice") == set(range(8))


def test_a_new_memory_limit_in_an_override_becomes_the_ceiling(guest, before):
    guest.write("/etc/systemd/system/web.slice.d/override.conf", "[Slice]\nMemoryHigh=200M\n")
    sh("systemctl daemon-reload")
    time.sleep(5)
    assert memory_high("web.slice") <= 200 * MIB
    assert_load_draws_cpus(guest)
    assert not guest.events("stood_down")
    guest.stop("dra")
    assert settings() == before | {"web.slice memory": str(200 * MIB)}


def test_it_keeps_moving_cpus_when_every_pool_is_saturated(guest, before):
    loads = {unit: guest.burn(unit, 6) for unit in (*SLICES, "system.slice")}
    time.sleep(22)  # Longer than the watchdog's period.
    until(is_split)
    guest.stop(loads["web.slice"])
    until(lambda: len(cpus("web.slice")) == 1, 60)
    loads["web.slice"] = guest.burn("web.slice", 6)
    until(lambda: len(cpus("web.slice")) > 1, 60)
    guest.stop(*loads.values())
    assert show("dra", "NRestarts") == "0"
    guest.stop("dra")
    assert settings() == before


def test_units_vanish_restart_and_come_late(guest):
    guest.slices(*SLICES)
    before = settings()
    policy = three_pools()
    policy["pools"]["late"] = {"unit": "late.service", "optional": True, "memory": {}}
    guest.start_dra(policy)
    until(is_managed)
    guest.service("late.service", "exec sleep infinity")
    units = (*SLICES, "late.service")
    until(lambda: is_split(units) and memory_high("late.service"))
    until(lambda: cpus("system.slice") == set(range(8)))

    guest.stop("db.slice", "late.service")
    staying = ("web.slice", "batch.slice")
    until(lambda: len(set().union(*map(cpus, (*staying, "init.scope")))) == 8)
    sh("systemctl start db.slice late.service; systemctl restart web.slice")
    until(lambda: is_split(units))
    assert_load_draws_cpus(guest, units)
    assert not guest.events("stood_down")
    guest.stop("late.service", "dra")
    sh("systemctl start late.service")
    assert settings() == before


def test_short_lived_units_leave_nothing_behind(guest):
    guest.service("db.service", "exec sleep infinity")
    guest.start_dra(
        {"exclusive": True, "pools": {"db": {"unit": "db.service", "cpus": {"min": 4}}}}
    )
    until(lambda: is_split(["db.service"]))
    descriptors = Path(f"/proc/{show('dra', 'MainPID')}/fd")

    def footprint():
        record = Path("/var/lib/dra/undo.json").stat().st_size
        return set(settings()), record, len(list(descriptors.iterdir()))

    time.sleep(2)
    steady = footprint()
    sh("for i in $(seq 20); do systemd-run -q --scope sleep 0.$((i % 5)); done")
    for _ in range(2):
        sh("systemd-run -q -u again sleep infinity")
        until(lambda: disjoint("db.service", "again.service"), 3)
        guest.stop("again.service")
    until(lambda: footprint() == steady)
    assert not [event for event in guest.events() if int(event["priority"]) <= 4]


def test_hotplug(guest, before):
    # CPU 0 cannot go offline. This leaves one pool with no CPU of its own, and gaps in the ids.
    lost = next(own for own in map(cpus, SLICES) if 0 not in own)
    try:
        for cpu in lost:
            Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text("0")
        until(is_split)
        assert_load_draws_cpus(guest)
        guest.stop("dra")
        assert settings() == before
        guest.start_dra()
        until(is_split)
    finally:
        for cpu in lost:
            Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text("1")
    until(lambda: set().union(*map(cpus, (*SLICES, "init.scope"))) == set(range(8)))
    assert not guest.events("stood_down")
    guest.stop("dra")
    assert settings() == before


def test_dbus_stalls_and_restarts(guest, before):
    guest.service("load.service", "while :; do :; done & " * 4 + "wait", False, Slice="web.slice")
    with stopped("dbus"):
        sh("systemctl start load.service")  # As root, systemctl does without the bus.
        until(lambda: guest.events("write_failed"), 60)
        time.sleep(15)
        assert is_split()
    until(lambda: len(cpus("web.slice")) >= 3 and is_split(), 60)
    guest.stop("load.service")
    sh("systemctl restart dbus")
    assert_load_draws_cpus(guest)
    assert not guest.events("stood_down")
    guest.stop("dra")
    assert settings() == before


def test_a_full_state_disk_stops_first_writes_but_not_moves_or_a_restore(guest):
    guest.slices(*SLICES)
    before = settings()
    fill = "cat /dev/zero >>/var/lib/dra/filler || true"
    sh(f"mkdir -p /var/lib/dra; mount -t tmpfs -o size=1M full /var/lib/dra; {fill}")
    try:
        guest.start_dra(three_pools())
        until(lambda: guest.events("write_failed"))
        assert "No space left" in guest.events("write_failed")[0]["message"]
        assert settings() == before
        sh("rm /var/lib/dra/filler")
        until(is_managed)
        sh(fill)
        assert_load_draws_cpus(guest)
        guest.stop("dra")
        assert settings() == before
    finally:
        sh("systemctl stop dra; umount /var/lib/dra")


def test_the_clock_jumps(guest, before):
    for jump_s in (86400 * 400, -86400 * 400):
        time.clock_settime(time.CLOCK_REALTIME, time.time() + jump_s)
        assert_load_draws_cpus(guest)
    guest.stop("dra")
    assert settings() == before
