"""Results as JSON and as tables."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec.structs import replace
from rich import box
from rich.console import Console
from rich.table import Table

from dra_daemon.config.wording import printable
from dra_daemon.service.text import counted
from dra_daemon.units import format_size
from dra_sim.layout import host_of
from dra_sim.ledger import warmup_steps
from dra_sim.run import Result
from dra_sim.scenario import Scenario

if TYPE_CHECKING:
    from dra_sim.selfish import SelfishResult

_INTERNAL_FIELDS = ("step_s", "allocations")
_FORMULA_SIGNS = ("=", "+", "-", "@")
_KERNEL_CAVEAT = (
    "These figures are simulated. Only pools that share are charged for waiting at\n"
    "wake-up, which flatters a split. A real kernel may rank them differently."
)
_MEANINGS = {
    "static": "the best fixed split",
    "kernel-none": "no controls",
    "kernel-weights": "CPUWeight by weight",
    "kernel-idle": "the same, lightest idle",
    "shared": "no partition, ideal weights",
    "bound": "the limit for any policy",
}


def plain_console() -> Console:
    """Names from users' files are never read as markup."""
    return Console(markup=False, highlight=False, emoji=False)


def print_remarks(scenario: Scenario) -> None:
    for remark in scenario.remarks:
        click.echo(printable(remark), err=True)


def write_timeline(path: Path, result: Result) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("time", "pool", "cpus", "memory"))
        for time_s, pool, *held in result.timeline():
            # The apostrophe keeps a spreadsheet from running a name as a formula.
            writer.writerow((time_s, "'" * pool.lstrip().startswith(_FORMULA_SIGNS) + pool, *held))


def print_json(results: "Sequence[Result | SelfishResult]", note: str = "") -> None:
    brief = [replace(r, allocations=()) if isinstance(r, Result) else r for r in results]
    rows = [
        {key: value for key, value in row.items() if key not in _INTERNAL_FIELDS}
        for row in msgspec.to_builtins(brief)
    ]
    click.echo(json.dumps({"results": rows, **({"note": note} if note else {})}, indent=2))


def print_table(scenario: Scenario, results: Sequence[Result]) -> None:
    table = _table("cost", "waiting", "moves/s", "looks/s")
    for result in results:
        meaning = _MEANINGS.get(result.policy, result.variant * (result.variant != result.policy))
        figures = result.cost, result.waiting, result.transfers_per_second, result.looks_per_second
        label = f"{result.policy} ({meaning})" if meaning else result.policy
        table.add_row(label, *(f"{figure:,.2f}" for figure in figures))
    console = plain_console()
    console.print(printable(headline(scenario)), table, sep="\n")
    console.print("Cost is weighted waiting tasks plus the cost of moves, per second.", style="dim")
    if scenario.shares or any(result.variant.startswith("kernel-") for result in results):
        console.print(_KERNEL_CAVEAT, style="dim")
    if scenario.note:
        console.print(printable(scenario.note))


def print_balancers(results: "Sequence[SelfishResult]") -> None:
    table = _table("cost", *results[0].cost_by_load, "unfinished")
    for result in results:
        costs = (f"{cost:,.1f}" for cost in (result.cost, *result.cost_by_load.values()))
        table.add_row(result.policy, *costs, str(result.unfinished_jobs))
    console = plain_console()
    console.print(table)
    console.print("Cost is a job's mean completion time in quanta, over all loads.", style="dim")


def headline(scenario: Scenario) -> str:
    model = scenario.model()
    host = host_of(scenario.config, model)
    memory = f" and {format_size(host.memory_bytes)}" if host.memory_bytes else ""
    warmup_s = warmup_steps(scenario.config, model) * model.step_s
    warmup = f" after {warmup_s:,g} s of warm-up" if warmup_s else ""
    scored_s = round(model.steps * model.step_s - warmup_s, 1)
    pools, cpus = counted(len(host.pools), "pool"), counted(len(host.cpus), "CPU")
    return f"{scenario.name}: {pools} on {cpus}{memory}, {scored_s:,.10g} s{warmup}"


def _table(*columns: str) -> Table:
    table = Table("policy", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right", overflow="fold")
    return table
