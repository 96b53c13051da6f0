"""What a CPU in use is worth to each pool, and how long that is likely to hold.

A second of work left undone keeps 1 ÷ job length tasks waiting, so it costs weight ÷ job length
for every second it stays. That is the pool's urgency.
"""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags, Floats
from dra_daemon.policies.dra.cpu_demand import Demand, scale
from dra_daemon.policies.dra.cpu_detectors import STEP_S
from dra_daemon.policies.dra.cpu_queues import Reading
from dra_daemon.policies.interface import Market

_LONGEST_DRAIN_S = 2.5
_LEAST_SLACK = 0.12
"""Of the host. Backlogs are priced as if an overload will ease at least this far."""
_AGE_RATIO = 0.18
"""Random arrivals make a backlog outlast the slack's promise, by about this share of its age."""
_SLOWEST_DRAIN = 0.02
"""Of the host. An age beyond what this explains is no backlog's: those threads never run out."""
_MOST_OF_A_CPU = 0.6
_HIDDEN_GROWTH = 0.04
"""Of the host. A queue that stays out of sight is presumed to be growing."""


class Prices(Struct, frozen=True):
    per_s: Floats
    """The cost of being one CPU short."""
    need: Floats
    """The CPUs that would serve arrivals and drain the backlog."""
    horizon_s: Floats
    most_saved: Floats
    """By having a CPU in place after the next step. It could be moved then, for a known cost."""
    certain: Flags | None
    """Pools, if any, whose `need` is a count of busy threads and so calls for no rules."""


class Pricing:
    """The parts that depend only on weights, transfer costs and job lengths.

    The form of each term follows from the queue. Its factor was fitted on development scenarios.
    """

    def __init__(self, weights: Floats, transfer_cost: Floats, job_s: Floats) -> None:
        self._weights, self._transfer_cost = weights, transfer_cost + 1e-12
        self._urgency = urgency = weights / job_s + 1e-9
        # Draining faster takes more moves, and slower more waiting. The two balance at this time.
        drain_s = np.sqrt(10.0 * transfer_cost / urgency)
        # Work left over waits out this step, and then costs the moves that clear it.
        clearing = np.minimum(2.6 * urgency * drain_s, (5.5 / STEP_S) * transfer_cost)
        self._shortage = urgency * (1.7 * STEP_S) + clearing
        self._drain_s = np.minimum(np.maximum(drain_s, STEP_S), _LONGEST_DRAIN_S)
        self._horizon_s, self._most_saved = self._drain_s + 0.9, 0.7 * self._transfer_cost
        self.spread_ratio = (STEP_S / self._drain_s) ** 0.35
        """A pool that drains over many steps feels only the spread of their mean."""
        self._order = (-urgency).argsort(kind="stable")
        self._rank_from_last = self._order[::-1].argsort()
        self._above_next = urgency[self._order]
        self._above_next[:-1] -= self._above_next[1:]

    def prices(
        self, cpu: Market, now: Reading, demand: Demand, level: Floats, going_rate: float
    ) -> Prices:
        """`level` is the forecast, or that of a burst that is due."""
        units = max(sum(cpu.held.tolist()), 1)
        per_s, horizon_s, most_saved = self._shortage, self._horizon_s, self._most_saved
        backlog_s, load = demand.backlog_s, np.minimum(demand.level, cpu.maximum)
        # However small, a backlog that does not go away asks for most of a CPU.
        need = level + np.maximum(backlog_s / self._drain_s, _MOST_OF_A_CPU * now.stuck)
        if now.jammed is not None:
            # The estimate of demand can lag, where it has learned that surprises seldom last.
            need = np.maximum(need, (cpu.held + _MOST_OF_A_CPU) * now.jammed)
        if any_hiding := np.count_nonzero(now.hiding):
            need += 2.0 * demand.hidden_s * scale(level)
            backlog_s = backlog_s + demand.hidden_s * (_HIDDEN_GROWTH * units)
        certain = now.standing if np.count_nonzero(now.standing) else None
        if certain is not None:
            # Each CPU ends the wait of one thread, and will for about as long again as it has.
            # A hidden queue may be such threads too, so beside one all are priced alike.
            per_s = per_s if any_hiding else np.where(now.standing, self._weights, per_s)
            need = np.where(now.standing, np.rint(now.busy + now.queue * (now.queue > 0.3)), need)
            horizon_s = np.where(now.standing, now.steady_s, horizon_s)
            most_saved = np.where(now.standing, 3.0 * self._transfer_cost, most_saved)
            backlog_s, load = backlog_s * ~now.standing, load * ~now.standing
        if np.count_nonzero(backlog_s):
            lingers_s = _AGE_RATIO * np.minimum(now.waited_s, backlog_s / (_SLOWEST_DRAIN * units))
            at_maximum = cpu.held >= cpu.maximum
            if np.count_nonzero(at_maximum):
                # CPUs that others save cannot reach this backlog, so it raises only its own price.
                clear_in_s = backlog_s / (_LEAST_SLACK * units) + lingers_s
                per_s = per_s + self._urgency * clear_in_s * at_maximum
                backlog_s, lingers_s = backlog_s * ~at_maximum, lingers_s * ~at_maximum
            per_s = per_s + self._congestion(backlog_s, lingers_s, load, units)
        # Work put off must be done later, on a CPU that then costs the going rate.
        return Prices(per_s + 0.5 * going_rate, need, horizon_s, most_saved, certain)

    def _congestion(
        self, backlog_s: Floats, lingers_s: Floats, load: Floats, units: float
    ) -> Floats:
        """What a second more of each pool's work costs, if backlogs drain in order of urgency.

        It waits at its own urgency until its pool is clear, then delays each less urgent pool.
        So a starved pool's price rises until it outbids spare CPUs, but never more urgent work.
        """
        slack = np.maximum(units - np.add.accumulate(load[self._order]), _LEAST_SLACK * units)
        clear_in_s = np.add.accumulate(backlog_s[self._order]) / slack + lingers_s[self._order]
        return np.add.accumulate((self._above_next * clear_in_s)[::-1])[self._rank_from_last]
