"""`dra simulate`. Imports are inside functions, so that `dra --help` stays quick."""

from pathlib import Path

import click

from dra_daemon.cli.options import json_option
from dra_daemon.config.directories import DEFAULT_CONFIG

_PATH = click.Path(path_type=Path, readable=False)
traces_option = click.option(
    "--traces", metavar="DIR", type=_PATH, help="The folder of public request traces."
)


@click.command()
@click.argument("source", metavar="FILE_OR_BUILTIN", required=False)
@click.option(
    "--policy",
    "policies",
    metavar="NAME",
    multiple=True,
    help="A policy to run; repeat to compare. A family such as buffer gives its best variant.",
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Fixes the random arrivals.")
@json_option
@click.option("--timeline", metavar="CSV", type=_PATH, help="Write one policy's allocations here.")
@traces_option
@click.option("--recorded", is_flag=True, help="Replay this host's recorded history.")
@click.option("--config", "config_path", type=_PATH, help="FILE, or a policy for --recorded.")
@click.option("--list", "listing", is_flag=True, help="List built-in scenarios and policies.")
@click.option("--print", "printing", is_flag=True, help="Print a built-in scenario's file.")
def simulate(
    source: str | None,
    policies: tuple[str, ...],
    seed: int,
    as_json: bool,
    timeline: Path | None,
    traces: Path | None,
    recorded: bool,
    config_path: Path | None,
    listing: bool,
    printing: bool,
) -> None:
    """Compare policies on a simulated host.

    FILE is a policy file with `simulation:`. Try `dra simulate demo`.
    """
    if config_path and not (recorded or source):
        source, config_path = str(config_path.absolute()), None
    if not listing and (source is not None) == recorded:
        raise click.UsageError("give either a scenario or --recorded; try `dra simulate demo`")
    if config_path and not recorded:
        raise click.UsageError("give the scenario once: as an argument, or with --config")
    if printing and recorded:
        raise click.UsageError("--print is for a built-in scenario; drop it or --recorded")
    if timeline == Path("-"):
        raise click.UsageError("--timeline needs a file, since the results go to standard output")
    if timeline and len(policies) > 1:
        raise click.UsageError("--timeline is for one policy; give --policy once")

    from dra_sim import comparison

    request = comparison.Request(policies, seed, as_json, timeline)
    if listing:
        comparison.list_choices()
    elif source is None:
        from dra_sim.recorded import recorded_scenario

        request.check_policies()
        comparison.compare(recorded_scenario(config_path or DEFAULT_CONFIG, seed), request)
    elif printing:
        comparison.print_built_in(source)
    else:
        comparison.simulate(source, traces, request)
