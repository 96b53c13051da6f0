"""Why each fence is where it is, from the values that the policy put on moving it."""

from collections.abc import Iterator

from dra_daemon.service.protocol import Fence, FenceReport
from dra_daemon.service.text import counted, listed
from dra_daemon.service.verdicts import frozen


def fence_verdicts(mode: str, report: FenceReport, pool: str | None) -> Iterator[str]:
    """For every fence, or for those that hold `pool` back or shield it."""
    if mode in ("paused", "observing"):
        yield f"No move: dra is {mode}."
        return
    own_tier = next((fence.tier for fence in report.pools if fence.pool == pool), 0)
    tiers = sorted({fence.tier for fence in report.pools if fence.tier > 0})
    unranked = [fence for fence in report.pools if fence.tier < 0]
    held = [f"No move for {one.pool}: it {why}." for one in unranked if (why := frozen(one))]
    yield from held
    if not (tiers or held):
        yield "There is no fence: no pool that shares CPUs is lighter than another."
    elif own_tier < 0 and not held:
        yield f"No fence holds {pool} back, or shields it."
    for tier in tiers:
        if tier >= own_tier >= 0:
            behind = [fence for fence in report.pools if fence.tier == tier]
            shielded = [fence for fence in report.pools if 0 <= fence.tier < tier]
            yield _verdict(report, behind, shielded)
    if report.note and any(fence.change for fence in report.pools):
        yield f"In all, {report.note}."


def _verdict(report: FenceReport, behind: list[Fence], shielded: list[Fence]) -> str:
    first = max(behind, key=lambda fence: fence.held)
    held, after = first.held, first.held + (first.change or 0)
    verb = "stays at" if after == held else "opens to" if after > held else "closes to"
    where = f"{after * report.unit_size} of {counted(report.units * report.unit_size, 'CPU')}"
    outcome = f"The fence of {_weighed(behind)} {verb} {where}."
    if obstacles := [f"{fence.pool} {why}" for fence in behind if (why := frozen(fence))]:
        outcome += f" {listed(obstacles)}."
    if first.minimum == first.maximum:
        return outcome if obstacles else f"{outcome} The limits allow nothing else."
    if first.harm is None:
        return f"{outcome} No move was weighed at the last look."

    them, others = listed([fence.pool for fence in behind]), _weighed(shielded)
    gain, harm, loss, relief = (
        value or 0 for value in (first.gain, first.harm, first.loss, first.relief)
    )
    terms = []
    if after >= held:
        terms.append(
            f"One unit more is worth {gain:z.2f} to {them} and costs {others} {harm:z.2f}."
            if held < first.maximum
            else "It may open no further."
        )
    if after <= held:
        terms.append(
            f"One unit less costs {them} {loss:z.2f} and is worth {relief:z.2f} to {others}."
            if held > first.minimum
            else "It may close no further."
        )
    return " ".join((outcome, *terms))


def _weighed(fences: list[Fence]) -> str:
    return listed([f"{fence.pool} (weight {fence.weight:.3g})" for fence in fences])
