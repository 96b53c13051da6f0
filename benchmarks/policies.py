"""Compare dra with every peer rule on the CPU suite, and mark each target met or missed."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import argparse
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean, geometric_mean

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from policies_cache import entry, late, measure, opening, queues_of, read, scenario_digest

from dra_daemon.errors import DraError
from dra_sim.layout import Layout
from dra_sim.ledger import prices_of, warmup_steps
from dra_sim.parallel import in_parallel
from dra_sim.rules import Rule
from dra_sim.rules.table import cpu_peers, variants
from dra_sim.run import Result
from dra_sim.scenario import Scenario
from dra_sim.suite.development import DEVELOPMENT
from dra_sim.suite.public import MissingTracesError
from dra_sim.suite.recipe import Recipe, Tenant
from dra_sim.suite.reported import SUITE

REFERENCES = ("curve", "shared", "bound")
COLD_START_S = 60.0
# So that the development suite never meets the random numbers of the reported one.
DEVELOPMENT_SEED = 1000
CALM = Recipe(
    "calm",
    32,
    lambda s, _: {f"pool{n}": Tenant(n, 0.02, s.steady(1.5)) for n in (1, 2, 4, 8)},
    duration_s=600.0,
    warmup_s=60.0,
)

Results = Mapping[str, Result]
Runs = Mapping[str, tuple[Scenario, str | Rule]]


class Row(Struct, frozen=True):
    """One scenario's results: the rivals by name, and the policy under test as `dra`."""

    scenario: Scenario
    results: Results

    @property
    def best_peer(self) -> Result:
        return min((self.results[name] for name in cpu_peers()), key=lambda result: result.cost)

    @property
    def nothing_to_win(self) -> bool:
        return self.cost("bound") > 0.6 * self.best_peer.cost or self.best_peer.cost < 0.2

    def cost(self, name: str = "dra") -> float:
        return self.results[name].cost

    def ratio(self, name: str = "dra") -> float:
        return self.cost(name) / self.best_peer.cost if self.best_peer.cost else math.inf

    @property
    def late_ratio(self) -> float:
        return self.cost("late dra") / min(self.cost(f"late {name}") for name in cpu_peers())

    @property
    def cold_ratio(self) -> float:
        own, reactive = self.cost("cold dra"), self.cost("cold reactive")
        return own / reactive if reactive else math.inf if own else 1.0

    def capacity(self) -> int | None:
        """The CPUs with which the best fixed split matches dra; None if no number does."""
        config, model = self.scenario.config, queues_of(self.scenario)
        bounds = Layout(config, model).cpu
        unlimited = replace(bounds, maximum=np.full_like(bounds.maximum, 8 * bounds.total))
        goal = self.cost() * (model.steps - warmup_steps(config, model))
        splits = model.best_splits(unlimited, prices_of(config, model))
        return next((int(counts.sum()) for counts, cost in splits if cost <= goal), None)


def measure_rows(plans: Sequence[tuple[Scenario, Runs, Runs]], processes: int | None) -> list[Row]:
    """Each plan holds a scenario, its rivals' runs, which may be cached, and runs made afresh."""
    results: list[dict[str, Result]] = [{} for _ in plans]
    jobs = {}
    for index, (_, rivals, fresh) in enumerate(plans):
        keys = {id(scenario): scenario for scenario, _ in rivals.values()}
        digests = {key: scenario_digest(scenario) for key, scenario in keys.items()}
        for label, (scenario, name) in rivals.items():
            path = entry(digests[id(scenario)], str(name))
            if known := read(path):
                results[index][label] = known
            else:
                jobs[index, label] = partial(measure, scenario, name, path)
        jobs |= {(index, label): partial(measure, *run) for label, run in fresh.items()}
    print(f"{len(jobs)} runs to make, {sum(map(len, results))} cached", file=sys.stderr)
    for (index, label), result in zip(jobs, in_parallel([*jobs.values()], processes), strict=True):
        results[index][label] = result
    return [Row(plan[0], found) for plan, found in zip(plans, results, strict=True)]


def plan(
    scenario: Scenario, policy: str | Rule, with_late: bool, in_full: bool
) -> tuple[Scenario, Runs, Runs]:
    rivals: dict[str, tuple[Scenario, str | Rule]] = {
        name: (scenario, name) for name in (*cpu_peers(), *REFERENCES)
    }
    fresh: dict[str, tuple[Scenario, str | Rule]] = {"dra": (scenario, policy)}
    if with_late:
        delayed = late(scenario)
        rivals |= {f"late {name}": (delayed, name) for name in cpu_peers()}
        fresh["late dra"] = delayed, policy
    if in_full:
        cold = opening(scenario, COLD_START_S)
        fresh |= {"cold dra": (cold, policy), "cold reactive": (cold, "reactive")}
        fresh["unlearned"] = scenario, "dra-unlearned"
    return scenario, rivals, fresh


def markdown(lines: Sequence[Mapping[str, str]]) -> str:
    """A table with the first line's keys as its header, padded to read well as plain text."""
    widths = {key: max(len(key), 3, *(len(line[key]) for line in lines)) for key in lines[0]}
    right = {key: lines[0][key][:1].isdigit() for key in widths}
    rule = {key: "-" * (width - 1) + (":" if right[key] else "-") for key, width in widths.items()}
    return "\n".join(
        "| "
        + " | ".join(line[k].rjust(w) if right[k] else line[k].ljust(w) for k, w in widths.items())
        + " |"
        for line in ({key: key for key in widths}, rule, *lines)
    )


def figure(cost: float) -> str:
    return f"{cost:,.0f}" if cost >= 100 else f"{cost:.1f}" if cost >= 10 else f"{cost:.2f}"


def cost_line(row: Row) -> dict[str, str]:
    return {
        "Scenario": row.scenario.name,
        "Best peer": row.best_peer.policy,
        "Its cost": figure(row.best_peer.cost),
        "dra": figure(row.cost()),
        "Ratio": f"{row.ratio():.2f}",
        **{
            n: figure(row.cost(n)) for n in ("unlearned", *REFERENCES, "static") if n in row.results
        },
    }


def detail_line(row: Row) -> dict[str, str]:
    own, config = row.results["dra"], row.scenario.config
    assert config.simulation
    line = {
        "Scenario": row.scenario.name,
        "Pools": str(len(config.pools)),
        "CPUs": str(config.simulation.cpus),
        "Fixed split needs": str(row.capacity() or "no number"),
        "Looks/s": f"{own.looks_per_second:.1f}",
        "Writes/s": f"{own.writes_per_second:.1f}",
        "Moves/s": f"{own.transfers_per_second:.1f}",
    }
    if "late dra" in row.results:
        line["Late ÷ best late peer"] = f"{row.late_ratio:.2f}"
    if "cold dra" in row.results:
        line["First minute ÷ reactive"] = f"{row.cold_ratio:.2f}"
    return line


def targets(rows: Sequence[Row], calm: Result | None) -> Iterator[tuple[str, float, float]]:
    """Each is a description, the measured value, and the most that it may be."""
    contested = [row for row in rows if not row.nothing_to_win]
    apart = [row for row in rows if row.nothing_to_win]
    if contested:
        yield "Cost ÷ best peer", geometric_mean(row.ratio() for row in contested), 0.40
        worst = max(contested, key=Row.ratio)
        yield f"The worst scenario ({worst.scenario.name})", worst.ratio(), 0.80
        for name, rival in (("curve", "`curve`"), ("unlearned", "itself with learning off")):
            if name in rows[0].results:
                ratio = geometric_mean(row.cost() / row.cost(name) for row in contested)
                yield f"Cost ÷ {rival}", ratio, 0.90
        if "late dra" in rows[0].results:
            ratio = geometric_mean(row.late_ratio for row in contested)
            yield "Cost ÷ best peer, with late moves and cold caches", ratio, 0.50
    yield "Scenarios with nothing to win", len(apart), 3
    for row in apart:
        most = max(1.05 * row.best_peer.cost, row.best_peer.cost + 0.05)
        yield f"Cost in {row.scenario.name}: within 5% or 0.05 of the best peer", row.cost(), most
    if "cold dra" in rows[0].results:
        worst = max(rows, key=lambda row: row.cold_ratio)
        yield f"First minute ÷ `reactive`, at worst ({worst.scenario.name})", worst.cold_ratio, 1.0
    if calm:
        yield "Looks per interval on a calm host", calm.looks_per_second, 1.0


def report(rows: Sequence[Row], calm: Result | None, skipped: Sequence[str]) -> str:
    verdicts = [
        {
            "Target": text,
            "Measured": f"{value}" if isinstance(value, int) else f"{value:,.3f}",
            "At most": f"{most}" if isinstance(most, int) else f"{most:,.2f}",
            "Verdict": "met" if value <= most else "MISSED",
        }
        for text, value, most in targets(rows, calm)
    ]
    parts = [markdown(verdicts), "Ratios over scenarios are geometric means."]
    for title, apart in (("Cost per second:", False), ("With nothing to win:", True)):
        if lines := [cost_line(row) for row in rows if row.nothing_to_win == apart]:
            parts += [title, markdown(lines)]
    looks = fmean(row.results["dra"].looks_per_second for row in rows)
    parts += [f"dra looks {looks:.1f} times a second on average:"]
    parts += [markdown([detail_line(row) for row in rows])]
    if public := [row.scenario.name for row in rows if row.scenario.note]:
        parts += [
            f"In {', '.join(public)}, requests are from public traces and CPU demand is modelled."
        ]
    if skipped:
        parts += [f"Skipped for want of public traces (--traces DIR): {', '.join(skipped)}."]
    return "\n\n".join(parts) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--traces", type=Path, metavar="DIR", help="the folder of public request traces")
    add("--seed", type=int, help=f"default: 0, or {DEVELOPMENT_SEED} with --develop")
    add("--develop", action="store_true", help="score one policy on the development suite")
    add("--late", action="store_true", help="with --develop: also with late moves")
    add("--policy", default="dra", help="the policy under test: a name, or MODULE:FACTORY")
    add("--only", action="append", metavar="SCENARIO", help="may be repeated")
    add("--processes", type=int, help="default: one per CPU")
    add("--markdown", type=Path, metavar="FILE", help="also write the tables here")
    add("--plot", type=Path, metavar="FILE", help="write a plot, as SVG or PNG")
    arguments = parser.parse_args()
    known = DEVELOPMENT if arguments.develop else SUITE
    if unknown := set(arguments.only or ()) - set(known):
        parser.error(f"no scenario {unknown.pop()!r}; use {', '.join(known)}")
    arguments.recipes = [known[name] for name in arguments.only or known]
    if arguments.seed is None:
        arguments.seed = DEVELOPMENT_SEED if arguments.develop else 0
    return arguments


def main() -> None:
    arguments, began_s = parse_arguments(), time.monotonic()
    policy, in_full = arguments.policy, not arguments.develop
    if ":" in policy:
        policy = Rule(resolve_name(policy), "own")
    else:
        variants(policy)
    plans, skipped = [], []
    for recipe in arguments.recipes:
        try:
            scenario = recipe.scenario(arguments.seed, arguments.traces)
        except MissingTracesError:
            if arguments.traces or arguments.only:
                raise
            skipped.append(recipe.name)
        else:
            plans.append(plan(scenario, policy, in_full or arguments.late, in_full))
    rows = measure_rows(plans, arguments.processes)
    text = report(rows, measure(CALM.scenario(arguments.seed), policy), skipped)
    print(text)
    if arguments.markdown:
        arguments.markdown.write_text(text, encoding="utf-8")
    if arguments.plot:
        from policies_plot import plot

        names = ("dra", "curve", "shared")
        contested = [row for row in rows if not row.nothing_to_win]
        plot({r.scenario.name: {n: r.ratio(n) for n in names} for r in contested}, arguments.plot)
    print(f"Took {time.monotonic() - began_s:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except DraError as error:
        sys.exit(str(error))
