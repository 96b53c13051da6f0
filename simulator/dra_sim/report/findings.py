"""What a story comes to: whether dra helps, and which limits would suit each pool."""

import math

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Floats
from dra_daemon.control.guard import fit
from dra_daemon.units import MIB
from dra_sim.report.story import Objective, Outcome, Story

_NEGLIGIBLE_COST = 0.05
_NEGLIGIBLE_RATIO = 0.1
_ENOUGH_HISTORY_S = 600
_NAMED_POOLS = 3
_NO_VERDICT = (
    "History cannot show what another set-up would have cost: to learn what dra gains, "
    "run `dra trial --for 2h`."
)
_PEAK_MARGIN = 1.25
_MEMORY_STEP_BYTES = 128 * MIB


class PoolFindings(Struct, frozen=True):
    name: str
    weight: float
    mean_busy_cpus: float
    mean_waiting: float
    mean_cpus: float
    busy_while_waiting: dict[str, float]
    """The CPUs that each pool ran on while this one waited for one. Empty if it never did."""
    idle_while_waiting: float | None
    best_fixed_cpus: int | None
    suggested_min_cpus: int | None
    suggested_max_cpus: int | None
    """None for a pool that shares, which needs no limits."""
    suggested_min_memory_bytes: int | None
    suggested_max_memory_bytes: int | None


class Findings(Struct, frozen=True):
    verdict: str
    helps: bool | None
    """None where nothing shows whether it does."""
    duration_s: float
    moves: int
    outcomes: tuple[Outcome, ...]
    pools: tuple[PoolFindings, ...]
    objectives: tuple[Objective, ...]


def findings_of(story: Story) -> Findings:
    duration_s, pools = float(story.elapsed_s.sum()), _pools(story)
    helps, verdict = _of_history(story, pools) if story.dated else _of_simulation(*story.outcomes)
    if story.dated and duration_s < _ENOUGH_HISTORY_S:
        verdict += " That is from under ten minutes of history; look again after a busy day."
    return Findings(
        verdict, helps, duration_s, len(story.moves), story.outcomes, pools, story.objectives
    )


def _of_simulation(ours: Outcome, *rivals: Outcome) -> tuple[bool, str]:
    *firsts, last = (f"{_compared(ours.cost, rival.cost)} {rival.name}" for rival in rivals)
    comparison = f"{', '.join(firsts)}, and {last}" if firsts else last
    best = min(rival.cost for rival in rivals)
    helps = ours.cost < best and _differs(ours.cost, best)
    return helps, f"In this simulation {ours.name} costs {comparison}. A real kernel may disagree."


def _of_history(story: Story, pools: tuple[PoolFindings, ...]) -> tuple[bool | None, str]:
    """History shows one set-up at a time, so it cannot say what another would have cost."""
    if all(one.name != "dra" and one.cost < _NEGLIGIBLE_COST for one in story.outcomes):
        return False, "dra would not help here: hardly anything waited without it."
    worst = max(pools, key=lambda pool: pool.weight * pool.mean_waiting)
    seen = "Hardly anything waited for a CPU."
    if worst.weight * worst.mean_waiting >= _NEGLIGIBLE_COST:
        seen = (
            f"By weight {worst.name} waited most, {worst.mean_waiting:.2f} tasks on average; "
            f"meanwhile {meanwhile(worst)}."
        )
    return None, f"{seen} {_NO_VERDICT}"


def meanwhile(pool: PoolFindings) -> str:
    """Who had the CPUs while this pool waited."""
    busiest = sorted(pool.busy_while_waiting.items(), key=lambda entry: -entry[1])[:_NAMED_POOLS]
    ran = [f"{name} ran on {cpus:.1f}" for name, cpus in busiest if cpus >= 0.05]
    return ", ".join([*ran, f"{'and ' * bool(ran)}{pool.idle_while_waiting:.1f} CPUs were idle"])


def _differs(cost: float, rival: float) -> bool:
    return abs(cost - rival) > max(_NEGLIGIBLE_COST, _NEGLIGIBLE_RATIO * rival)


def _compared(cost: float, rival: float) -> str:
    if not _differs(cost, rival):
        return "about the same as"
    if cost < rival:
        return f"{math.floor(100 * (1 - cost / rival))}% less than"
    return f"{cost / rival:.1f}× as much as" if rival > _NEGLIGIBLE_COST else "more than"


def _pools(story: Story) -> tuple[PoolFindings, ...]:
    busy, waiting, cpus = map(np.nan_to_num, (story.cpu_busy, story.cpu_waiting, story.cpus))
    usual = _quantile(busy, story.elapsed_s, 0.25)
    least = np.maximum(usual.astype(np.int64), 1)
    least = fit(least, np.ones_like(least), least, min(least.sum(), story.host_cpus - 1), usual)
    peak = _quantile(busy + waiting, story.elapsed_s, 0.999) * _PEAK_MARGIN
    most = np.clip(np.ceil(peak), least, story.host_cpus)

    working_set = np.nan_to_num(story.memory_working_set_bytes) / _MEMORY_STEP_BYTES
    has_memory = np.isfinite(story.memory_limit_bytes).sum(axis=0)
    least_memory = np.floor(_quantile(working_set, story.elapsed_s, 0.25))
    most_memory = np.ceil(working_set.max(axis=0, initial=0) * _PEAK_MARGIN) + 1

    shares = story.elapsed_s / max(story.elapsed_s.sum(), 1e-9)
    waited = waiting * story.elapsed_s[:, None]
    ever = waited.sum(axis=0) > 0
    beside = (waited / np.where(ever, waited.sum(axis=0), 1)).T @ busy
    return tuple(
        PoolFindings(
            name,
            float(story.weights[pool]),
            float(shares @ busy[:, pool]),
            float(shares @ waiting[:, pool]),
            float(shares @ cpus[:, pool]),
            dict(zip(story.pools, beside[pool].tolist(), strict=True)) if ever[pool] else {},
            max(story.host_cpus - float(beside[pool].sum()), 0.0) if ever[pool] else None,
            story.fixed_cpus[pool] if story.fixed_cpus else None,
            int(least[pool]) if story.exclusive[pool] else None,
            int(most[pool]) if story.exclusive[pool] else None,
            int(least_memory[pool]) * _MEMORY_STEP_BYTES if has_memory[pool] else None,
            int(most_memory[pool]) * _MEMORY_STEP_BYTES if has_memory[pool] else None,
        )
        for pool, name in enumerate(story.pools)
    )


def _quantile(table: Floats, elapsed_s: Floats, share: float) -> Floats:
    """Of each column, by time rather than by rows."""
    if not len(table):
        return np.zeros(table.shape[1])
    order = table.argsort(axis=0)
    reached = elapsed_s[order].cumsum(axis=0) >= share * elapsed_s.sum()
    columns = np.arange(table.shape[1])
    values: Floats = table[order[reached.argmax(axis=0), columns], columns]
    return values
