import os
import resource

import psutil
import pytest

from dra_daemon.backends.interface import IDLE, SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.linux.host import missing_measurements
from dra_daemon.backends.linux.reclaim import safe_limit
from dra_daemon.backends.linux.sampler import Sampler, Target
from dra_daemon.errors import DraError
from dra_daemon.units import GIB, KIB, MIB
from support.linux_tree import LinuxTree, machine, write_files


@pytest.fixture
def tree(tmp_path):
    return LinuxTree(tmp_path)


@pytest.fixture
def watch(tree):
    sampler = Sampler(Roots(tree.mount, tree.proc, tree.sysfs))

    def start(*paths, tops=None):
        targets = [Target(path, tree.folder(path), memory=True) for path in paths]
        cpus = frozenset(cpu.id for cpu in tree.cpus)
        sampler.watch(targets, cpus, 0.0, tops and [tree.folder(top) for top in tops])
        sampler.read_holdings()
        return sampler

    yield start
    sampler.close()


def stall(tree, path, name, seconds):
    text = f"some avg10=0.00 avg60=0.00 avg300=0.00 total={round(seconds * 1e6)}\nfull total=0"
    write_files(tree.folder(path), {name: text})


def hold(tree, path, current, **stat):
    text = "\n".join(f"{key} {value}" for key, value in stat.items())
    write_files(tree.folder(path), {"memory.current": current, "memory.stat": text})


def meminfo(tree, **sizes):
    text = "\n".join(f"{key}:   {size // KIB} kB" for key, size in sizes.items())
    write_files(tree.proc, {"meminfo": text})


def test_waiting_is_the_run_delay_of_a_pools_own_cpus(tree, watch):
    tree.add_cgroup("web", cpus=[0, 1])
    tree.add_cgroup("batch", cpus=[2, 3, 4])
    sampler = watch("web", "batch")
    tree.use_cpu("web", 4)
    for cpu, seconds in {0: 5, 1: 7, 2: 1, 7: 100}.items():
        tree.wait_on_cpu(cpu, seconds)
    reading = sampler.measure(2.0)
    assert reading.busy == pytest.approx([2, 0])
    assert reading.waiting == pytest.approx([6, 0.5])


def test_overlapping_pools_share_waiting_by_use_and_pressure(tree, watch):
    for path in ("light", "heavy", "idle"):
        tree.add_cgroup(path)
    sampler = watch("light", "heavy", "idle")
    for second in (1, 2):
        for path, used, stalled in (("light", 2, 0.1), ("heavy", 6, 1.0)):
            tree.use_cpu(path, used)
            stall(tree, path, "cpu.pressure", stalled * second)
        tree.wait_on_cpu(3, 12)
        waiting = sampler.measure(second).waiting
    assert waiting.sum() == pytest.approx(12)
    # The light pool had a task waiting on a tenth of its eight CPUs.
    assert waiting == pytest.approx([0.8, 11.2, 0], abs=0.05)


@pytest.mark.parametrize("psi", [True, False])
def test_a_hog_in_the_idle_class_does_not_lend_its_queue_to_a_service(tree, watch, psi):
    for path, idle in (("web", 0), ("batch", 1)):
        tree.add_cgroup(path)
        write_files(tree.folder(path), {"cpu.weight": 2000, "cpu.idle": idle})
    sampler = watch("web", "batch")
    assert sampler.holdings.weights == (2000, IDLE)
    for second in (1, 2):
        for path, used, stalled in (("web", 3, 0.02), ("batch", 5, 0.45)):
            tree.use_cpu(path, used)
            stall(tree, path, "cpu.pressure", stalled * second)
            if not psi:
                (tree.folder(path) / "cpu.pressure").write_text("")
        tree.wait_on_cpu(3, 11)
        waiting = sampler.measure(second).waiting
    assert waiting == pytest.approx([0.16 * psi, 11 - 0.16 * psi], abs=0.02)


def test_a_pool_that_gets_no_cpu_at_all_is_seen_to_wait(tree, watch):
    for path in ("web", "batch"):
        tree.add_cgroup(path)
    sampler = watch("web", "batch")
    for second in (1, 2):
        tree.use_cpu("web", 8)
        stall(tree, "web", "cpu.pressure", 0)
        stall(tree, "batch", "cpu.pressure", second)
        reading = sampler.measure(second)
    assert (reading.busy[1], reading.waiting[1]) == (0, 1)


def test_sleep_that_is_booked_as_run_delay_is_not_waiting(tree, watch):
    for path in ("web", "db"):
        tree.add_cgroup(path)
    sampler = watch("web", "db")
    for second in (1, 2):
        for path in ("web", "db"):
            tree.use_cpu(path, 2)
            stall(tree, path, "cpu.pressure", 0.001 * second)
        tree.wait_on_cpu(3, 60)
        assert sampler.measure(second).waiting.sum() < 0.02 or second == 1


def test_a_weight_shows_once_the_cpu_controller_is_on(tree, watch):
    tree.add_cgroup("web", cpus=[0])
    sampler = watch("web")
    assert not sampler.read_holdings()
    write_files(
        tree.folder("web"), {"cgroup.controllers": "cpuset cpu memory io", "cpu.weight": 700}
    )
    assert sampler.read_holdings()
    assert sampler.holdings.weights == (700,)


def test_other_leaves_out_the_pools_nested_in_it(tree, watch):
    for path in ("system.slice", "system.slice/db.service", "user.slice"):
        tree.add_cgroup(path)
    sampler = watch("system.slice/db.service", tops=["system.slice", "user.slice"])
    for path, seconds in {
        "system.slice": 3,
        "system.slice/db.service": 2,
        "user.slice": 0.5,
    }.items():
        tree.use_cpu(path, seconds)
    assert sampler.measure(1.0).busy == pytest.approx([2, 1.5])


@pytest.mark.parametrize("psi", [True, False])
def test_a_saturated_pool_still_waits_without_schedstat(tree, watch, psi):
    write_files(tree.proc, {"schedstat": ""})
    tree.add_cgroup("web", cpus=[0, 1])
    tree.add_cgroup("batch", cpus=[2, 3])
    sampler = watch("web", "batch")
    for second in (1, 2):
        for path, used, stalled in (("web", 2, 0.5), ("batch", 1, 0)):
            tree.use_cpu(path, used)
            stall(tree, path, "cpu.pressure", stalled * second)
            if not psi:
                (tree.folder(path) / "cpu.pressure").write_text("")
        waiting = sampler.measure(second).waiting
    assert waiting == pytest.approx([1, 0])


def test_missing_measurements_are_named(tree):
    tree.add_cgroup("web")
    roots = Roots(tree.mount, tree.proc, tree.sysfs)
    assert missing_measurements(roots, tree.folder("web")) == ()
    (tree.proc / "schedstat").unlink()
    (tree.folder("web") / "cpu.pressure").unlink()
    schedstat, psi = missing_measurements(roots, tree.folder("web"))
    assert "CONFIG_SCHEDSTATS" in schedstat
    assert "psi=1" in psi


def test_nothing_is_learned_from_a_cgroup_that_vanished_or_is_new(tree, watch):
    tree.add_cgroup("web", cpus=[0], anon_bytes=GIB)
    sampler = watch("web")
    tree.use_cpu("web", 50)
    sampler.measure(1.0)
    (tree.folder("web") / "cpu.stat").write_text("")  # A removed cgroup's files stop reading.
    tree.remove_cgroup("web")
    tree.wait_on_cpu(0, 1)
    gone = sampler.measure(2.0)
    assert sampler.vanished
    assert (gone.measured[0], gone.waiting[0], gone.memory.used_bytes[0]) == (False, 0, 0)
    tree.add_cgroup("web", cpus=[0], anon_bytes=MIB)
    tree.use_cpu("web", 0.5)
    assert not sampler.measure(3.0).measured[0]
    assert not sampler.vanished
    tree.use_cpu("web", 0.25)
    back = sampler.measure(4.0)
    assert (back.measured[0], back.busy[0], back.memory.used_bytes[0]) == (True, 0.25, MIB)


def test_cpus_that_come_and_go_bring_no_false_waiting(tree, watch):
    tree.add_cgroup("web")
    tree.wait_on_cpu(7, 1000)
    sampler = watch("web")
    lines = (tree.proc / "schedstat").read_text().splitlines()
    for second, shown in enumerate((lines[:-1], lines[:-1], lines, lines), 1):
        write_files(tree.proc, {"schedstat": "\n".join(shown)})
        assert sampler.measure(second).waiting[0] == 0


def test_holdings_are_inherited_and_stay_one_object_until_they_change(tree, watch):
    tree.add_cgroup("outer", cpus=[2, 3])
    tree.add_cgroup("outer/web", memory_high=GIB)
    (tree.folder("outer/web") / "cpuset.cpus.effective").unlink()
    sampler = watch("outer/web")
    first = sampler.holdings
    assert (first.cpus, first.memory_limit_bytes) == (({2, 3},), (GIB,))
    assert not sampler.read_holdings()
    assert sampler.holdings is first
    write_files(tree.folder("outer/web"), {"memory.high": "max"})
    assert sampler.read_holdings()
    assert sampler.holdings.cpus == first.cpus
    assert sampler.holdings.memory_limit_bytes == (None,)


@pytest.mark.parametrize(
    ("swap_free", "swap_max", "swappiness", "unreclaimable"),
    [(0, "max", 60, 600), (GIB, "max", 60, 100), (200 * MIB, "max", 60, 400),
     (GIB, 0, 60, 600), (GIB, "max", 0, 600)],
)  # fmt: skip
def test_memory_figures(tree, watch, swap_free, swap_max, swappiness, unreclaimable):
    tree.add_cgroup("outer")
    tree.add_cgroup("outer/db")
    write_files(tree.folder("outer"), {"memory.swap.max": swap_max, "memory.swap.current": 0})
    write_files(tree.proc, {"sys/vm/swappiness": swappiness})
    meminfo(tree, MemTotal=4000 * MIB, MemAvailable=2000 * MIB, SwapFree=swap_free, Hugetlb=GIB)
    sizes = {"inactive_anon": 300, "active_anon": 200, "inactive_file": 250, "active_file": 150}
    # `file` counts 200 MiB of tmpfs too, which is on the anonymous lists.
    hold(tree, "outer/db", 1000 * MIB, file=600 * MIB, **{k: v * MIB for k, v in sizes.items()})
    memory = watch("outer/db").measure(1.0).memory
    assert memory.working_set_bytes[0] == 750 * MIB
    assert memory.unreclaimable_bytes[0] == pytest.approx(unreclaimable * MIB)
    assert memory.unmanaged_bytes == (4000 - 1024 - 2000 - 600) * MIB


def test_a_heap_that_thrashes_in_swap_counts_as_unreclaimable(tree, watch):
    tree.add_cgroup("db")
    meminfo(tree, MemTotal=4 * GIB, MemAvailable=2 * GIB, SwapFree=4 * GIB)
    hold(tree, "db", GIB, active_anon=GIB, workingset_refault_anon=5)
    sampler = watch("db")
    assert sampler.measure(1.0).memory.unreclaimable_bytes[0] == 0
    hold(tree, "db", GIB, active_anon=GIB, workingset_refault_anon=900)
    stall(tree, "db", "memory.pressure", 0.5)
    for time_s, expected in ((2.0, GIB), (300.0, GIB), (700.0, 0)):
        assert sampler.measure(time_s).memory.unreclaimable_bytes[0] == expected


def test_a_thrashing_pool_shows_although_its_use_stands_still(tree, watch):
    tree.add_cgroup("db")
    hold(tree, "db", GIB, inactive_file=GIB, workingset_refault_file=500)
    sampler = watch("db")
    assert sampler.measure(1.0).memory.refault_bytes_per_s[0] == 0
    hold(tree, "db", GIB, inactive_file=GIB, workingset_refault_file=600)
    stall(tree, "db", "memory.pressure", 0.1)
    memory = sampler.measure(1.5).memory
    assert memory.waiting[0] == pytest.approx(0.2)
    assert memory.refault_bytes_per_s[0] == pytest.approx(200 * os.sysconf("SC_PAGE_SIZE"))


def test_memory_stays_one_object_until_a_pool_or_the_host_moves(tree, watch):
    tree.add_cgroup("db", anon_bytes=GIB)
    write_files(tree.proc, {"pressure/memory": "some total=0"})
    meminfo(tree, MemTotal=4 * GIB, MemAvailable=2 * GIB)
    sampler = watch("db")
    sampler.measure(1.0)
    first = sampler.measure(2.0).memory
    hold(tree, "db", GIB + 600 * KIB)
    assert sampler.measure(2.1).memory is first
    hold(tree, "db", GIB + 1200 * KIB)
    assert sampler.measure(2.2).memory.unreclaimable_bytes[0] == GIB + 1200 * KIB
    meminfo(tree, MemTotal=4 * GIB, MemAvailable=GIB)
    assert sampler.measure(2.3).memory.unmanaged_bytes == 2 * GIB - 1200 * KIB


def test_a_pool_over_its_limit_counts_as_stalled_without_psi(tree, watch):
    for path, used in (("frozen", GIB + MIB), ("fine", GIB - MIB)):
        tree.add_cgroup(path, memory_high=GIB, anon_bytes=used)
        (tree.folder(path) / "memory.pressure").unlink()
    assert watch("frozen", "fine").measure(1.0).memory.waiting.tolist() == [1, 0]


def test_a_limit_never_lands_below_what_cannot_be_freed(tree):
    tree.add_cgroup("db", memory_high=2 * GIB, anon_bytes=GIB, cache_bytes=8 * MIB)
    folder = tree.folder("db")
    for write in (SetMemoryLimit("db", GIB - MIB), ShrinkMemory("db", GIB // 2)):
        with pytest.raises(DraError, match="limit stays"):
            safe_limit(folder, write)
    assert safe_limit(folder, ShrinkMemory("db", GIB + 6 * MIB)) == GIB + 6 * MIB
    hold(tree, "db", GIB, inactive_file=GIB)
    assert safe_limit(folder, ShrinkMemory("db", GIB // 2)) == GIB
    write_files(folder, {"memory.high": MIB})
    assert safe_limit(folder, SetMemoryLimit("db", 2 * MIB)) == 2 * MIB


def test_many_pools_outgrow_the_usual_descriptor_limit_and_leak_nothing(tmp_path):
    tree = LinuxTree(tmp_path, machine(cores=4))
    names = [f"pool{number}" for number in range(300)]
    for name in names:
        tree.add_cgroup(name, anon_bytes=MIB)
    limits, open_before = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    sampler = Sampler(Roots(tree.mount, tree.proc, tree.sysfs))
    try:
        targets = [Target(name, tree.folder(name), memory=True) for name in names]
        sampler.watch(targets, frozenset(range(4)), 0.0)
        sampler.read_holdings()
        assert sampler.measure(1.0).memory.used_bytes.tolist() == [MIB] * len(names)
    finally:
        sampler.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert psutil.Process().num_fds() == open_before
