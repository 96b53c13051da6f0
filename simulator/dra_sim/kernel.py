"""How Linux serves pools whose CPU lists overlap: a rough fit to a real kernel's measurements.

It has two parts. CPU time is shared by weight within the lists. On top of that, a task that wakes
and finds no idle CPU queues on a busy one, however much room the host has on average.
docs/simulation.md sets the fit beside the measurements.
"""

from collections.abc import Sequence
from random import Random

import numpy as np

from dra_daemon.arrays import Floats
from dra_daemon.backends.interface import IDLE
from dra_sim.workload import UNCONFINED_CPUS

# Waking tasks take the idle class's CPUs as readily as empty ones, and it is slow to move away.
IDLE_DISPLACEMENT = 1.1
# The idle class is in a wake-up's way this much, against an ordinary pool; less behind a fence.
IDLE_OBSTRUCTION = 0.4
# Beside a fenced pool of the ordinary class, wake-ups crowd onto the CPUs that are kept clear.
FENCE_CROWDING = 2.4
# Past this utilisation the formula runs away, and a real queue is the backlog's to count.
MOST_UTILISATION = 0.85
# A task queues behind those of pools with at least this share of its weight, and pre-empts others.
RIVAL_RATIO = 1 / 3


class Kernel:
    """For one set of lists and weights. A pool with an empty list is unmanaged: it never waits."""

    def __init__(
        self, lists: Sequence[frozenset[int]], weights: Sequence[int], rng: Random
    ) -> None:
        self._rng = rng
        self._sizes = [len(cpus) or UNCONFINED_CPUS for cpus in lists]
        self._weights = [weight or 1 for weight in weights]
        self._bottlenecks = [_Bottleneck(cpus, lists, weights) for cpus in _limiting_sets(lists)]

        sizes, weight = np.array(self._sizes, float), np.array(weights, float)
        common = np.array([[len(own & other) for own in lists] for other in lists])
        # At [j, i]: how much of each of pool i's CPUs one busy CPU of pool j takes.
        presence = common / sizes[:, None] / sizes
        is_rival = weight[:, None] >= RIVAL_RATIO * weight
        covered = common / sizes
        obstruction = np.where(
            weight[:, None] == IDLE, IDLE_OBSTRUCTION * covered, 1 + FENCE_CROWDING * (1 - covered)
        )
        self._rivals, self._lighter = presence * is_rival, presence * ~is_rival * obstruction
        self._has_neighbours = (common > 0).sum(axis=0) > 1
        self._search = np.sqrt(2 * (sizes + 1)) - 1

    def available(self, wants: Sequence[float]) -> list[float]:
        """The CPUs that each pool gets if that is less than it wants, and else its whole list."""
        served = list(wants)
        for bottleneck in self._bottlenecks:
            self._share(served, bottleneck.ordinary, bottleneck.size)
        for bottleneck in self._bottlenecks:
            if bottleneck.idle:
                taken = sum([served[pool] * part for pool, part in bottleneck.visitors])
                left = max(bottleneck.size - IDLE_DISPLACEMENT * taken, 0.0)
                self._share(served, bottleneck.idle, left)
        return [
            got if got < wanted else size
            for got, wanted, size in zip(served, wants, self._sizes, strict=True)
        ]

    def wakeup_waiting(self, busy: Floats) -> Floats:
        """Mean tasks queued on a busy CPU, for each row of busy CPUs by pool. It is noisy."""
        utilisation = busy @ self._rivals
        free = np.maximum(1 - utilisation, 1e-9)
        utilisation = np.minimum(utilisation, MOST_UTILISATION)
        # Sakasegawa's approximation of the chance that all of several servers are busy.
        all_busy = utilisation**self._search
        misses = all_busy + (1 - all_busy) * (busy @ self._lighter) / free
        # After a miss, each CPU is an M/D/1 queue of its own.
        per_busy_cpu = misses * utilisation / (2 * (1 - utilisation))
        noise = np.reshape([self._rng.expovariate(1) for _ in range(busy.size)], busy.shape)
        waiting: Floats = busy * per_busy_cpu * self._has_neighbours * noise
        return waiting

    def _share(self, served: list[float], pools: list[int], cpus: float) -> None:
        """Cut these pools down to `cpus` in all. What one leaves goes to the others, by weight."""
        if sum([served[pool] for pool in pools]) <= cpus:
            return
        weights = self._weights
        weight_left = sum([weights[pool] for pool in pools])
        for pool in sorted(pools, key=lambda pool: served[pool] / weights[pool]):
            served[pool] = min(served[pool], cpus * weights[pool] / weight_left)
            cpus, weight_left = max(cpus - served[pool], 0.0), weight_left - weights[pool]


class _Bottleneck:
    """Some CPUs, and the pools that can run nowhere else."""

    def __init__(
        self, cpus: frozenset[int], lists: Sequence[frozenset[int]], weights: Sequence[int]
    ) -> None:
        self.size = len(cpus)
        inside = [pool for pool, own in enumerate(lists) if own and own <= cpus]
        self.ordinary = [pool for pool in inside if weights[pool] != IDLE]
        self.idle = [pool for pool in inside if weights[pool] == IDLE]
        self.visitors = [
            (pool, len(own & cpus) / len(own))
            for pool, own in enumerate(lists)
            if own & cpus and weights[pool] != IDLE
        ]
        """The pools of the ordinary class, each with the share of its work that lands here."""


def _limiting_sets(lists: Sequence[frozenset[int]]) -> list[frozenset[int]]:
    """Smallest first: each list, and each run of overlapping ones. That is exact if lists nest."""
    distinct = dict.fromkeys(filter(None, lists))
    joined: list[frozenset[int]] = []
    for cpus in distinct:
        touching = [other for other in joined if other & cpus]
        joined = [other for other in joined if not other & cpus] + [cpus.union(*touching)]
    return sorted(distinct | dict.fromkeys(joined), key=len)
