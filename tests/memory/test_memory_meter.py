"""What the kernel's files are taken to mean."""

import math

import pytest

from dra_daemon.backends.linux.memory import PAGE_BYTES, MemoryGauge, MemoryMeter, host_memory_bytes
from dra_daemon.units import GIB, KIB, MIB
from support.linux_tree import LinuxTree, write_files

PAGES_PER_MIB = MIB // PAGE_BYTES


class Pool:
    """The cgroup /outer/db, measured every 10 s."""

    def __init__(self, tree):
        self.tree, self.time_s = tree, 0.0
        self.folder, self.outer = tree.folder("outer/db"), tree.folder("outer")
        tree.add_cgroup("outer")
        tree.add_cgroup("outer/db")
        self.meter = MemoryMeter(tree.proc, tree.sysfs)
        self.gauge = MemoryGauge([self.folder, self.outer])

    def meminfo(self, sizes):
        lines = (f"{key}: {size // KIB} kB" for key, size in sizes.items())
        write_files(self.tree.proc, {"meminfo": "\n".join(lines)})

    def measure(self, used, **stat):
        lines = (f"{key} {value}" for key, value in stat.items())
        write_files(self.folder, {"memory.current": used, "memory.stat": "\n".join(lines)})
        self.time_s += 10
        self.meter.host()
        return self.meter.measure({0: self.gauge}, [None], self.time_s, 10.0)[0]


@pytest.fixture
def pool(tmp_path):
    pool = Pool(LinuxTree(tmp_path))
    yield pool
    pool.gauge.close()
    pool.meter.close()


@pytest.mark.parametrize(
    ("own", "outer", "kept"),
    [
        ({"memory.min": 0, "memory.low": 0}, {}, 100),
        ({"memory.min": 400 * MIB}, {}, 400),
        ({"memory.min": 200 * MIB, "memory.low": 300 * MIB}, {}, 300),
        ({"memory.low": 8 * GIB}, {}, 600),
        ({"memory.low": "max"}, {}, 600),
        ({}, {"memory.low": 500 * MIB, "memory.current": 1000 * MIB}, 300),
    ],
)
def test_memory_that_an_administrator_protects_is_not_for_reclaim(pool, own, outer, kept):
    write_files(pool.folder, own)
    write_files(pool.outer, outer)
    memory = pool.measure(600 * MIB, inactive_file=500 * MIB)
    assert memory.unreclaimable_bytes[0] == pytest.approx(kept * MIB)


@pytest.mark.parametrize("charged", [False, True])
def test_huge_pages_count_once(pool, charged):
    options = "rw,nsdelegate" + ",memory_hugetlb_accounting" * charged
    write_files(pool.tree.proc, {"self/mounts": f"cgroup2 /sys/fs/cgroup cgroup2 {options} 0 0"})
    pool.meminfo({"MemTotal": 64 * GIB, "MemAvailable": 26 * GIB, "Hugetlb": 32 * GIB})
    memory = pool.measure(2 * GIB + 32 * GIB * charged)
    host_bytes = host_memory_bytes(pool.tree.proc)
    assert pool.meter.host().total_bytes == host_bytes
    assert memory.unmanaged_bytes == 4 * GIB
    assert host_bytes - memory.unmanaged_bytes - memory.unreclaimable_bytes[0] == 26 * GIB


@pytest.mark.parametrize(("free_swap", "swappable"), [(0, 0), (300, 300), (4000, 1000)])
def test_unlisted_heaps_can_swap_as_far_as_there_is_room(pool, free_swap, swappable):
    sizes = {"MemTotal": 2000, "MemAvailable": 300, "Active(anon)": 400, "Inactive(anon)": 1100}
    pool.meminfo({key: mib * MIB for key, mib in (sizes | {"SwapFree": free_swap}).items()})
    memory = pool.measure(500 * MIB, active_anon=500 * MIB)
    assert memory.unmanaged_bytes == 1200 * MIB
    assert memory.unmanaged_swappable_bytes == swappable * MIB


def test_under_mglru_cache_is_in_use_until_it_is_replaced_unmissed(pool):
    def working_set(evicted, refaulted, cache=400):
        pages = {"pgsteal": evicted, "workingset_refault_file": refaulted}
        pages = {key: mib * PAGES_PER_MIB for key, mib in pages.items()}
        memory = pool.measure((16 + cache) * MIB, inactive_file=cache * MIB, **pages)
        return memory.working_set_bytes[0] / MIB

    write_files(pool.tree.sysfs, {"kernel/mm/lru_gen/enabled": "0x0007"})
    assert working_set(9000, 0) == 416
    assert working_set(9100, 0, cache=300) == 316
    assert working_set(9100, 100) == 416
    assert working_set(9200, 100) == 316
    assert working_set(9250, 100, cache=350) == 316
    assert working_set(20_000, 100) == 16
    assert working_set(20_400, 500) == 416
    write_files(pool.tree.sysfs, {"kernel/mm/lru_gen/enabled": "0x0000"})
    assert working_set(20_400, 500) == 16


@pytest.mark.parametrize("psi", [False, True])
def test_refaults_count_as_stall_where_psi_shows_none(pool, psi):
    if not psi:
        (pool.folder / "memory.pressure").unlink()
    assert pool.measure(GIB, inactive_file=GIB, workingset_refault_file=7).waiting[0] == 0
    refaults = 7 + 2560 * PAGES_PER_MIB
    memory = pool.measure(GIB, inactive_file=GIB, workingset_refault_file=refaults)
    assert memory.waiting[0] == pytest.approx(1 - math.exp(-0.5))


def test_a_heap_that_swaps_back_in_is_known_to_be_hot_without_psi(pool):
    (pool.folder / "memory.pressure").unlink()
    pool.meminfo({"MemTotal": 4 * GIB, "MemAvailable": 2 * GIB, "SwapFree": 4 * GIB})
    for swapped_in, unreclaimable in ((0, 0), (1, 0), (200, GIB)):
        pages = swapped_in * PAGES_PER_MIB
        memory = pool.measure(GIB, active_anon=GIB, workingset_refault_anon=pages)
        assert memory.unreclaimable_bytes[0] == unreclaimable
