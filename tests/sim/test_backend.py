"""Wake-ups, faults and restoring, on the virtual clock."""

import pytest

from dra_daemon.backends.interface import Change, SetCpus, Wake
from dra_daemon.config.load import load
from dra_sim.backend import Fault, SimulatedBackend
from support.scenarios import write_scenario

ROWS = [(0, "a", 1), (0, "b", 1), (2, "a", 3), (2.2, "b", 3), (10, "a", 0)]
SHRINK, GROW = SetCpus("b", frozenset({3})), SetCpus("a", frozenset({0, 1, 2}))


@pytest.fixture
def config(tmp_path):
    return load(write_scenario(tmp_path, ROWS, {"a": {}, "b": {}})).config


def attached(config, **hooks):
    backend = SimulatedBackend(config.state_dir, **hooks)
    backend.attach(config)
    return backend


def sizes(backend):
    return [len(cpus) for cpus in backend.sample().holdings.cpus]


def test_pressure_wakes_at_most_twice_a_second_for_each_pool(config):
    backend = attached(config)
    wakes = [(backend.wait(3.0, True, False), backend.now_s()) for _ in range(5)]
    assert wakes == [*((Wake.PRESSURE, time) for time in (2.1, 2.3, 2.6, 2.8)), (Wake.TIMER, 3.0)]


def test_without_a_watch_only_the_timer_an_interrupt_or_the_end_wakes(config):
    backend = attached(config)
    assert (backend.wait(4.0, False, False), backend.now_s()) == (Wake.TIMER, 4.0)
    backend.at(4.5, backend.interrupt)
    assert (backend.wait(9.0, False, False), backend.now_s()) == (Wake.INTERRUPT, 4.5)
    assert (backend.wait(99.0, False, False), backend.now_s()) == (Wake.END, 10.0)


def test_a_refused_write_drops_the_rest_of_its_change(config):
    backend = attached(
        config, faults=lambda write: Fault(refusal="busy") if write == SHRINK else None
    )
    backend.submit(Change((SHRINK, GROW)))
    assert backend.wait(1.0, False, False) is Wake.CHANGE
    sample = backend.sample()
    assert [(failure.write, failure.cause) for failure in sample.failures] == [(SHRINK, "busy")]
    assert sizes(backend) == [2, 2]


def test_later_writes_wait_behind_a_delayed_one(config):
    backend = attached(config, faults=lambda write: Fault(delay_s=0.5) if write == SHRINK else None)
    backend.submit(Change((SHRINK,)))
    backend.submit(Change((GROW,)))
    backend.wait(0.4, False, False)
    assert (backend.sample().writing, sizes(backend)) == (True, [2, 2])
    backend.wait(0.5, False, False)
    assert (backend.sample().writing, sizes(backend)) == (False, [3, 1])


def test_a_half_applied_write_shows_and_is_restored(config):
    half, seen = SetCpus("a", frozenset({0})), []
    backend = attached(config, faults=lambda _: Fault(0, "lost", half), on_write=seen.append)
    first = backend.holdings
    backend.submit(Change((GROW,)))
    assert [holdings.cpus[0] for holdings in seen] == [half.cpus]
    backend.restore(keep_cpus=True)
    assert sizes(backend) == [1, 2]
    backend.restore()
    assert backend.holdings == first


def test_a_pool_vanishes_and_comes_back_unconfined(config):
    backend = attached(config)
    backend.at(0.5, lambda: backend.vanish("a"))
    assert backend.wait(1.0, False, False) is Wake.CHANGE
    sample = backend.sample()
    assert (sample.host_changed, sample.measured.tolist()) == (True, [False, True])
    assert [pool.name for pool in backend.attach(config).pools] == ["b"]
    backend.reappear("a")
    backend.attach(config)
    assert sizes(backend) == [4, 2]


def test_holdings_are_one_object_until_a_write(config):
    backend = attached(config)
    first = backend.sample().holdings
    backend.wait(1.0, False, False)
    assert backend.sample().holdings is first
