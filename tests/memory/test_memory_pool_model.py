from itertools import product

import numpy as np
import pytest

from dra_daemon.config.simulation import Simulation, Workload
from dra_daemon.units import GIB, MIB
from dra_sim.memory.hindsight import best_blocks
from dra_sim.memory.pool import Habits
from dra_sim.workload import Bounds
from support.scenarios import results, write_scenario


def habits(**workload):
    return Habits.of(Workload(**workload), Simulation(1))


def after(pool, pages, seconds, *inputs):
    for _ in range(round(seconds * 10)):
        pages, outcome = pool.step(pages, *inputs)
    return pages, outcome


def test_a_heap_stops_at_its_limit_and_cannot_be_reclaimed():
    pool = habits()
    pages, outcome = after(pool, pool.warm(0, GIB), 5, 2 * GIB, GIB, GIB / 2)
    assert pages.used == pages.anonymous == GIB
    assert (outcome.stalled_tasks, outcome.pressure) == pytest.approx((3.92, 1.0))


def test_a_cache_that_does_not_fit_stalls_for_its_reads_and_its_reclaim():
    pool = habits(cache_ratio=1.0, reuse=16.0, memory_tasks=1)
    _, outcome = after(pool, pool.warm(4 * GIB, GIB), 1, 4 * GIB, GIB)
    delay = 192 / 256 + 192 / 512
    assert outcome.stalled_tasks == pytest.approx(delay / (1 + delay))
    assert outcome.refaults_per_s == pytest.approx(192 * MIB / (1 + delay))


def test_idle_cache_is_freed_slowly_and_what_is_left_is_used_again():
    pool = habits(cache_ratio=1.0)
    pages, outcome = after(pool, pool.warm(4 * GIB, 8 * GIB), 2, 0, 8 * GIB, GIB)
    assert (pages.stale, outcome.stalled_tasks) == pytest.approx((3 * GIB, 0))
    pages, _ = after(pool, pages, 0.1, 4 * GIB, 8 * GIB)
    assert pages.live == pytest.approx(3 * GIB, rel=0.01)


def test_a_stream_fills_any_limit_without_refaults():
    pool = habits(stream_rate=100 * MIB)
    pages, outcome = after(pool, pool.warm(0, GIB), 20, 0, GIB)
    assert (pages.streamed, outcome.refaults_per_s) == (GIB, 0)
    assert outcome.pressure > 0.1


@pytest.mark.parametrize("seed", range(20))
def test_the_split_by_hindsight_is_the_cheapest_of_all(seed):
    rng = np.random.default_rng(seed)
    curves = (rng.exponential(size=(3, 21)) ** 4).cumsum(axis=1)[:, ::-1]
    bounds = Bounds(20, rng.integers(1, 4, 3), rng.integers(7, 21, 3), 1)
    costs = [lambda limit, curve=curve: curve[int(limit)] for curve in curves]
    splits = product(*map(range, bounds.minimum, bounds.maximum + 1))
    cheapest = min(curves[range(3), split].sum() for split in splits if sum(split) == 20)
    chosen = best_blocks(costs, bounds)
    assert (chosen.sum(), curves[range(3), chosen].sum()) == (20, pytest.approx(cheapest))


def test_a_memory_column_drives_the_model(tmp_path):
    pools = {"a": {"weight": 2, "memory": {}}, "b": {"memory": {}}}
    path = write_scenario(tmp_path, [], pools, simulation={"memory": "8GiB"})
    rows = [(0, "a", 6), (0, "b", 1), (50, "a", 1), (50, "b", 6), (100, "a", 1)]
    lines = "".join(f"{time},{pool},0.5,{gib * GIB}\n" for time, pool, gib in rows)
    (tmp_path / "demand.csv").write_text(f"time,pool,cpu,memory\n{lines}")
    static, senpai, dra = results(
        path, "--policy", "static", "--policy", "senpai", "--policy", "dra"
    )
    # The best fixed split leaves the lighter pool frozen for its half of the run.
    assert static["cost"] == pytest.approx(3.92 / 2, rel=0.02)
    assert dra["waiting"] < static["waiting"] / 20
    assert senpai["transfers_per_second"] > 0
