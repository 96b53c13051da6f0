"""The paper's workload: per pool, one queue of jobs for CPUs and one for memory blocks.

A policy sees, and is charged for, the queues as they stand at the end of each step: eq. 9's B(t+1).
"""

import math

import numpy as np

from dra_daemon.arrays import Counts, Floats
from dra_daemon.config.schema import Config
from dra_daemon.config.slots import SlotJobs
from dra_daemon.errors import PolicyKeyError
from dra_sim.layout import simulation_of
from dra_sim.paper.jobs import VARIABILITY, SlotQueue, arrival_times_s, lengths_s
from dra_sim.paper.queueing import Stream, best_counts
from dra_sim.workload import (
    UNCONFINED_CPUS,
    Bounds,
    Grant,
    MemoryLevels,
    Prices,
    Split,
    Stretch,
    Watch,
    WorkloadModel,
)


class SlotModel(WorkloadModel):
    slots = True

    def __init__(self, config: Config, seed: int) -> None:
        simulation = simulation_of(config)
        if not simulation.duration or simulation.trace:
            problem = "`slots` workloads need a length, such as `duration: 1h`, and take no trace"
            raise PolicyKeyError(("simulation",), problem)
        self.pools = tuple(config.pools)
        self.step_s = min(float(config.interval), 1.0)
        self.steps = round(simulation.duration / self.step_s)
        self._jobs = [_jobs_of(config, name) for name in self.pools]
        self._block_bytes = config.memory_block if simulation.memory else None
        kinds = [(jobs, jobs.cpu_rate) for jobs in self._jobs]
        kinds += [(jobs, jobs.memory_rate) for jobs in self._jobs]
        self._queues = [
            SlotQueue(
                arrival_times_s(rate, np.random.default_rng([seed, number, 0])),
                lengths_s(jobs, np.random.default_rng([seed, number, 1])),
                jobs.downtime,
            )
            for number, (jobs, rate) in enumerate(kinds)
        ]
        self._step = 0
        self._grant: Grant | None = None
        self._busy_blocks: Floats = np.zeros(len(self.pools))

    def advance(self, steps: int, grant: Grant, watch: Watch) -> Stretch:
        queues, pools = self._queues, len(self.pools)
        if grant is not self._grant:
            self._grant = grant
            cpus = [math.inf if n == UNCONFINED_CPUS else n for n in grant.cpus.tolist()]
            blocks = np.floor(grant.memory_limit_bytes / (self._block_bytes or 1)).tolist()
            for queue, slots in zip(queues, cpus + blocks, strict=True):
                queue.resize(slots)
        self._step += 1
        for queue in queues:
            queue.run_until(self._step * self.step_s)
        busy = np.array([[queue.busy for queue in queues]], float)
        waiting = np.array([[queue.waiting for queue in queues]], float)
        self._busy_blocks = busy[0, pools:]
        for_cpus, for_memory = waiting[:, :pools], waiting[:, pools:]
        return Stretch(for_cpus + for_memory, busy[:, :pools], for_cpus, for_memory)

    def memory_levels(self) -> MemoryLevels | None:
        if not self._block_bytes:
            return None
        used_bytes = self._busy_blocks * self._block_bytes
        return MemoryLevels(used_bytes, used_bytes, used_bytes)

    def best_split(self, cpu: Bounds, memory: Bounds | None, prices: Prices) -> Split:
        """From the queueing formulas, as in the paper, and not by hindsight."""

        def split(bounds: Bounds, rates: list[float]) -> Counts:
            streams = [
                Stream(rate, jobs.length, VARIABILITY[jobs.distribution], weight)
                for rate, jobs, weight in zip(rates, self._jobs, prices.weights[-1], strict=True)
            ]
            least, most = bounds.minimum.tolist(), bounds.maximum.tolist()
            return np.array(best_counts(streams, bounds.total, least, most))

        # A core of several CPUs counts as one server that is as many times faster.
        cpus = split(cpu, [jobs.cpu_rate / cpu.unit_size for jobs in self._jobs])
        return Split(cpus, split(memory, [j.memory_rate for j in self._jobs]) if memory else None)


def _jobs_of(config: Config, name: str) -> SlotJobs:
    pool = config.pools[name]
    if pool.workload and not pool.workload.slots:
        problem = "another pool uses `slots`, so this one must too; add it, or remove `workload`"
        raise PolicyKeyError(("pools", name, "workload"), problem)
    jobs = pool.workload.slots if pool.workload and pool.workload.slots else SlotJobs()
    if jobs.memory_rate and not (simulation_of(config).memory and config.memory_block):
        problem = "each job holds a block of memory; set `simulation.memory` and `memory_block`"
        raise PolicyKeyError(("pools", name, "workload", "slots", "memory_rate"), problem)
    return jobs
