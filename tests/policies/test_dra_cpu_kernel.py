"""The CPU trader under the noise, lateness and odd workloads of a real host."""

import random
from statistics import fmean

import pytest

from dra_daemon.policies.dra import dra
from dra_sim.rules.table import rules
from support.kernel_like import KernelLike, Load


@pytest.mark.parametrize("interval_s", [1.0, 5.0])
def test_a_calm_host_gets_about_one_look_per_interval_and_no_moves(interval_s):
    loads = {"light": Load(cpus=0.1, job_s=0.005), "busy": Load(threads=2), "idle": Load()}
    host = KernelLike(dra, 12, loads, interval_s=interval_s).run(20).run(60)
    assert host.looks * interval_s == pytest.approx(1, abs=0.1)
    assert host.moves == 0


@pytest.mark.parametrize("interval_s", [0.05, 1.0, 5.0])
@pytest.mark.parametrize("learning", [True, False])
def test_a_saturated_pool_draws_idle_cpus_however_it_was_trained(interval_s, learning):
    loads = {"heavy": Load(10, threads=6), "light": Load()}
    host = KernelLike(dra, 8, loads, interval_s=interval_s, learning=learning).run(120)
    assert host.cpus("heavy") >= 6
    loads["heavy"].threads, loads["light"].threads = 0, 6
    # For a while the heavy pool keeps some, in case its work returns.
    assert host.run(2).cpus("light") >= 2
    assert host.run(60).cpus("light") >= 6


def test_busy_threads_are_served_in_order_of_weight_and_then_left_alone():
    loads = {"heavy": Load(3, threads=6), "light": Load(threads=16), "idle": Load()}
    host = KernelLike(dra, 8, loads).run(8).run(60)
    assert host.held.tolist() == [6, 1, 1]
    assert host.moves == 0


def test_equal_busy_pools_do_not_trade():
    host = KernelLike(dra, 8, {"a": Load(threads=8), "b": Load(threads=8)}).run(10).run(60)
    assert host.moves == 0
    assert host.held.min() >= 3


@pytest.mark.parametrize(("threads", "weights"), [((5, 1), (1, 1)), ((4, 1, 1), (1, 10, 1))])
def test_busy_threads_that_just_fit_are_left_alone(threads, weights):
    loads = {f"p{row}": Load(weights[row], threads=count) for row, count in enumerate(threads)}
    host = KernelLike(dra, 6, loads).run(60).run(60)
    assert (tuple(host.held), host.moves) == (threads, 0)


@pytest.mark.parametrize("transfer_cost", [0.0, 2.0])
def test_a_lasting_shortage_is_met_at_any_transfer_cost(transfer_cost):
    loads = {"busy": Load(threads=8), "idle": Load()}
    assert KernelLike(dra, 8, loads, transfer_cost=transfer_cost).run(10).cpus("busy") == 7


def test_busy_threads_do_not_wear_down_a_heavy_pools_headroom():
    loads = {"web": Load(10, cpus=3, job_s=0.05), "batch": Load(threads=32)}
    host = KernelLike(dra, 16, loads).run(120)
    assert 5 <= sum(host.run(1).cpus("web") for _ in range(30)) / 30 <= 7.5


@pytest.mark.parametrize(
    "load", [Load(10, threads=8, pinned_to=2), Load(10, cpus=0.3, job_s=0.01, backlog=50)]
)
def test_a_pool_that_waits_beside_idle_cpus_is_fed_no_more_than_headroom(load):
    host = KernelLike(dra, 8, {"stuck": load, "batch": Load(threads=8)}).run(10)
    assert sum(host.run(1).cpus("stuck") for _ in range(60)) / 60 < 4.5
    assert "waits while its CPUs are idle" in host.valuation("stuck").note


def test_a_pool_whose_threads_are_unpinned_is_fed_again():
    loads = {"stuck": Load(10, threads=8, pinned_to=2), "batch": Load(threads=8)}
    host = KernelLike(dra, 8, loads).run(60)
    loads["stuck"].pinned_to = 8
    assert host.run(12).cpus("stuck") == 7
    assert "idle" not in host.valuation("stuck").note


def test_a_dry_run_follows_use_that_its_allocation_does_not_confine():
    loads = {"busy": Load(threads=6), "idle": Load(), "light": Load(cpus=0.2)}
    host = KernelLike(dra, 10, loads, dry_run=True).run(10).run(60)
    assert host.cpus("busy") >= 6
    assert host.moves < 0.1
    assert host.valuation("light").progress > 0.2


def test_shifting_load_costs_far_less_than_under_the_layered_rule():
    def cost(policy):
        loads = {"a": Load(10), "b": Load(3, job_s=0.3), "c": Load(job_s=1.0)}
        host, total = KernelLike(policy, 8, loads), 0.0
        for phase in range(12):
            for row, load in enumerate(loads.values()):
                load.cpus = 4.0 if phase % 3 == row else 0.8
            total += host.run(10 + phase % 5).cost
        return total

    layered = min(cost(rules()[name].factory) for name in ("layered-0.5", "layered-0.8"))
    assert cost(dra) < 0.8 * layered


@pytest.mark.parametrize("delay_s", [0.15, 0.25, 0.4])
def test_cpus_that_land_late_are_not_taken_back_from_a_waiting_pool(delay_s):
    loads = {"web": Load(4, cpus=0.3), "batch": Load(cpus=4, job_s=0.3)}
    host = KernelLike(dra, 8, loads, delay_s=delay_s).run(20)
    loads["web"].cpus = 12
    granted = [host.run(0.1).cpus("web") for _ in range(20)]
    assert granted == sorted(granted)
    assert granted[-1] == 7


def test_one_thread_too_many_is_answered_wherever_in_the_interval_it_starts():
    loads = {f"p{row}": Load() for row in range(10)}
    host = KernelLike(dra, 12, loads).run(5)
    for row in range(2, 10):
        host.run(3.3 + row / 10)
        pool = f"p{row}"
        loads[pool].threads = threads = host.cpus(pool) + 1
        assert host.run(0.5).cpus(pool) >= threads
        loads[pool].threads = 0


def test_a_build_with_a_changing_number_of_threads_never_passes_for_an_old_backlog():
    loads = {"web": Load(10, cpus=3, job_s=0.05), "make": Load()}
    host, rng = KernelLike(dra, 16, loads), random.Random(0)

    def web_cpus():
        loads["make"].threads = rng.randrange(14, 30)
        return host.run(0.5).cpus("web")

    assert fmean([web_cpus() for _ in range(200)][100:]) > 3.75


def test_a_pool_that_has_learned_to_ignore_noise_still_gets_a_cpu_for_a_waiting_thread():
    loads = {f"p{row}": Load(cpus=0.2, job_s=0.03) for row in range(8)}
    host = KernelLike(dra, 11, loads, delay_s=0.06).run(40)
    for load in loads.values():
        load.cpus = 0
    for pool, load in loads.items():
        host.run(3.5)
        load.threads = threads = host.cpus(pool) + 1
        assert host.run(0.6).cpus(pool) >= threads
        load.threads = 0


def test_busy_threads_that_start_late_are_priced_near_their_weight_despite_uneven_booking():
    loads = {"web": Load(10, cpus=3, job_s=0.01), "batch": Load()}
    host = KernelLike(dra, 10, loads, delay_s=0.06).run(5)
    loads["batch"].threads = 16
    tasks = host.run(30).valuation("batch").note.split(" × ")[1].split()[0]
    assert float(tasks) < 4
