"""One look, natively, on a generated cgroup tree with CPUs and memory managed.

The loop runs on the real cgroup2 backend. Only the wait is replaced: a second passes at once,
in which the tree's counters advance. Plain files read faster than the kernel's.
"""

import json
import os
import time
from unittest.mock import patch

import numpy as np
from speed_rows import amount, show

from dra_daemon.backends.cgroup2 import Cgroup2Backend
from dra_daemon.backends.interface import Wake
from dra_daemon.backends.linux.files import Roots
from dra_daemon.config.load import load
from dra_daemon.control.loop import Loop
from dra_daemon.units import GIB, MIB
from support.linux_tree import LinuxTree, machine, write_files

SIZES = ((3, 16, 0.3), (32, 128, 1.0), (256, 1024, 8.0))
"""Pools, CPUs, and the most that a look may take in milliseconds."""
WARMUP_LOOKS, LOOKS = 10, 60
BARE_FILES = ("cpu.stat", "cpu.pressure", "memory.current", "memory.pressure")


class SteppedBackend(Cgroup2Backend):
    """`demand` gives each pool's busy CPUs for the next step."""

    def __init__(self, state_dir, tree, demand):
        super().__init__(state_dir, Roots(tree.mount, tree.proc, tree.sysfs))
        self._tree, self._demand = tree, demand
        self.clock_s, self.times_s, self._woke_s = 0.0, [], None

    def wait(self, deadline_s, on_cpu_pressure, on_memory_pressure):
        if self._woke_s:
            self.times_s.append(time.thread_time() - self._woke_s)
        if len(self.times_s) == WARMUP_LOOKS + LOOKS:
            return Wake.END
        self._worker.finish(lambda: None)
        for pool, busy in enumerate(self._demand()):
            self._tree.use_cpu(f"p{pool}", busy * (deadline_s - self.clock_s))
        self.clock_s, self._woke_s = deadline_s, time.thread_time()
        return Wake.TIMER


def generate(folder, pools, cpus):
    tree = LinuxTree(folder, machine(sockets=2, cores=cpus // 2), memory_bytes=pools * 4 * GIB)
    write_files(tree.proc, {"pressure/memory": "some avg10=0.00 avg60=0.00 avg300=0.00 total=0"})
    for pool in range(pools):
        own = range(4 * pool, 4 * pool + 4)
        tree.add_cgroup(f"p{pool}", own, anon_bytes=GIB, cache_bytes=300 * MIB)
    entries = {
        f"p{n}": {"cgroup": f"p{n}", "weight": 1 + n % 4, "memory": {}} for n in range(pools)
    }
    policy = {"backend": "cgroup2", "exclusive": True, "reserve": {"cpus": 0}, "pools": entries}
    policy |= {"state_dir": "state", "runtime_dir": "run"}
    (folder / "dra.yaml").write_text(json.dumps(policy))
    return tree, folder / "dra.yaml"


def look_ms(tree, config, demand):
    """The mean, so that work done only now and then counts."""
    state_dir = tree.mount.parent / "state"
    state_dir.mkdir(exist_ok=True)
    backend = SteppedBackend(state_dir, tree, demand)
    with patch("time.monotonic", lambda: backend.clock_s):
        loop = Loop(backend, load(config).config)
        loop.run()
    assert loop.last.sample.measured.all() and not loop.status().fallback
    backend.close()
    return np.mean(backend.times_s[WARMUP_LOOKS:]) * 1e3


def bare_ms(tree, pools):
    """Four reads a pool and /proc/schedstat, parsed into arrays and averaged."""
    paths = [tree.folder(f"p{pool}") / name for pool in range(pools) for name in BARE_FILES]
    files = [os.open(path, os.O_RDONLY) for path in paths]
    schedstat = os.open(tree.proc / "schedstat", os.O_RDONLY)
    last = mean = spent_s = 0
    for _ in range(LOOKS):
        for pool in range(pools):
            tree.use_cpu(f"p{pool}", 1)  # As before a look: it leaves the CPU's caches as cold.
        began_s = time.thread_time()
        numbers = [int(os.pread(file, 256, 0).split()[-1].rpartition(b"=")[2]) for file in files]
        lines = os.pread(schedstat, MIB, 0).splitlines()[2:]
        totals = np.array(numbers + [int(line.split()[8]) for line in lines])
        last, mean = totals, 0.9 * mean + 0.1 * (totals - last)
        spent_s += time.thread_time() - began_s
    for file in (*files, schedstat):
        os.close(file)
    return spent_s / LOOKS * 1e3


def looks(folder):
    rng = np.random.default_rng(0)
    for pools, cpus, most_ms in SIZES:
        tree, config = generate(folder / str(pools), pools, cpus)
        reference = f"bare reads: {amount(bare_ms(tree, pools), 'ms')}"
        for load_name, low, high in (("calm", 0.01, 0.1), ("changing", 0.5, 3.5)):
            took_ms = look_ms(tree, config, lambda: rng.uniform(low, high, pools))  # noqa: B023
            what = f"One look, {pools} {load_name} pools on {cpus} CPUs"
            show(what, took_ms, "ms", most_ms, reference)
