"""Pools that share CPUs, on the real loop and the default policy."""

import numpy as np
import pytest

from dra_daemon.backends.interface import IDLE, SetCpus
from dra_daemon.control.overrides import Overrides, Pin
from dra_daemon.errors import DraError, PolicyKeyError
from dra_daemon.policies.interface import Decision, FenceProposal, Policy
from support.machine import Machine, MachineBackend

SHOP = """
pools:
  web: {unit: web.slice, weight: 20}
  db: {unit: db.slice, weight: 8}
  batch: {unit: batch.slice}
"""
EVERYWHERE = frozenset(range(12))


class CrowdedMachine(Machine):
    """As on a kernel, the services wait more as the host fills, before any lacks a CPU."""

    def delays(self, names, busy):
        batch = np.array([name == "batch" for name in names])
        nuisance = 0.4 if self.groups["batch"].weight == IDLE else 0.8
        crowding = (busy @ ~batch + nuisance * busy @ batch) / len(self.online)
        shared = [not self.effective(name).isdisjoint(self.effective("other")) for name in names]
        return busy * ~batch * shared * 2 * min(crowding, 0.9) ** 5


@pytest.fixture
def machine():
    return load(CrowdedMachine.unsplit(["web", "db", "batch", "other"], cpus=12), web=4, db=1)


@pytest.fixture
def share(start, machine):
    def run(policy_text=SHOP, seconds=10, **options):
        daemon = start(machine, policy_text, exclusive=False, **options)
        daemon.run(seconds)
        assert not daemon.named("policy_failed")
        return daemon

    return run


def load(machine, **threads):
    for name, count in ({"batch": 16} | threads).items():
        machine.groups[name].threads = count
    return machine


def written(machine, kind=object):
    return {write.pool for write in machine.writes if isinstance(write, kind)}


def with_keys(policy_text, **keys):
    for pool, text in keys.items():
        policy_text = policy_text.replace(f"{pool}.slice", f"{pool}.slice, {text}")
    return policy_text


def test_a_hog_goes_idle_behind_a_fence_and_nothing_else_is_confined(share, machine):
    daemon = share()
    assert [group.weight for group in machine.groups.values()] == [2000, 800, IDLE, None]
    assert 2 <= machine.counts()["batch"] <= 8
    assert written(machine, SetCpus) == {"batch"}
    assert daemon.looks == 10


def test_the_fence_follows_load_and_opens_when_nobody_is_hurt(share, machine):
    daemon = share()
    before = machine.effective("batch")
    load(machine, web=6)
    daemon.run(4)
    assert machine.effective("batch") < before
    for quiet in ({"web": 0, "db": 0}, {"web": 6, "batch": 0}):
        load(machine, web=6)
        daemon.run(4)
        load(machine, **quiet)
        daemon.run(12)
        assert machine.effective("batch") == EVERYWHERE
    move = daemon.named("move")[-1].fields
    assert (move["fence"], move["from"], move["to"]) == (True, "web", "batch")
    assert "weight 20" in move["reason"]


def test_the_lightest_pool_gets_half_of_the_spare_cpu_whatever_the_weights(share, machine):
    daemon = share(SHOP.replace("20", "200"), seconds=90)
    received = [(daemon.run(1), machine.served(["web", "db", "batch"])[2])[1] for _ in range(30)]
    assert 0.5 <= np.mean(received) / 7 <= 0.7


@pytest.mark.parametrize("interval", ["1s", "1min"])
def test_no_pool_starves_beside_saturated_heavier_ones(share, machine, interval):
    daemon = share(f"interval: {interval}" + SHOP, seconds=70)
    assert machine.groups["batch"].weight == IDLE
    load(machine, web=20, db=20)
    received = [(daemon.run(1), machine.served(["web", "db", "batch"]))[1] for _ in range(60)]
    windows = np.lib.stride_tricks.sliding_window_view(received, 10, axis=0).mean(axis=2)
    assert (windows.min(axis=0) >= 0.5 * 12 * np.array([20, 8, 1]) / 29).all()


def test_one_thread_does_not_starve_where_its_share_is_many_cpus(start):
    machine = CrowdedMachine.unsplit(["web", "batch", "other"], cpus=64)
    load(machine, web=200, batch=1)
    daemon = start(
        machine, "pools: {web: {unit: a.slice, weight: 2}, batch: {unit: b.slice}}", exclusive=False
    )
    received = [(daemon.run(1), machine.served(["web", "batch"])[1])[1] for _ in range(40)]
    assert np.lib.stride_tricks.sliding_window_view(received, 10).mean(axis=1).min() >= 0.5


def test_five_pools_run_on_two_cpus(start):
    machine = Machine.unsplit("abcde", cpus=2)
    for group in machine.groups.values():
        group.threads = 2
    pools = "".join(
        f"  {name}: {{cgroup: /{name}, weight: {2**n}}}\n" for n, name in enumerate("abcde")
    )
    daemon = start(machine, "pools:\n" + pools, exclusive=False)
    daemon.reload("pools:\n" + pools)
    received = [(daemon.run(1), machine.served("abcde"))[1] for _ in range(30)]
    assert (np.mean(received, axis=0) >= 0.5 * 2 * 2 ** np.arange(5) / 31).all()


def test_equal_weights_leave_nothing_to_move(share, machine):
    daemon = share(SHOP.replace("20", "1").replace("8", "1"))
    assert written(machine, SetCpus) == set()
    assert [event.name for event in daemon.events] == ["split"]


def test_minimums_are_kept_clear_of_lighter_pools(share, machine):
    load(machine, web=0, db=0)
    share(with_keys(SHOP, web="cpus: {min: 3}", db="cpus: {min: 2}"))
    web, db, batch = map(machine.effective, ("web", "db", "batch"))
    assert (len(web), len(web - db), len(db - batch)) == (12, 3, 2)


def test_a_fence_leaves_a_pool_its_minimum(share, machine):
    load(machine, web=7)
    share(with_keys(SHOP.replace("20", "2000"), batch="cpus: {min: 7}"))
    assert machine.counts()["batch"] == 7


def test_minimums_that_do_not_fit_are_refused(share):
    with pytest.raises(PolicyKeyError, match="need 13 CPUs, but this host has 12"):
        share(seconds=1).reload(with_keys(SHOP, web="cpus: {min: 8}", db="cpus: {min: 4}"))


def test_pools_with_a_maximum_keep_out_of_each_others_way(share, machine):
    load(machine, web=0, db=0)
    share(with_keys(SHOP, web="cpus: {max: 5}", db="cpus: {max: 3}", batch="cpus: {max: 4}"))
    assert machine.counts() == {"web": 5, "db": 3, "batch": 4, "other": 12}
    assert len(frozenset().union(*map(machine.effective, ("web", "db", "batch")))) == 12


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_maximum_below_a_core_is_not_exceeded(start, machine, exclusive):
    machine.threads_per_core = 2
    start(machine, with_keys(SHOP, batch="cpus: {max: 1}"), exclusive=exclusive).run(5)
    assert machine.counts()["batch"] == 1


def test_a_fence_stays_within_the_administrators_list(share, machine):
    machine.groups["batch"].cpus = frozenset(range(2, 11))
    machine.groups["web"].cpus = frozenset(range(10))
    daemon = share()
    assert machine.effective("batch") < frozenset(range(2, 11))
    machine.groups["web"].cpus = frozenset(range(11))
    daemon.run(3)
    daemon.loop.override(Overrides(pins={"batch": Pin(cpus=2)}))
    daemon.run(3)
    assert written(machine, SetCpus) == {"batch"}


def test_exclusive_and_shared_pools_live_on_one_host(share, machine):
    daemon = share(with_keys(SHOP, db="exclusive: true"))
    for threads in (5, 1):
        load(machine, db=threads)
        daemon.run(15)
        db, web, batch, other = map(machine.effective, ("db", "web", "batch", "other"))
        assert threads <= len(db) <= threads + 3
        assert web == other == EVERYWHERE - db
        assert batch <= web
    assert (machine.groups["db"].weight, machine.groups["batch"].weight) == (None, IDLE)


def test_weights_keep_their_ratios_across_a_slice_that_is_not_written(share, machine):
    load(machine, batch=0)
    machine.groups["web"].ancestors = ("system.slice",)
    share(seconds=2)
    assert (machine.groups["web"].weight, machine.groups["db"].weight) == (2000, 40)


def test_other_is_weighed_and_fenced_only_if_listed(share, machine):
    load(machine, other=16, batch=0)
    daemon = share()
    assert "other" not in written(machine)
    daemon.reload(SHOP + "  other: {weight: 0.5}")
    daemon.run(10)
    assert machine.groups["other"].weight == 50
    assert machine.counts()["other"] < 12


def test_a_dry_run_writes_nothing_and_says_what_it_would_do(share, machine):
    daemon = share("dry_run: true" + SHOP, seconds=3)
    load(machine, web=7)
    daemon.run(5)
    assert machine.writes == []
    assert len(daemon.loop.last.allocation.cpus[2]) < 12
    assert all(move.fields["dry_run"] for move in daemon.named("move"))


def test_a_pause_keeps_the_fence_but_ends_the_idle_class(share, machine):
    daemon = share()
    fenced = machine.effective("batch")
    daemon.loop.override(Overrides(all_paused=True))
    load(machine, web=0)
    daemon.run(5)
    assert (machine.effective("batch"), machine.groups["batch"].weight) == (fenced, 100)


def test_a_pin_gives_a_pool_that_many_cpus_clear_of_lighter_ones(share, machine):
    daemon = share()
    daemon.loop.override(Overrides(pins={"web": Pin(cpus=5)}))
    daemon.run(3)
    web, db, batch = map(machine.effective, ("web", "db", "batch"))
    assert len(web) == 5
    assert web.isdisjoint(db | batch)
    with pytest.raises(DraError, match="would break a pin"):
        daemon.reload(with_keys(SHOP, db="cpus: {min: 8}"))
    daemon.loop.override(Overrides())
    daemon.run(3)
    assert machine.effective("web") == EVERYWHERE


def test_nobody_is_fenced_in_favour_of_a_pool_that_is_left_to_another_writer(share, machine):
    load(machine, db=0)
    daemon = share()
    machine.groups["web"].stood_down, machine.changed = "a second writer", True
    daemon.run(5)
    assert machine.effective("batch") == EVERYWHERE


def test_a_restart_adopts_the_fence_and_a_stop_puts_everything_back(share, machine, tmp_path):
    originals = machine.settings()
    share()
    MachineBackend(tmp_path, machine).restore(keep_cpus=True)
    assert machine.groups["batch"].weight != IDLE
    load(machine, web=0, db=0)
    daemon = share(seconds=5)
    assert machine.effective("batch") == EVERYWHERE
    daemon.backend.restore()
    assert machine.settings() == originals


def test_min_hold_keeps_a_fence_closed_through_a_reload(share, machine):
    policy_text = with_keys(SHOP, web="min_hold: 30s")
    daemon = share(policy_text, seconds=6)
    fenced = machine.effective("batch")
    daemon.reload("interval: 900ms" + policy_text)
    load(machine, web=0, db=0)
    daemon.run(20)
    assert machine.effective("batch") <= fenced != EVERYWHERE
    daemon.run(15)
    assert machine.effective("batch") == EVERYWHERE


@pytest.mark.parametrize(
    ("counts", "idle"),
    [([12, 4, 6, 12], [0, 0, 0, 0]), ([11, 11, 11, 12], [0, 0, 0, 0]), ([12] * 4, [0, 1, 1, 0])],
)
def test_the_guard_refuses_fences_that_break_the_rules(start, machine, counts, idle):
    class Wayward(Policy):
        def decide(self, seen):
            return Decision(1, fences=FenceProposal(np.array(counts), idle=np.array(idle, bool)))

    daemon = start(machine, SHOP, exclusive=False, policy=Wayward)
    daemon.run(3)
    assert daemon.named("policy_failed")
    assert written(machine, SetCpus) == set()
    assert IDLE not in [group.weight for group in machine.groups.values()]
