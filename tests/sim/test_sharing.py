"""Pools whose CPU lists overlap: who is served, who waits, and what a fence costs."""

from random import Random

import numpy as np
import pytest

from dra_daemon.backends.interface import IDLE, Change, SetCpus, SetWeight
from dra_daemon.config.load import load
from dra_sim.backend import SimulatedBackend
from dra_sim.demo import DEMO
from dra_sim.kernel import Kernel
from dra_sim.run import result_of, run
from dra_sim.scenario import file_scenario
from support.scenarios import results, simulate, write_scenario

HOG = {"workload": {"piles_up": False}}


def first(count):
    return frozenset(range(count))


@pytest.mark.parametrize(
    ("lists", "weights", "wants", "served"),
    [
        ([first(8)] * 2, [300, 100], [9, 9], [6, 2]),
        ([first(8)] * 2, [300, 100], [1, 9], [1, 7]),
        ([first(8), first(2)], [100, 900], [9, 9], [6, 2]),
        ([first(8), first(4), first(4)], [100, 300, 100], [1, 9, 9], [1, 3, 1]),
        ([first(4), first(6) - first(2)], [100, 100], [9, 9], [3, 3]),
        ([first(2), first(8) - first(2), first(8) - first(2)], [1, 1, 2], [9, 9, 9], [2, 2, 4]),
        ([first(8)] * 2, [1, IDLE], [9, 9], [8, 0]),
        ([first(8), first(8), frozenset()], [1, 1, 1], [9, 9, 9], [4, 4, 9]),
    ],
)
def test_cpus_are_shared_by_weight_within_the_lists(lists, weights, wants, served):
    available = Kernel(lists, weights, Random(0)).available(wants)
    assert np.minimum(available, wants) == pytest.approx(served)


def test_whatever_the_lists_no_more_is_served_than_the_host_has():
    rng = Random(0)
    for _ in range(300):
        lists = [frozenset(rng.sample(range(6), rng.randint(1, 6))) for _ in range(4)]
        wants = [rng.uniform(0, 5) for _ in lists]
        kernel = Kernel(lists, [rng.choice([IDLE, 1, 100, 800]) for _ in lists], rng)
        served = np.minimum(kernel.available(wants), wants)
        assert served.sum() <= len(frozenset().union(*lists)) + 1e-9
        assert (served <= [len(cpus) for cpus in lists]).all()
        assert (kernel.wakeup_waiting(served[None]) >= 0).all()


def rising(pool, low, high, offset_s=0):
    """High for 2 s of every 6."""
    return [(s, pool, high if (s + offset_s) % 6 < 2 else low) for s in range(61)]


def service(weight, job):
    return {"weight": weight, "workload": {"job": job}}


SHOP = (
    12,
    {"web": service(20, "2ms"), "db": service(8, "10ms"), "batch": HOG},
    [*rising("web", 2, 5), *rising("db", 1, 3, 3), (0, "batch", 16)],
)
PROXY = (
    6,
    {"web": service(40, "1.5ms"), "batch": HOG},
    [*rising("web", 1, 2.2), (0, "batch", 8)],
)


def shared(folder, host, **keys):
    cpus, pools, rows = host
    return write_scenario(folder, rows, pools, cpus, exclusive=False, **keys)


def behind_a_fence(path, cpus, weight=IDLE):
    """The sample of a whole run."""
    config = load(path).config
    backend = SimulatedBackend()
    backend.attach(config)
    weights = [SetWeight(name, round(100 * pool.weight)) for name, pool in config.pools.items()]
    backend.submit(Change((*weights, SetWeight("batch", weight), SetCpus("batch", first(cpus)))))
    backend.wait(60, False, False)
    return backend.sample()


@pytest.mark.parametrize(
    ("cpus", "weight", "web_waiting", "batch_cpus"),
    [(6, 100, 0.216, 4.53), (6, IDLE, 0.067, 4.35), (4, IDLE, 0.035, 2.92), (2, IDLE, 0.023, 1.52)],
)
def test_it_is_near_what_linux_6_12_measured(tmp_path, cpus, weight, web_waiting, batch_cpus):
    sample = behind_a_fence(shared(tmp_path, PROXY), cpus, weight)
    assert 0.5 < sample.cpu_waiting[0] / web_waiting < 2
    assert sample.cpu_busy[1] == pytest.approx(batch_cpus, rel=0.1)
    assert sample.cpu_busy[1] + sample.cpu_waiting[1] == pytest.approx(8)


def test_a_fence_helps_only_with_the_idle_class(tmp_path):
    path = shared(tmp_path, SHOP)
    settings = [(6, IDLE), (12, IDLE), (12, 100), (5, 100)]
    waiting = [behind_a_fence(path, *setting).cpu_waiting[0] for setting in settings]
    assert waiting == sorted(waiting)


@pytest.mark.parametrize("whole_jobs", [False, True])
def test_the_kernels_controls_rank_as_they_do_on_a_kernel(tmp_path, whole_jobs):
    simulation = {"whole_jobs": whole_jobs, "duration": "12s"}
    ours, none, weights, idle = results(shared(tmp_path, SHOP, simulation=simulation))
    assert (ours["policy"], none["policy"]) == ("dra", "kernel-none")
    assert none["cost"] > 2 * weights["cost"] > 2.5 * idle["cost"]
    assert idle["transfers_per_second"] == idle["looks_per_second"] == 0


def test_dras_fence_follows_the_demos_load():
    use, allowed = [], []

    def note(look):
        use.append(look.sample.cpu_busy[:2].sum())
        allowed.append(len(look.sample.holdings.cpus[2]))

    run(DEMO.scenario(), "dra", [note])
    assert np.corrcoef(use, allowed)[0, 1] < -0.7


def test_threads_that_an_application_does_not_have_are_scored_but_not_shown(tmp_path):
    pools = {"web": {"workload": {"threads": 3}}, "batch": HOG}
    path = shared(tmp_path, (4, pools, [(0, "web", 5), (0, "batch", 4), (60, "web", 0)]))
    sample = behind_a_fence(path, 4, 100)
    assert sample.cpu_busy[0] + sample.cpu_waiting[0] <= 3 + 1e-9
    assert run(file_scenario(path), "kernel-none").waiting_by_pool["web"] > 100


def test_a_split_costs_the_same_whether_or_not_the_file_shares(tmp_path):
    cpus, pools, rows = SHOP
    policies = "--policy=static", "--policy=reactive"
    split = results(write_scenario(tmp_path, rows, pools, cpus), *policies)
    assert results(shared(tmp_path, SHOP), *policies) == split
    assert split[0]["waiting_by_pool"]["batch"] == pytest.approx(16 - (12 - 5 - 3))


def test_a_cpu_that_crosses_a_fence_is_one_move_that_costs_both_sides(tmp_path):
    pools = {"web": {"weight": 9, "transfer_cost": {"cpu": 3}}, "a": {}, "b": {}}
    host = 8, pools, [(0, "web", 0), (10, "web", 0)]
    backend = SimulatedBackend()
    backend.attach(load(shared(tmp_path, host, transfer_cost={"cpu": 1})).config)
    for second, cpus in enumerate((5, 6), 1):
        backend.wait(second, False, False)
        backend.submit(Change(tuple(SetCpus(pool, first(cpus)) for pool in "ab")))
    backend.wait(10, False, False)
    result = result_of("", backend.model, backend.ledger)
    assert (result.transfers_per_second, result.cost) == pytest.approx((0.4, 0.4 * (3 + 1)))


def test_a_cpu_that_an_exclusive_pool_takes_from_all_who_share_is_one_move(tmp_path):
    pools = {"vm": {"exclusive": True}, "web": {"weight": 9}, "batch": {}}
    backend = SimulatedBackend()
    backend.attach(load(shared(tmp_path, (8, pools, [(0, "web", 0), (10, "web", 0)]))).config)
    for second, cpus in enumerate((6, 5), 1):
        lists = {"vm": first(8) - first(cpus), "web": first(cpus), "batch": first(cpus)}
        backend.submit(Change(tuple(SetCpus(*entry) for entry in lists.items())))
        backend.wait(second, False, False)
    assert backend.ledger.transfers()[0] == 1


def test_weights_are_restored_and_the_idle_class_even_where_cpus_are_kept(tmp_path):
    backend = SimulatedBackend()
    backend.attach(load(shared(tmp_path, PROXY)).config)
    before = backend.holdings
    assert before.cpus == (first(6), first(6))
    backend.submit(Change((SetWeight("web", 4000), SetWeight("batch", IDLE))))
    assert backend.holdings.weights == (4000, IDLE)
    backend.restore(keep_cpus=True)
    assert backend.holdings.weights == (4000, 100)
    backend.restore()
    assert backend.holdings == before


def test_noise_blurs_samples_by_the_seed_and_leaves_the_score_alone(tmp_path):
    rows = [(0, "a", 1), (0, "b", 3), (20, "a", 1)]
    pools = {"a": {"cpus": {"min": 2}}, "b": {}}
    exact = run(file_scenario(write_scenario(tmp_path, rows, pools)), "static")
    path = write_scenario(tmp_path, rows, pools, simulation={"noise": 0.02})

    def readings(seed):
        busy = []
        observers = [lambda look: busy.append(look.sample.cpu_busy[0])]
        assert run(file_scenario(path, seed), "static", observers).cost == exact.cost > 0
        return busy

    assert readings(1) == readings(1) != readings(2)
    assert 0.01 < np.std(readings(1)) < 0.03


def test_slots_cannot_be_shared():
    outcome = simulate("paper", "--policy=kernel-idle")
    assert outcome.exit_code == 1
    assert "cannot be shared" in outcome.stderr
