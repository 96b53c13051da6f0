"""A host that shows a policy what a kernel would, rather than the simulator's exact fluid.

Jobs are discrete and share their pool's CPUs. Waits are booked late and unevenly, a little
waiting shows at any load, looks come late, and a move takes a moment to land.
"""

import numpy as np
from msgspec import Struct

from dra_daemon.policies.interface import Market, Observation, Setup

TICK_S = 0.02
THREADS = 64


class Load(Struct):
    weight: float = 1.0
    cpus: float = 0.0
    """Arriving as jobs of random length."""
    job_s: float = 0.1
    threads: int = 0
    """CPU-bound, and never finishing."""
    pinned_to: int = 10_000
    backlog: float = 0.0
    """Reported by the application, and needing no CPU."""


class KernelLike:
    def __init__(
        self, policy, cpus, loads, *, seed=0, dry_run=False, transfer_cost=0.1, delay_s=0.0, **setup
    ):
        pools = len(loads)
        self.policy = policy(Setup(tuple(loads), cpus, 0, **setup))
        self.loads, self.dry_run = loads, dry_run
        self.held = np.array([cpus // pools + (row < cpus % pools) for row in range(pools)])
        self.time_s = self.cost = 0.0
        self.looks = self.moves = 0
        self._terms = np.full(pools, 1), np.full(pools, cpus), np.full(pools, transfer_cost)
        self._live = [cpus] * pools if dry_run else self.held.tolist()
        self._delay_s, self._lands_s = delay_s, 0.0
        self._arrivals, self._noise = np.random.default_rng(seed).spawn(2)
        self._jobs = [[] for _ in loads]
        self._unbooked_s, self._stalled_s = [0.0] * pools, [0.0] * pools
        self._busy_s, self._waited_s = [0.0] * pools, [0.0] * pools
        self._looked_s, self._due_s, self._armed_s, self._wakes = 0.0, 0.1, 0.0, False

    def cpus(self, pool):
        return int(self.held[list(self.loads).index(pool)])

    def valuation(self, pool):
        return next(valuation for valuation in self.policy.explain() if valuation.pool == pool)

    def run(self, duration_s):
        """Afterwards `cost`, `looks` and `moves` are per second of this stretch."""
        self.cost = self.looks = self.moves = 0
        for _ in range(round(duration_s / TICK_S)):
            self.time_s += TICK_S
            for row, load in enumerate(self.loads.values()):
                self._serve(row, load)
            if not self.dry_run and self.time_s >= self._lands_s:
                self._live = self.held.tolist()
            woken = self._wakes and max(self._stalled_s) > 0.05 and self.time_s >= self._armed_s
            if woken:
                self._armed_s = self.time_s + 0.5
            if woken or self.time_s >= self._due_s - 1e-9:
                self._look(woken)
        self.cost, self.looks, self.moves = (
            total / duration_s for total in (self.cost, self.looks, self.moves)
        )
        return self

    def _serve(self, row, load):
        jobs, cpus = self._jobs[row], min(self._live[row], load.pinned_to)
        count = self._arrivals.poisson(load.cpus * TICK_S / load.job_s)
        now_s = used_s = waited_s = 0.0
        for until_s in [*sorted(self._arrivals.uniform(0, TICK_S, count).tolist()), TICK_S]:
            while now_s < until_s and (tasks := min(len(jobs), THREADS) + load.threads):
                running = min(tasks, cpus)
                span_s = min(until_s - now_s, min(jobs[:THREADS], default=1) * tasks / running)
                self.cost += load.weight * (len(jobs) + load.threads - running) * span_s
                done_s = span_s * running / tasks
                jobs[:THREADS] = [job - done_s for job in jobs[:THREADS] if job > done_s + 1e-9]
                used_s += running * span_s
                waited_s += (tasks - running) * span_s
                now_s += span_s
            now_s = until_s
            if until_s < TICK_S:
                jobs.append(self._arrivals.exponential(load.job_s))
        stalled_s = min(waited_s / cpus, TICK_S)
        waited_s += self._noise.exponential(0.02) * used_s
        self._unbooked_s[row] += waited_s
        booked_s = self._unbooked_s[row] * self._noise.uniform(0.4, 1.0)
        self._unbooked_s[row] -= booked_s
        self._busy_s[row] += used_s * 0.995
        self._waited_s[row] += booked_s + load.backlog * TICK_S
        self._stalled_s[row] += stalled_s - self._stalled_s[row] * TICK_S / 0.5

    def _look(self, woken):
        elapsed_s, pools = self.time_s - self._looked_s, len(self.loads)
        busy, waiting = np.array([self._busy_s, self._waited_s]) / elapsed_s
        weights = np.array([float(load.weight) for load in self.loads.values()])
        market = Market(self.held, *self._terms, busy, waiting)
        seen = Observation(
            self.time_s, self.time_s, elapsed_s, woken, np.full(pools, True), weights, market
        )
        decision = self.policy.decide(seen)
        # As in the loop, nothing is written while an earlier move is under way.
        if decision.cpu is not None and self.time_s >= self._lands_s:
            moved = np.abs(decision.cpu.counts - self.held)
            self._lands_s = self.time_s + self._delay_s * moved.any()
            self.cost += moved @ market.transfer_cost
            self.moves += moved.sum() / 2
            self.held = decision.cpu.counts
        self.looks += 1
        self._busy_s, self._waited_s = [0.0] * pools, [0.0] * pools
        self._looked_s, self._wakes = self.time_s, decision.wake_on_pressure
        self._due_s = self.time_s + decision.next_look_s + self._noise.choice([0, 0, 0, 0.03])
