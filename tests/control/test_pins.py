"""A pin is either met or refused, never accepted and then ignored."""

import pytest

from dra_daemon.backends.interface import Host, PoolFacts
from dra_daemon.control.limits import Limits, check_overrides
from dra_daemon.control.overrides import Overrides, Pin
from dra_daemon.errors import DraError
from dra_daemon.units import GIB
from support.linux_tree import machine as topology
from support.machine import Machine, policy_file

POOLS = """
pools:
  web: {unit: web.slice, memory: {}}
  batch: {unit: batch.slice, memory: {}}
"""
WEB = PoolFacts("web", min_cpus=2, max_cpus=5, memory_ceiling_bytes=4 * GIB)
HOST = Host(tuple(topology(sockets=2)), 16 * GIB, (WEB, PoolFacts("batch"), PoolFacts("other")))


@pytest.mark.parametrize(
    ("pool", "met", "refused", "cause"),
    [
        ("web", Pin(cpus=5), Pin(cpus=6), "at most 5 CPUs"),
        ("web", Pin(cpus=2), Pin(cpus=1), "at least 2 CPUs"),
        ("web", Pin(memory_bytes=4 * GIB), Pin(memory_bytes=5 * GIB), "limit web to 4GiB"),
        ("batch", Pin(cpus=4), Pin(cpus=5), "numa_nodes have 4 CPUs"),
        ("other", Pin(cpus=2), Pin(memory_bytes=GIB), "pin only --cpus"),
    ],
)
def test_a_pin_stays_within_what_the_host_allows(tmp_path, pool, met, refused, cause):
    config = policy_file(tmp_path, POOLS.replace("batch.slice", "batch.slice, numa_nodes: [1]"))
    check_overrides(Overrides(pins={pool: met}), Overrides(), config, HOST)
    with pytest.raises(DraError, match=cause):
        check_overrides(Overrides(pins={pool: refused}), Overrides(), config, HOST)


def test_a_stored_pin_yields_to_the_hosts_maximum(tmp_path):
    bounds = Limits.resolve(policy_file(tmp_path, POOLS), HOST, {"web": Pin(cpus=6)}).cpu
    assert (bounds.minimum[0], bounds.maximum[0]) == (5, 5)


def test_a_memory_pin_that_would_freeze_the_pool_is_refused(start):
    machine = Machine.unsplit(["web", "batch", "other"])
    machine.groups["web"].anonymous = machine.groups["web"].wanted_anonymous = 3 * GIB
    daemon = start(machine, POOLS)
    daemon.run(3)
    with pytest.raises(DraError, match="web holds 3GiB"):
        daemon.loop.override(Overrides(pins={"web": Pin(memory_bytes=2 * GIB)}))
    daemon.loop.override(Overrides(pins={"web": Pin(memory_bytes=4 * GIB)}))
    daemon.run(5)
    assert machine.groups["web"].limit == 4 * GIB


def test_a_stopped_pool_can_be_pinned_for_when_it_starts(start):
    machine = Machine.unsplit(["web", "batch", "other"])
    machine.groups["batch"].present = False
    machine.groups["web"].threads = 12
    daemon = start(machine, POOLS)
    daemon.run(2)
    with pytest.raises(DraError, match="this host has 8"):
        daemon.loop.override(Overrides(pins={"batch": Pin(cpus=7)}))
    daemon.loop.override(Overrides(paused=frozenset({"batch"})))
    daemon.loop.override(Overrides(pins={"batch": Pin(cpus=4)}))
    machine.groups["batch"].present = machine.changed = True
    daemon.run(3)
    assert machine.counts() == {"web": 3, "batch": 4, "other": 1}
