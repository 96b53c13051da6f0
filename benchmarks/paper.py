"""The paper's Table 1 through the real loop, with 95% confidence intervals over seeds.

All policies get the same arrivals for a seed. A full run takes about 20 core-minutes.
"""

import math
import time
from collections.abc import Iterable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import NormalDist, fmean, median, stdev
from typing import Any

import click
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.config.frl import Membership
from dra_daemon.config.values import Seconds
from dra_sim.built_ins import built_ins
from dra_sim.parallel import in_parallel
from dra_sim.run import run

SCENARIOS = "paper", "paper-costly"
IGNORE_TRANSFER_COST = "static", "reactive"
POLICIES = *IGNORE_TRANSFER_COST, "frl", "dra"
_TD = {"solver": "td", "monotone": False}
_GREEDY = {**_TD, "observe": "none", "always_greedy": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "td": _TD,
    "unshared": {"sharing": 0.0, "monotone": False},
    "greedy": _GREEDY,
    "greedy-others": {**_GREEDY, "others_input": True},
    "tuned": {**_TD, "membership": Membership(tuning_rate=0.1)},
    "rounds": {"rounds": 3, "min_round": Seconds(13_000), "max_round": Seconds(13_000)},
    "self-timed": {"min_round": Seconds(3600)},
}
"""Changes to the settings of frl."""


class Run(Struct, frozen=True):
    scenario: str
    row: str
    seed: int
    weighted_waiting: float
    transfers_per_second: float
    cpu_s: float


class Runs:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        lines = path.read_bytes() if path and path.exists() else b""
        finished = msgspec.json.Decoder(Run).decode_lines(lines)
        self._finished = {(one.scenario, one.row, one.seed): one for one in finished}

    def complete(self, wanted: Iterable[tuple[str, str, int]]) -> None:
        keys = dict.fromkeys(_key(*one) for one in wanted)
        missing = [key for key in keys if key not in self._finished]
        if missing:
            jobs = [partial(self._measure_and_keep, *key) for key in missing]
            self._finished.update(zip(missing, in_parallel(jobs), strict=True))

    def get(self, scenario: str, row: str, seed: int) -> Run:
        return self._finished[_key(scenario, row, seed)]

    def _measure_and_keep(self, scenario: str, row: str, seed: int) -> Run:
        result = measure(scenario, row, seed)
        if self._path:
            with self._path.open("ab") as file:
                file.write(msgspec.json.encode(result) + b"\n")
        return result


def _key(scenario: str, row: str, seed: int) -> tuple[str, str, int]:
    return SCENARIOS[0] if row in IGNORE_TRANSFER_COST else scenario, row, seed


def measure(name: str, row: str, seed: int) -> Run:
    scenario = built_ins()[name](seed)
    settings = replace(scenario.config.frl, **VARIANTS.get(row, {}))
    scenario = replace(scenario, config=replace(scenario.config, frl=settings))
    started_s = time.process_time()
    result = run(scenario, "frl" if row in VARIANTS else row)
    cpu_s = time.process_time() - started_s
    return Run(name, row, seed, result.weighted_waiting, result.transfers_per_second, cpu_s)


def margin(samples: list[float], digits: int) -> str:
    """Half of the 95% interval of the mean, by Student's t. One sample has none."""
    if len(samples) < 2:
        return ""
    degrees, z = len(samples) - 1, NormalDist().inv_cdf(0.975)
    # From four degrees of freedom on, this series is within 1%.
    series = z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    t = {1: 12.706, 2: 4.303, 3: 3.182}.get(degrees, series)
    return f" ± {t * stdev(samples) / math.sqrt(len(samples)):.{digits}f}"


def table_row(runs: Runs, scenario: str, row: str, seeds: range) -> str:
    per_transfer = 2 * built_ins()[scenario](0).config.transfer_cost.cpu
    own, reactive = ([runs.get(scenario, r, seed) for seed in seeds] for r in (row, "reactive"))
    costs, baseline = (
        [one.weighted_waiting + per_transfer * one.transfers_per_second for one in group]
        for group in (own, reactive)
    )
    ratio = fmean(costs) / fmean(baseline)
    # The delta method, on pairs that share their arrivals.
    errors = [(a - ratio * b) / fmean(baseline) for a, b in zip(costs, baseline, strict=True)]
    cells = (
        scenario,
        row,
        f"{fmean(costs):.2f}{margin(costs, 2)}",
        f"{ratio:.3f}{margin(errors, 3)}",
        f"{fmean(one.transfers_per_second for one in own):.2f}",
        f"{median(one.cpu_s for one in own):.0f}",
    )
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.option("--seeds", default=10, type=click.IntRange(min=1), help="How many, counted from 0.")
@click.option("--scenario", "scenarios", multiple=True, type=click.Choice(SCENARIOS))
@click.option("--row", "rows", multiple=True, type=click.Choice([*POLICIES, *VARIANTS]))
@click.option("--variants", is_flag=True, help="Compare frl's variants, not the four policies.")
@click.option(
    "--resume",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep finished runs in this file and skip those in it. Delete it when the code changes.",
)
def main(
    seeds: int,
    scenarios: tuple[str, ...],
    rows: tuple[str, ...],
    variants: bool,
    resume: Path | None,
) -> None:
    scenarios = scenarios or SCENARIOS
    rows = rows or (("frl", *VARIANTS) if variants else POLICIES)
    runs = Runs(resume)
    runs.complete((s, r, n) for n, s, r in product(range(seeds), scenarios, (*rows, "reactive")))
    click.echo("| Scenario | Policy | Cost | ÷ reactive | Transfers/s | CPU s per run |")
    click.echo("|---|---|--:|--:|--:|--:|")
    for scenario, row in product(scenarios, rows):
        click.echo(table_row(runs, scenario, row, range(seeds)))


if __name__ == "__main__":
    main()
