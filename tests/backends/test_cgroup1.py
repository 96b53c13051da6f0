"""Counters and the soft limit, on plain files: the guest's kernel may ignore that limit."""

from contextlib import closing

import pytest

from dra_daemon.backends.cgroup1 import Cgroup1Backend
from dra_daemon.backends.cgroup1.sampler import Sampler1
from dra_daemon.backends.interface import SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.linux.memory import PAGE_BYTES
from dra_daemon.backends.linux.sampler import Target
from dra_daemon.config.schema import Config, MemoryLimits, Pool
from dra_daemon.units import GIB, MIB
from support.contract_test import apply
from support.linux_tree import LinuxTree, write_files

NO_LIMIT = 9223372036854771712


def test_the_soft_limit_moves_above_what_is_resident_and_is_restored(tmp_path):
    tree, mount = LinuxTree(tmp_path), tmp_path / "v1"
    write_files(tree.proc, {"self/mounts": f"cgroup {mount} cgroup rw,cpuset,cpuacct,memory 0 0"})
    write_files(mount, {"cpuset.effective_cpus": "0-7"})
    files = {
        "cpuset.cpus": "0-7",
        "cpuset.effective_cpus": "0-7",
        "cpuacct.usage": 0,
        "memory.usage_in_bytes": 300 * MIB,
        "memory.soft_limit_in_bytes": NO_LIMIT,
        "memory.stat": f"hierarchical_memory_limit {GIB}\ntotal_inactive_file {200 * MIB}",
    }
    write_files(mount / "web", files)
    soft_limit = mount / "web/memory.soft_limit_in_bytes"
    roots = Roots(proc=tree.proc, sysfs=tree.sysfs)
    with closing(Cgroup1Backend(tmp_path / "state", roots)) as backend:
        host = backend.attach(Config({"web": Pool(cgroup="/web", memory=MemoryLimits())}))
        assert host.pools[0].memory_ceiling_bytes == GIB
        assert backend.sample().memory.working_set_bytes == [100 * MIB]
        holdings, failures = apply(backend, shrinks=(ShrinkMemory("web", 128 * MIB),))
        assert (holdings.memory_limit_bytes, failures) == ((128 * MIB,), [])
        assert apply(backend, SetMemoryLimit("web", 64 * MIB))[1]
        assert int(soft_limit.read_text()) == 128 * MIB
        backend.restore()
    assert int(soft_limit.read_text()) == NO_LIMIT


def test_a_pool_is_measured_across_three_hierarchies_and_no_heap_counts_as_swappable(tmp_path):
    tree = LinuxTree(tmp_path)
    mounts = {name: tmp_path / name for name in ("cpuset", "cpuacct", "memory")}
    write_files(tree.proc, {"meminfo": "MemTotal: 4194304 kB\nSwapFree: 4194304 kB"})
    write_files(mounts["cpuset"], {"web/cpuset.effective_cpus": "2-3"})

    def count(used_s, refaults):
        stat = f"active_anon {GIB}\ntotal_active_file {MIB}\ntotal_pgmajfault {refaults}"
        write_files(mounts["cpuacct"], {"web/cpuacct.usage": used_s * 10**9})
        write_files(mounts["memory"] / "web", {"memory.usage_in_bytes": GIB, "memory.stat": stat})

    count(100, 50)
    with closing(Sampler1(Roots(mounts["cpuset"], tree.proc, tree.sysfs), mounts)) as sampler:
        sampler.watch([Target("web", mounts["cpuset"] / "web", True)], frozenset(range(8)), 0.0)
        sampler.read_holdings()
        assert sampler.holdings.cpus == ({2, 3},)
        sampler.measure(1.0)
        count(103, 70)
        reading = sampler.measure(3.0)
        assert reading.busy == pytest.approx([1.5])
        assert reading.memory.refault_bytes_per_s == pytest.approx([10 * PAGE_BYTES])
        assert reading.memory.unreclaimable_bytes == [GIB - MIB]
        count(1, 0)
        assert not sampler.measure(4.0).measured[0]
