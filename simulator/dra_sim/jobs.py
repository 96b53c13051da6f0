"""Each pool as a queue of whole jobs, served the way a kernel serves threads."""

from collections import deque
from collections.abc import Callable

import numpy as np

from dra_daemon.arrays import Counts
from dra_daemon.config.schema import Config
from dra_daemon.errors import PolicyKeyError
from dra_sim.demand import Trace
from dra_sim.queues import CpuQueues
from dra_sim.workload import Grant, Prices, Stretch, Watch

MOST_JOBS = 20_000_000
"""Each is an event in plain Python. This many take half a minute or more a run."""
MOST_STEPS = 7 * 864_000


class JobQueue:
    """Jobs of one length. Those that have a thread share the CPUs equally, one CPU each at most."""

    def __init__(self, job_steps: float, threads: int) -> None:
        self._job_steps, self._threads = job_steps, threads
        self._progress = 0.0
        """The work done by a job that has had a thread from the start."""
        self._ends: deque[float] = deque()
        """The progress at which each job with a thread ends."""
        self._without_thread = 0

    def step(self, arrivals: int, cpus: float, speed: float = 1.0) -> tuple[float, float, float]:
        """The step's mean waiting jobs, busy CPUs and waiting threads. Arrivals are spread out."""
        ends, now, busy, shown, hidden = self._ends, 0.0, 0.0, 0.0, 0.0
        for nth in range(arrivals + 1):
            until = (nth + 0.5) / arrivals if nth < arrivals else 1.0
            while ends and now < until:
                running = min(len(ends), cpus)
                rate = speed * running / len(ends)
                finishes = ends[0] - self._progress <= rate * (until - now) + 1e-9
                span = (ends[0] - self._progress) / rate if finishes and rate else until - now
                busy += running * span
                shown += (len(ends) - running) * span
                hidden += self._without_thread * span
                now, self._progress = now + span, self._progress + rate * span
                if not finishes:
                    break
                ends.popleft()
                self._admit()
            now = until
            self._without_thread += nth < arrivals
            self._admit()
        return shown + hidden, busy, shown

    def wanted_cpus(self, arrivals: int) -> float:
        """The most that it could keep busy in the next step."""
        unstarted = self._without_thread + arrivals
        work = sum(self._ends) - len(self._ends) * self._progress + unstarted * self._job_steps
        return min(work, len(self._ends) + unstarted, self._threads)

    def _admit(self) -> None:
        if self._without_thread and len(self._ends) < self._threads:
            self._without_thread -= 1
            self._ends.append(self._progress + self._job_steps)


class BusyThreads:
    """In place of a queue, where nothing piles up: `arrivals` threads that want a CPU each."""

    def step(self, arrivals: int, cpus: float, speed: float = 1.0) -> tuple[float, float, float]:
        waiting = max(arrivals - cpus, 0.0)
        return waiting, arrivals - waiting, waiting

    def wanted_cpus(self, arrivals: int) -> float:
        return arrivals


class JobQueues(CpuQueues):
    """A job arrives in the step in which the trace has brought half of its work."""

    def __init__(self, config: Config, trace: Trace) -> None:
        super().__init__(config, trace)
        if self.steps > MOST_STEPS:
            raise _too_large("it lasts more than 7 days")
        work = trace.cpu.window(0, self.steps).cumsum(axis=0)
        arrived = np.floor(work * self.jobs_per_work + 0.5)
        if arrived[-1:, self.piles_up].sum() > MOST_JOBS:
            raise _too_large(f"it has more than {MOST_JOBS:,} jobs")
        self._counts: Counts = np.diff(arrived, axis=0, prepend=0).astype(np.int64)
        self._queues = [self._empty_queue(pool) for pool in range(len(self.pools))]

    def advance(self, steps: int, grant: Grant, watch: Watch) -> Stretch:
        cpus = np.minimum(grant.cpus, self.usable_cpus)
        speeds = np.ones(len(cpus)) if grant.lost_cpus is None else 1 - grant.lost_cpus / grant.cpus
        counts = self._counts[self.step].tolist()
        if grant.kernel:
            wants = [queue.wanted_cpus(n) for queue, n in zip(self._queues, counts, strict=True)]
            cpus = np.minimum(cpus, grant.kernel.available(np.minimum(wants, cpus).tolist()))
        inputs = counts, cpus.tolist(), speeds.tolist()
        outcomes = [queue.step(*own) for queue, *own in zip(self._queues, *inputs, strict=True)]
        waiting, busy, shown = np.array(outcomes).T[:, None]
        if grant.kernel:
            queued = grant.kernel.wakeup_waiting(busy) * self.piles_up
            waiting, shown = waiting + queued, np.minimum(shown + queued, self.threads - busy)
        self.step += 1
        return Stretch(waiting, busy, shown)

    def fixed_cost(self, pool: int, prices: Prices) -> Callable[[float], float]:
        weights, counts = prices.at(np.arange(self.steps))[:, pool], self._counts[:, pool].tolist()

        def cost(cpus: float) -> float:
            queue, usable = self._empty_queue(pool), min(cpus, float(self.usable_cpus[pool]))
            return float(weights @ [queue.step(count, usable)[0] for count in counts])

        return cost

    def _empty_queue(self, pool: int) -> JobQueue | BusyThreads:
        if not self.piles_up[pool]:
            return BusyThreads()
        return JobQueue(float(1 / self.jobs_per_work[pool]), int(self.threads[pool]))


def _too_large(why: str) -> PolicyKeyError:
    problem = f"the trace is too large for whole jobs, as {why}; shorten it with `duration`"
    return PolicyKeyError(("simulation", "whole_jobs"), problem)
