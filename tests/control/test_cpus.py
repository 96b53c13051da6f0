import pytest
from msgspec.structs import replace

from dra_daemon.backends.interface import SetCpus
from dra_daemon.control.overrides import Overrides, Pin
from dra_daemon.errors import DraError, PolicyKeyError
from support.machine import Group, Machine

POOLS = """
pools:
  web: {unit: web.slice}
  batch: {unit: batch.slice}
"""


@pytest.fixture
def machine():
    return Machine.unsplit(["web", "batch", "other"])


def test_the_first_split_follows_use(start, machine):
    machine.groups["batch"].threads = 5
    daemon = start(machine, "policy: static" + POOLS)
    daemon.run(3)
    assert machine.counts() == {"web": 1, "batch": 6, "other": 1}
    assert machine.is_split()
    assert [event.name for event in daemon.events] == ["split"]


def test_a_live_split_is_adopted_without_a_write(start, machine):
    for name, cpus in {"web": {0, 7}, "batch": {1, 2, 3, 4, 5}, "other": {6}}.items():
        machine.groups[name].cpus = frozenset(cpus)
    start(machine, "policy: static" + POOLS).run(5)
    assert machine.writes == []


@pytest.mark.parametrize("policy", ["dra", "reactive"])
def test_cpus_follow_load_and_each_move_says_why(start, machine, policy):
    daemon = start(machine, f"policy: {policy}" + POOLS)
    for busy, idle in (("web", "batch"), ("batch", "web")):
        machine.groups[busy].threads, machine.groups[idle].threads = 12, 0
        daemon.run(10)
        assert machine.counts()[busy] == 6
    move = daemon.named("move")[-1].fields
    assert (move["resource"], move["from"], move["to"]) == ("cpu", "web", "batch")
    assert move["dry_run"] is False
    assert "waiting" in move["reason"]


def test_a_calm_host_gets_one_look_an_interval_and_no_events(start, machine):
    machine.groups["web"].threads = 1
    daemon = start(machine, POOLS)
    daemon.run(60)
    looks, events, writes = daemon.looks, len(daemon.events), len(machine.writes)
    daemon.run(60)
    assert (daemon.looks - looks, len(daemon.events), len(machine.writes)) == (60, events, writes)


def test_a_dry_run_writes_nothing_and_does_not_repeat_itself(start, machine):
    daemon = start(machine, "dry_run: true\npolicy: reactive" + POOLS)
    daemon.run(2)
    machine.groups["web"].threads = 12
    daemon.run(60)
    moves = [move.fields for move in daemon.named("move")]
    assert machine.writes == []
    assert sum(move["units"] for move in moves) == 3
    assert all(move["dry_run"] and move["to"] == "web" for move in moves)
    assert daemon.loop.status().mode == "dry-run"


def test_only_the_canary_is_written(start, machine):
    machine.groups["web"].threads = 12
    start(machine, POOLS.replace("batch.slice", "batch.slice, dry_run: true")).run(5)
    assert {write.pool for write in machine.writes} == {"web", "other"}


def test_drift_is_repaired(start, machine):
    daemon = start(machine, "policy: static" + POOLS)
    daemon.run(2)
    before = machine.settings()
    machine.groups["web"].cpus = machine.online
    daemon.run(2)
    assert machine.settings() == before


def test_a_pool_that_refuses_writes_does_not_stop_the_others(start):
    class Refusing(Machine):
        refusals = 0

        def write(self, write):
            if write.pool == "other" and self.steps > 30:
                self.refusals += 1
                raise OSError("refused")
            super().write(write)

    machine = Refusing.unsplit(["web", "batch", "other"], cpus=9)
    daemon = start(machine, POOLS)
    daemon.run(4)
    machine.groups["web"].threads = 20
    daemon.run(60)
    assert machine.counts() == {"web": 5, "batch": 1, "other": 3}
    assert 0 < machine.refusals < 20


def test_others_keep_off_a_pool_that_has_a_second_writer(start, machine):
    daemon = start(machine, POOLS)
    daemon.run(2)
    machine.groups["batch"] = Group(frozenset({0, 1, 2, 3}), stood_down="an administrator set it")
    machine.groups["web"].threads, machine.changed = 12, True
    machine.writes.clear()
    daemon.run(5)
    assert machine.is_split()
    assert machine.counts() == {"web": 3, "batch": 4, "other": 1}
    assert "batch" not in {write.pool for write in machine.writes}
    assert daemon.loop.status().pools[1].state == "stood-down"


def test_a_pool_whose_cpus_go_offline_gets_others(start, machine):
    daemon = start(machine, "policy: static" + POOLS)
    daemon.run(2)
    machine.online, machine.changed = machine.online - machine.groups["web"].cpus, True
    daemon.run(2)
    assert machine.is_split()


def test_minimums_yield_when_the_host_shrinks_under_them(start, machine):
    daemon = start(machine, POOLS.replace("web.slice", "web.slice, cpus: {min: 6}"))
    daemon.run(2)
    for online in (4, 2, 8):
        machine.online, machine.changed = frozenset(range(online)), True
        daemon.run(2)
        assert machine.is_split() or online == 2
    assert machine.counts()["web"] == 6
    assert all(write.cpus for write in machine.writes)
    assert not daemon.named("policy_failed")


def test_whole_cores_move(start):
    machine = Machine.unsplit(["web", "batch", "other"], cpus=16, threads_per_core=2)
    daemon = start(machine, POOLS)
    daemon.run(2)
    machine.groups["web"].threads = 30
    daemon.run(5)
    assert machine.counts() == {"web": 12, "batch": 2, "other": 2}
    assert all(cpu ^ 1 in write.cpus for write in machine.writes for cpu in write.cpus)
    assert sum(move.fields["units"] for move in daemon.named("move")) == 6


def test_min_hold_keeps_what_a_pool_has_just_won(start, machine):
    daemon = start(machine, POOLS.replace("web.slice", "web.slice, min_hold: 20s"))
    daemon.run(2)
    machine.groups["web"].threads = 12
    daemon.run(3)
    machine.groups["web"].threads, machine.groups["batch"].threads = 0, 12
    daemon.run(15)
    assert machine.counts()["web"] == 6
    daemon.run(10)
    assert machine.counts()["batch"] == 6


def test_cpus_off_leaves_a_pool_out(start, machine):
    start(machine, POOLS.replace("batch.slice", "batch.slice, cpus: off, memory: {}")).run(3)
    assert {write.pool for write in machine.writes if isinstance(write, SetCpus)} == {
        "web",
        "other",
    }


def test_a_paused_pool_neither_gives_nor_takes(start, machine):
    daemon = start(machine, POOLS)
    daemon.run(2)
    kept = machine.groups["batch"].cpus
    daemon.loop.override(Overrides(paused=frozenset({"batch"})))
    machine.groups["web"].threads = 12
    daemon.run(5)
    assert machine.groups["batch"].cpus == kept
    daemon.loop.override(Overrides())
    daemon.run(5)
    assert machine.counts()["batch"] == 1


def test_starting_paused_writes_nothing(start, machine):
    daemon = start(machine, POOLS, overrides=Overrides(all_paused=True))
    daemon.run(5)
    assert machine.writes == []
    assert daemon.loop.status().mode == "paused"


def test_a_pin_holds_until_it_runs_out(start, machine):
    machine.groups["web"].threads = 12
    daemon = start(machine, POOLS)
    daemon.loop.override(Overrides(pins={"batch": Pin(cpus=4, until_s=machine.wall_offset_s + 10)}))
    daemon.run(9)
    assert machine.counts() == {"web": 3, "batch": 4, "other": 1}
    daemon.run(5)
    assert machine.counts()["web"] == 6


@pytest.mark.parametrize(
    ("pins", "cause"),
    [
        ({"batch": Pin(cpus=7)}, "this host has 8"),
        ({"wbe": Pin(cpus=1)}, "no pool 'wbe'"),
        ({"web": Pin(memory_bytes=1 << 30)}, "does not manage web's memory"),
    ],
)
def test_an_impossible_pin_is_refused(start, machine, pins, cause):
    daemon = start(machine, POOLS)
    with pytest.raises(DraError, match=cause):
        daemon.loop.override(Overrides(pins=pins))
    assert daemon.loop.overrides == Overrides()


def test_a_reload_applies_new_limits_or_changes_nothing(start, machine):
    daemon = start(machine, POOLS)
    daemon.run(2)
    daemon.reload(POOLS.replace("batch.slice", "batch.slice, cpus: {min: 5}"))
    with pytest.raises(PolicyKeyError, match=r"pools\.web\.cpus\.min"):
        daemon.reload(POOLS.replace("web.slice", "web.slice, cpus: {min: 7}"))
    daemon.run(2)
    assert machine.counts()["batch"] == 5
    assert "must have at least 5 CPUs" in daemon.named("move")[0].message


def test_a_reload_into_dry_run_lets_go(start, machine):
    originals = machine.settings()
    daemon = start(machine, POOLS)
    daemon.run(2)
    daemon.reload("dry_run: true" + POOLS)
    daemon.run(5)
    assert machine.settings() == originals


def test_a_jump_of_the_wall_clock_changes_nothing(start, machine):
    daemon = start(machine, POOLS)
    for jump_s, busy, idle in ((-1e8, "web", "batch"), (3e8, "batch", "web")):
        machine.wall_offset_s += jump_s
        machine.groups[busy].threads, machine.groups[idle].threads = 12, 0
        daemon.run(5)
        assert machine.counts()[busy] == 6


def test_an_application_backlog_draws_cpus(start, machine):
    machine.groups["web"].threads = 3
    daemon = start(machine, "policy: reactive" + POOLS, backlog=lambda: {"web": 40.0})
    daemon.run(1)
    machine.groups["web"].threads = machine.counts()["web"]
    daemon.run(3)
    assert daemon.named("move")[0].fields["to"] == "web"


def test_it_waits_quietly_while_no_pool_exists(start):
    machine = Machine.unsplit(["web", "batch"])
    for group in machine.groups.values():
        group.present = False
    daemon = start(machine, POOLS)
    daemon.run(10)
    assert (daemon.events, daemon.looks) == ([], 10)
    machine.groups["web"].present = machine.changed = True
    daemon.run(2)
    assert machine.counts()["web"] == 7


def test_a_dry_run_beside_a_fixed_split_settles(start, machine):
    for name, cpus in {"web": {0, 1}, "batch": {2, 3, 4, 5, 6}, "other": {7}}.items():
        machine.groups[name].cpus = frozenset(cpus)
    machine.groups["web"].threads, machine.groups["batch"].threads = 5, 1
    daemon = start(machine, "dry_run: true" + POOLS)
    daemon.run(30)
    moves = len(daemon.named("move"))
    daemon.run(300)
    assert len(daemon.loop.last.allocation.cpus[0]) >= 5
    assert len(daemon.named("move")) <= moves + 1


def starting(daemon, pool):
    """A service starts in this pool just before the next look."""
    backend = daemon.backend

    def once():
        del backend.sample
        return replace(backend.sample(), started=frozenset({pool}))

    backend.sample = once
    daemon.run(1)


@pytest.fixture
def squeezed(start, machine):
    machine.groups["batch"].threads = 12
    daemon = start(machine, POOLS.replace("web.slice", "web.slice, weight: 2"))
    daemon.run(60)
    assert machine.counts()["web"] == 1
    return daemon


def test_a_starting_service_has_its_weights_share_for_a_while(squeezed, machine):
    starting(squeezed, "web")
    squeezed.run(3)
    assert machine.counts() == {"web": 4, "batch": 3, "other": 1}
    assert "must have at least 4 CPUs" in squeezed.named("move")[-1].fields["reason"]
    assert "web (weight 2)" in squeezed.named("move")[-1].fields["reason"]
    squeezed.run(4)
    assert machine.counts()["web"] == 1


def test_a_stream_of_short_units_holds_the_share_only_now_and_then(squeezed, machine):
    held = []
    for _ in range(240):
        starting(squeezed, "web")
        held.append(machine.counts()["web"] > 1)
    assert all(held[:10])
    assert 0 < sum(held[120:]) < 20


def test_a_start_takes_nothing_from_a_pinned_pool(squeezed, machine):
    squeezed.loop.override(Overrides(pins={"batch": Pin(cpus=5)}))
    starting(squeezed, "web")
    assert machine.counts() == {"web": 2, "batch": 5, "other": 1}
