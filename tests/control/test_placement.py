import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_daemon.backends.interface import Cpu, Host, PoolFacts
from dra_daemon.backends.linux.topology import read_cpus
from dra_daemon.config.schema import Config, CpuLimits, Pool, Reserve
from dra_daemon.config.values import CpuAmount, CpuIds
from dra_daemon.control.placement import Placer
from dra_daemon.errors import PolicyKeyError
from dra_daemon.units import GIB, format_cpu_list
from support.linux_tree import machine, write_sysfs

TWO_SOCKETS = machine(sockets=2, cores=4, threads=2)
CHIPLETS = machine(caches=4, cores=4)
HYBRID = [Cpu(cpu, cpu // 2) for cpu in range(8)] + [Cpu(cpu, cpu) for cpu in range(8, 16)]
NOTHING = frozenset()


def placer(cpus, pools=None, facts=(), reserve=0, cpu_ids=(), strict=True, **keys):
    pools = pools or {"a": Pool(), "b": Pool(), "c": Pool()}
    reserved = Reserve(cpus=CpuAmount(reserve), cpu_ids=CpuIds(cpu_ids))
    host = Host(tuple(cpus), GIB, tuple(facts or map(PoolFacts, pools)))
    return Placer(host, Config(pools, exclusive=True, reserve=reserved, **keys), strict)


def at_least(cpus, **keys):
    return Pool(cpus=CpuLimits(min=CpuAmount(cpus)), **keys)


def lists(placer, placed):
    return [format_cpu_list(cpu for unit in held for cpu in placer.units[unit]) for held in placed]


def split(placer, *counts):
    return placer.place([NOTHING] * len(counts), counts)


def sets(*pools):
    return [frozenset(units) for units in pools]


def test_units_of_a_generated_two_socket_host_are_whole_cores(tmp_path):
    write_sysfs(tmp_path, TWO_SOCKETS)
    p = placer(read_cpus(tmp_path))
    assert p.units == tuple(frozenset({core, core + 8}) for core in range(8))
    assert lists(p, split(p, 2, 4, 2)) == ["4-5,12-13", "0-3,8-11", "6-7,14-15"]


def test_offline_and_isolated_cpus_and_gaps_are_left_out(tmp_path):
    cpus = [Cpu(cpu, cpu, cpu // 64, cpu // 64) for cpu in (0, 1, 2, 3, 64, 65, 66, 67)]
    write_sysfs(tmp_path, cpus, offline={0, 65}, isolated={3})
    assert read_cpus(tmp_path) == (
        Cpu(1, 1, 1, 0),
        Cpu(2, 2, 1, 0),
        Cpu(64, 64, 64, 1),
        Cpu(66, 66, 64, 1),
        Cpu(67, 67, 64, 1),
    )


def test_a_host_that_describes_nothing_is_flat(tmp_path):
    folder = tmp_path / "devices/system/cpu"
    folder.mkdir(parents=True)
    (folder / "online").write_text("0-2\n")
    assert placer(read_cpus(tmp_path)).units == ({0}, {1}, {2})


def test_pools_fill_whole_chiplets(tmp_path):
    write_sysfs(tmp_path, CHIPLETS)
    p = placer(read_cpus(tmp_path))
    assert lists(p, split(p, 3, 8, 5)) == ["13-15", "0-7", "8-12"]


def test_efficiency_cores_move_in_pairs(tmp_path):
    write_sysfs(tmp_path, HYBRID)
    p = placer(read_cpus(tmp_path))
    assert p.units == tuple(frozenset({cpu, cpu + 1}) for cpu in range(0, 16, 2))


def test_a_donor_gives_up_its_most_outlying_core():
    p = placer(CHIPLETS)
    owned = sets({0, 8, 9, 10}, {1, 2, 3, 4, 5, 6, 7}, {11, 12, 13, 14, 15})
    assert p.place(owned, [3, 7, 6])[0] == {8, 9, 10}


def test_among_equals_the_receiver_gets_the_nearest_core():
    p = placer(CHIPLETS)
    owned = sets({2, 3, 4, 5}, {0, 1}, range(6, 16))
    assert p.place(owned, [3, 3, 10])[1] == {0, 1, 3}


def test_two_moves_at_once_each_stay_in_their_cache():
    p = placer(machine(caches=2, cores=4), dict.fromkeys("abcd", Pool()))
    owned = sets({0}, {4}, {5, 6, 7}, {1, 2, 3})
    assert p.place(owned, [2, 2, 2, 2]) == sets({0, 3}, {4, 7}, {5, 6}, {1, 2})


def test_half_a_core_never_counts_towards_a_minimum():
    cpus = [cpu for cpu in machine(cores=4, threads=2) if cpu.id != 4]
    p = placer(cpus, {"a": at_least(2), "b": at_least(2)})
    assert lists(p, split(p, 1, 3))[0] == "1,5"
    assert lists(p, p.place(sets({0, 1}, {2, 3}), [1, 3]))[0] == "1,5"


def test_threads_move_when_asked_and_keep_to_few_cores():
    p = placer(machine(cores=4, threads=2), {"a": Pool(), "b": Pool()}, cpu_unit="thread")
    first = split(p, 4, 4)
    assert lists(p, first) == ["0-1,4-5", "2-3,6-7"]
    assert lists(p, p.place(p.place(first, [3, 5]), [2, 6]))[0] == "0,4"


@pytest.mark.parametrize(("minimum", "cpus_per_unit"), [(4, 2), (5, 1)])
def test_threads_move_when_the_minimums_need_more_cores_than_there_are(minimum, cpus_per_unit):
    pools = {"a": at_least(minimum), "b": Pool(), "c": Pool(), "observed": Pool(cpus=None)}
    assert placer(machine(cores=4, threads=2), pools).cpus_per_unit == cpus_per_unit


def test_reserved_cpus_take_their_cores_with_them():
    assert placer(TWO_SOCKETS, reserve=1).reserved == {0, 8}
    assert placer(TWO_SOCKETS, reserve=1, cpu_ids={15}).reserved == {7, 15}
    assert placer(TWO_SOCKETS, reserve=1, cpu_unit="thread").reserved == {0}
    with_other = [*map(PoolFacts, "abc"), PoolFacts("other")]
    assert placer(TWO_SOCKETS, facts=with_other, reserve=1).reserved == NOTHING


def test_a_pool_keeps_to_its_numa_nodes():
    p = placer(TWO_SOCKETS, {"a": Pool(), "b": Pool(numa_nodes=(0,)), "c": Pool()})
    assert p.unit_caps == (8, 4, 8)
    assert split(p, 4, 3, 1)[1] <= {0, 1, 2, 3}
    owned = sets({2, 3, 4}, {0, 1}, {5, 6, 7})
    assert p.place(owned, [2, 3, 3]) == sets({2, 4}, {0, 1, 3}, {5, 6, 7})
    assert p.place(owned, [3, 3, 2]) == owned


def test_a_third_pool_swaps_a_core_so_that_a_confined_pool_can_grow():
    p = placer(TWO_SOCKETS, {"a": Pool(), "b": Pool(numa_nodes=(0,)), "c": Pool()})
    owned = sets({3}, {0, 1, 2}, {4, 5, 6, 7})
    assert p.place(owned, [1, 4, 3], may_swap=[0, 1, 2]) == sets({7}, {0, 1, 2, 3}, {4, 5, 6})
    assert p.place(owned, [1, 4, 3], may_swap=[1, 2]) == owned


def test_pinned_cpus_stay():
    facts = [PoolFacts("a", pinned_cpus=frozenset({7})), PoolFacts("b"), PoolFacts("c")]
    p = placer(machine(cores=8), facts=facts)
    assert p.place(split(p, 3, 3, 2), [1, 5, 2])[0] == {7}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cpu_ids": {99}}, "reserve.cpu_ids: CPU 99 is absent.*0-15"),
        ({"cpu_ids": range(16)}, "reserve.cpu_ids: this leaves no CPU"),
        ({"pools": {"a": Pool(numa_nodes=(2,))}}, "pools.a.numa_nodes: node 2 has no CPUs.*0-1"),
        ({"pools": dict.fromkeys("ab", at_least(5, numa_nodes=(1,)))}, "8 CPUs.*too few"),
    ],
)
def test_what_cannot_work_is_refused_unless_the_host_changed_under_us(keys, message):
    with pytest.raises(PolicyKeyError, match=message):
        placer(TWO_SOCKETS, **keys)
    relaxed = placer(TWO_SOCKETS, strict=False, **keys)
    assert set(relaxed.unit_caps) == {len(relaxed.units)}


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.sampled_from([TWO_SOCKETS, CHIPLETS, HYBRID]), st.data())
def test_any_run_of_moves_meets_its_counts_and_moves_nothing_else(cpus, data):
    p = placer(cpus, cpu_unit=data.draw(st.sampled_from(["core", "thread"])))
    cuts = st.lists(st.integers(0, len(p.units)), min_size=3, max_size=3).map(sorted)
    owned = [NOTHING] * 3
    for low, middle, high in data.draw(st.lists(cuts, min_size=1, max_size=6)):
        counts = [low, middle - low, high - middle]
        placed = p.place(owned, counts)
        assert list(map(len, placed)) == counts
        assert len(NOTHING.union(*placed)) == high
        for before, after in zip(owned, placed, strict=True):
            assert (
                after is before if len(after) == len(before) else before < after or after < before
            )
        owned = placed
