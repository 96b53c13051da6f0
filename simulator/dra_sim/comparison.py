"""What `dra simulate` does once its options are understood."""

import multiprocessing
import textwrap
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial
from pathlib import Path

import click
from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress

from dra_daemon.control.look import Look
from dra_daemon.errors import DraError
from dra_sim import demo, output
from dra_sim.built_ins import SELFISH, built_ins, scenario_named
from dra_sim.extensions import bundled_files
from dra_sim.parallel import started
from dra_sim.rules import unpartitioned
from dra_sim.rules.table import cpu_peers, rules, variants
from dra_sim.run import Result, by_policy, run_all, run_variant, variants_of
from dra_sim.scenario import Scenario
from dra_sim.suite.reported import SUITE


class Request(Struct, frozen=True):
    policies: tuple[str, ...]
    seed: int
    as_json: bool
    timeline: Path | None

    def check_policies(self) -> None:
        try:
            variants_of(self.policies)
        except DraError as error:
            raise click.UsageError(str(error)) from None


def simulate(source: str, traces_dir: Path | None, request: Request) -> None:
    if source == SELFISH:
        _compare_balancers(request)
        return
    request.check_policies()
    scenario = scenario_named(source, request.seed, traces_dir)
    if source == demo.DEMO.name and not (request.policies or request.as_json or request.timeline):
        demo.show(scenario)
    elif source in SUITE:
        compare(replace(scenario, policies=("dra", *cpu_peers(), "shared", "bound")), request)
    else:
        compare(scenario, request)


def compare(scenario: Scenario, request: Request) -> None:
    own = (scenario.config.policy,)
    policies = request.policies or (own if request.timeline else _usual_policies(scenario))
    if request.timeline:
        _check_destination(request.timeline, scenario)
    output.print_remarks(scenario)
    console = Console(stderr=True)
    if console.is_terminal:
        results = _run_with_progress(scenario, policies, console)
    else:
        results = run_all(scenario, policies)
    if request.timeline:
        output.write_timeline(request.timeline, results[0])
    if request.as_json:
        output.print_json(results, scenario.note)
    else:
        output.print_table(scenario, results)


def list_choices() -> None:
    families = sorted({name.partition("-")[0] for name in rules()} - set(rules()))
    sections = {
        "Scenarios": [*built_ins(), SELFISH],
        "Policies": list(rules()),
        "Families": [f"{name} ({len(variants(name))} variants)" for name in families],
    }
    for title, names in sections.items():
        lines = textwrap.wrap(", ".join(names), 76, break_on_hyphens=False)
        click.echo("\n  ".join([f"{title}:", *lines]))


def print_built_in(name: str) -> None:
    files = bundled_files()
    if name not in files:
        raise click.UsageError(f"--print needs a built-in that is a file: {', '.join(files)}")
    click.echo(files[name].read_text(encoding="utf-8"), nl=False)


def _usual_policies(scenario: Scenario) -> tuple[str, ...]:
    if scenario.policies:
        return scenario.policies
    if scenario.shares:
        return "dra", *variants("kernel")
    shared = ("shared",) if unpartitioned.applies_to(scenario.model()) else ()
    return tuple(dict.fromkeys((scenario.config.policy, "static", "reactive", *shared)))


def _check_destination(timeline: Path, scenario: Scenario) -> None:
    """Before the run, which may be long."""
    if timeline.is_dir() or not timeline.parent.is_dir():
        raise click.UsageError(f"--timeline {timeline}: name a file in a folder that exists")
    if timeline.exists() and any(timeline.samefile(source) for source in scenario.sources):
        raise click.UsageError(f"--timeline {timeline} would overwrite an input; name another file")


def _run_with_progress(
    scenario: Scenario, policies: Sequence[str], console: Console
) -> list[Result]:
    names, model = variants_of(policies), scenario.model()
    duration_s = model.steps * model.step_s
    reached_s = multiprocessing.RawArray("d", len(names))

    def note(index: int, look: Look) -> None:
        reached_s[index] = look.sample.time_s

    jobs = [partial(run_variant, scenario, n, (), [partial(note, i)]) for i, n in enumerate(names)]
    with started(jobs) as futures, Progress(console=console, transient=True) as progress:
        bar = progress.add_task("Simulating", total=duration_s * len(names))
        while wait(futures, timeout=0.1).not_done:
            times_s = (duration_s if f.done() else reached_s[i] for i, f in enumerate(futures))
            progress.update(bar, completed=sum(times_s))
        return by_policy(policies, [future.result() for future in futures])


def _compare_balancers(request: Request) -> None:
    from dra_sim.selfish import compare as compare_balancers

    if request.timeline:
        raise click.UsageError(f"{SELFISH} moves no CPUs, so it has no timeline; drop --timeline")
    with Console(stderr=True).status("Training the learners"):
        results = {result.policy: result for result in compare_balancers(request.seed)}
    if unknown := [name for name in request.policies if name not in results]:
        known = ", ".join(results)
        raise click.UsageError(f"{SELFISH} has no policy {unknown[0]!r}; use one of {known}")
    chosen = [results[name] for name in request.policies or results]
    if request.as_json:
        output.print_json(chosen)
    else:
        output.print_balancers(chosen)
