"""The installed service on two sockets of two cores of two threads, each socket a NUMA node."""

import os

import pytest

from dra_daemon.backends.interface import Cpu
from dra_daemon.backends.linux.topology import read_cpus
from support.guest import cpus, disjoint, sh, spin, until
from support.guest_stages import busybox_root

CORES = [{0, 1}, {2, 3}, {4, 5}, {6, 7}]
POOLS = {"web": {"unit": "web.slice"}, "batch": {"unit": "batch.slice"}}
SLICES = ("web.slice", "batch.slice", "system.slice")
PODMAN = "podman --storage-driver vfs --events-backend none"


def whole_cores(own):
    return all(core <= own or core.isdisjoint(own) for core in CORES)


def test_the_kernels_topology_is_read():
    assert read_cpus() == tuple(Cpu(n, n // 2 * 2, n // 4 * 4, n // 4) for n in range(8))


def test_load_moves_whole_cores_within_a_pools_node(guest):
    guest.slices(*SLICES[:2])
    pools = POOLS | {"web": {"unit": "web.slice", "numa_nodes": [1]}}
    guest.start_dra({"exclusive": True, "pools": pools})
    until(lambda: disjoint(*SLICES))
    for busy in SLICES[:2]:
        job = guest.burn(busy, 4)

        def drawn(busy=busy):
            web, batch, other = map(cpus, SLICES)
            assert all(map(whole_cores, (web, batch, other)))
            assert web <= {4, 5, 6, 7}
            return len(cpus(busy)) == 4 and disjoint(*SLICES)

        until(drawn, 60)
        guest.stop(job)


@pytest.mark.slow
def test_a_podman_container_follows_its_slice_across_restarts(guest, tmp_path):
    sh(f"tar -C {busybox_root(tmp_path / 'root')} -c . | {PODMAN} import - box")
    guest.slices(*SLICES[:2])
    guest.start_dra({"exclusive": True, "pools": POOLS})
    options = "--name box --network none --cgroup-parent web.slice"
    sh(f"{PODMAN} run -d {options} box sh -c '{spin(4)}'")
    seen = set()
    try:
        for _ in range(2):
            pid = int(sh(f"{PODMAN} inspect -f '{{{{.State.Pid}}}}' box"))
            assert pid not in seen
            seen.add(pid)
            for size, rival in ((4, 0), (2, 16)):
                job = rival and guest.burn("batch.slice", rival)
                until(
                    lambda p=pid, n=size: len(os.sched_getaffinity(p)) == n and disjoint(*SLICES),
                    90,
                )
                assert os.sched_getaffinity(pid) == cpus("web.slice")
                if job:
                    guest.stop(job)
            sh(f"{PODMAN} restart -t 0 box")
    finally:
        sh(f"{PODMAN} rm -f -t 0 box")
