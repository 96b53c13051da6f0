"""What a story comes to: whether dra helps, and which limits would suit each pool."""

import math

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Floats
from dra_daemon.config.schema import OTHER
from dra_daemon.control.guard import fit
from dra_daemon.units import MIB
from dra_sim.report.story import Outcome, Story

_NEGLIGIBLE_COST = 0.05
_NEGLIGIBLE_RATIO = 0.1
_ENOUGH_HISTORY_S = 600
_PEAK_MARGIN = 1.25
_MEMORY_STEP_BYTES = 128 * MIB


class PoolFindings(Struct, frozen=True):
    name: str
    weight: float
    mean_busy_cpus: float
    mean_waiting: float
    mean_cpus: float
    best_fixed_cpus: int
    suggested_min_cpus: int
    suggested_max_cpus: int
    suggested_min_memory_bytes: int | None
    suggested_max_memory_bytes: int | None


class Findings(Struct, frozen=True):
    verdict: str
    helps: bool
    duration_s: float
    moves: int
    outcomes: tuple[Outcome, ...]
    pools: tuple[PoolFindings, ...]


def findings_of(story: Story) -> Findings:
    duration_s = float(story.elapsed_s.sum())
    rivals = [outcome for outcome in (story.present, story.fixed) if outcome]
    helps, verdict = _verdict(story, rivals)
    if story.dated and np.isfinite(story.memory_limit_bytes).any():
        helps, verdict = _beside_memory(story, helps, verdict)
    if story.dated and duration_s < _ENOUGH_HISTORY_S:
        verdict += " That is from under ten minutes of history; look again after a busy day."
    outcomes = (story.dra, *rivals)
    return Findings(verdict, helps, duration_s, len(story.moves), outcomes, _pools(story))


def _verdict(story: Story, rivals: list[Outcome]) -> tuple[bool, str]:
    cost, name = story.dra.cost, story.dra.name
    comparison = ", and ".join(f"{_compared(cost, rival.cost)} {rival.name}" for rival in rivals)
    sentence = f"{'would cost' if story.dry_run else 'costs'} {comparison}."
    # A simulated host has no present set-up to improve on, so there the fixed split decides.
    baseline = story.present if story.dated and story.present else story.fixed
    if not _differs(cost, baseline.cost) or cost > baseline.cost:
        verb = "would not" if story.dry_run else "does not"
        return False, f"{name} {verb} help here: it {sentence}"
    if not _differs(cost, story.fixed.cost) or cost > story.fixed.cost:
        return True, f"{name} {sentence} A fixed split would serve this load as well."
    return True, f"{name} {sentence}"


def _beside_memory(story: Story, helps: bool, verdict: str) -> tuple[bool, str]:
    """Costs from history count only CPUs, so they must not pass for a verdict on memory."""
    listed = [name != OTHER for name in story.pools]
    if np.nan_to_num(story.cpus)[:, listed].any():
        return helps, f"{verdict} What it does for memory is not counted."
    return False, "No verdict: dra manages only memory here, and history prices only CPUs."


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
    return tuple(
        PoolFindings(
            name,
            float(story.weights[pool]),
            float(shares @ busy[:, pool]),
            float(shares @ waiting[:, pool]),
            float(shares @ cpus[:, pool]),
            story.fixed_cpus[pool],
            int(least[pool]),
            int(most[pool]),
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
