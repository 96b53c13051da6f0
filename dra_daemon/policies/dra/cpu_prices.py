"""What a CPU in use is worth to each pool, and how long that is likely to hold.

A second of work left undone keeps 1 ÷ job length tasks waiting, so it costs weight ÷ job length
for every second it stays. That is the pool's urgency.
"""

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Floats
from dra_daemon.policies.dra.cpu_demand import Demand, scale
from dra_daemon.policies.dra.cpu_queues import STEP_S, Queues, Reading
from dra_daemon.policies.interface import Observation

_LONGEST_DRAIN_S = 3.0
_LEAST_SLACK = 0.15
"""Of the host. Backlogs are priced as if an overload will ease at least this far."""
_HIDDEN_GROWTH = 0.1
"""Of the host. A queue that stays out of sight is presumed to be growing."""


class Prices(Struct, frozen=True):
    per_s: Floats
    """The cost of being one CPU short."""
    need: Floats
    """The CPUs that would serve arrivals and drain the backlog."""
    horizon_s: Floats
    most_saved: Floats
    """By having a CPU in place after the next step. It could be moved then, for a known cost."""


def prices(
    seen: Observation,
    now: Reading,
    queues: Queues,
    demand: Demand,
    level: Floats,
    going_rate: float,
) -> Prices:
    """`level` is demand's own, or that of a burst that is due."""
    cpu = seen.cpu
    units = max(int(np.add.reduce(cpu.held)), 1)
    urgency = seen.weights / demand.job_s + 1e-9
    # Draining faster takes more moves, and slower more waiting. The two balance at this time.
    drain_s = np.sqrt(9.0 * cpu.transfer_cost / urgency)
    per_s = urgency * (1.7 * STEP_S) + np.minimum(
        2.36 * urgency * drain_s, (5.5 / STEP_S) * cpu.transfer_cost
    )
    drain_s = np.minimum(np.maximum(drain_s, STEP_S), _LONGEST_DRAIN_S)
    need = level + demand.backlog_s / drain_s
    horizon_s, most_saved = drain_s + 0.6, 1.25 * cpu.transfer_cost
    backlog_s, load = demand.backlog_s, np.minimum(demand.level, cpu.maximum)
    if np.count_nonzero(now.hiding):
        need += 2.0 * demand.hidden_s * scale(level)
        backlog_s = backlog_s + demand.hidden_s * (_HIDDEN_GROWTH * units)
    if np.count_nonzero(now.standing):
        # Each CPU ends the wait of one thread, and will for about as long again as it has.
        per_s = np.where(now.standing, seen.weights, per_s)
        need = np.where(now.standing, queues.tasks, need)
        horizon_s = np.where(now.standing, queues.steady_s, horizon_s)
        most_saved = np.where(now.standing, 3.0 * cpu.transfer_cost, most_saved)
        backlog_s, load = backlog_s * ~now.standing, load * ~now.standing
    if np.count_nonzero(backlog_s):
        at_maximum = cpu.held >= cpu.maximum
        if np.count_nonzero(at_maximum):
            # CPUs that others save cannot reach this backlog, so it raises only its own price.
            per_s += at_maximum * urgency * backlog_s * (3.3 / (_LEAST_SLACK * units))
            backlog_s = backlog_s * ~at_maximum
        per_s += 3.3 * _congestion(urgency, backlog_s, load, units)
    # Work put off must be done later, on a CPU that then costs the going rate.
    return Prices(per_s + 0.48 * going_rate, need, horizon_s, most_saved + 1e-12)


def _congestion(urgency: Floats, backlog_s: Floats, load: Floats, units: int) -> Floats:
    """What a second more of each pool's work costs, if backlogs drain in order of urgency.

    It waits at its own urgency until its pool is clear, and then delays each less urgent pool.
    So a starved pool's price rises until it outbids spare CPUs, but never more urgent work.
    """
    order = (-urgency).argsort(kind="stable")
    slack = np.maximum(units - np.add.accumulate(load[order]), _LEAST_SLACK * units)
    clear_in_s = np.add.accumulate(backlog_s[order]) / slack
    above_next = urgency[order]
    above_next[:-1] -= above_next[1:]
    congestion = np.empty(len(order))
    congestion[order[::-1]] = np.add.accumulate((above_next * clear_in_s)[::-1])
    return congestion
