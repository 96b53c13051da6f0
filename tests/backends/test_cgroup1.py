"""The soft limit, on plain files: the guest's kernel may be one of those that ignore it."""

from contextlib import closing

from dra_daemon.backends.cgroup1 import Cgroup1Backend
from dra_daemon.backends.interface import SetMemoryLimit, ShrinkMemory
from dra_daemon.backends.linux.files import Roots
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
