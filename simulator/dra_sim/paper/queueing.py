"""The paper's equations 6 to 8, and the best fixed split built on them."""

import math
from collections.abc import Sequence

from msgspec import Struct

_HEAVY_LOAD = 0.7


def mmn_waiting_s(rate: float, length_s: float, servers: int) -> float:
    """Eq. 8: the mean wait in an M/M/n queue."""
    load = rate * length_s
    if load >= servers:
        return math.inf
    # Erlang's recursion gives the same as eq. 8's factorials, which would overflow.
    blocked = 1.0
    for count in range(1, servers + 1):
        blocked = load * blocked / (count + load * blocked)
    delayed = blocked / (1 - load / servers * (1 - blocked))
    return delayed * length_s / (servers - load)


def mdn_backlog(rate: float, length_s: float, servers: int) -> float:
    """Eqs. 6 and 7: about the mean queue length of an M/D/n queue."""
    n, rho = servers, rate * length_s / servers
    if rho >= 1:
        return math.inf
    if rho < _HEAVY_LOAD:
        ratio = (1 - rho) * n / (n + 1) + rho / 2
    else:
        ratio = (16 * rho * n + (1 - rho) * (n - 1) * (math.sqrt(4 + 5 * n) - 2)) / (32 * rho * n)
    return mmn_waiting_s(rate, length_s, servers) * ratio * rate


def backlog(rate: float, length_s: float, servers: int, variability: float) -> float:
    """Between M/D/n and M/M/n, by the squared coefficient of variation of the jobs' lengths."""
    fixed = mdn_backlog(rate, length_s, servers)
    if math.isinf(fixed):
        return fixed
    return fixed + variability * (rate * mmn_waiting_s(rate, length_s, servers) - fixed)


class Stream(Struct, frozen=True):
    """One pool's jobs of one kind."""

    rate: float
    length_s: float
    variability: float = 0.0
    weight: float = 1.0

    def saving(self, servers: int) -> tuple[bool, float]:
        """What one more server is worth. Overload comes first, since its backlog has no bound."""
        excess = self.rate * self.length_s - servers
        if excess >= 0:
            return True, self.weight * excess
        now, then = (
            backlog(self.rate, self.length_s, count, self.variability)
            for count in (servers, servers + 1)
        )
        return False, self.weight * (now - then)


def best_counts(
    streams: Sequence[Stream], total: int, least: Sequence[int], most: Sequence[int]
) -> list[int]:
    """Hand out servers one by one, which is optimal because backlog is convex in them."""
    counts = list(least)
    savings = {
        p: stream.saving(counts[p]) for p, stream in enumerate(streams) if least[p] < most[p]
    }
    for _ in range(min(total, sum(most)) - sum(least)):
        pool = max(savings, key=savings.__getitem__)
        counts[pool] += 1
        savings[pool] = streams[pool].saving(counts[pool])
        if counts[pool] == most[pool]:
            del savings[pool]
    return counts
