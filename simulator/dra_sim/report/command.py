"""`dra report`. Imports are inside the function, so that `dra --help` stays quick."""

from pathlib import Path

import click

from dra_daemon.cli.options import config_option, json_option
from dra_daemon.cli.quantities import DURATION
from dra_sim.command import traces_option

_DEFAULT_OUTPUT = Path("dra-report.html")


@click.command()
@click.argument("source", metavar="[FILE_OR_BUILTIN]", required=False)
@config_option
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    help=f"The page to write.  [default: {_DEFAULT_OUTPUT}; none with --json]",
)
@click.option(
    "--last", "span_s", type=DURATION, default="24h", show_default=True, help="How much history."
)
@click.option("--seed", type=click.IntRange(0), default=0, help="Fixes a scenario's arrivals.")
@traces_option
@json_option
def report(
    source: str | None,
    config_path: Path,
    output: Path | None,
    span_s: float,
    seed: int,
    traces: Path | None,
    as_json: bool,
) -> None:
    """Write a page on who waited while who ran, and what dra did or would have done.

    It is made from this host's history, or from a simulation of the scenario given.
    """
    if output and (output == Path("-") or not output.parent.is_dir()):
        raise click.UsageError(f"--output {output}: name a file in a folder that exists")
    if output and output.is_file() and output.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError(f"--output {output} would overwrite a file that is not a page")

    import msgspec

    from dra_sim.report.findings import findings_of

    if source is None:
        from dra_sim.report.from_history import story_of_history

        story = story_of_history(config_path, span_s)
    else:
        from dra_sim.report.from_simulation import story_of_simulation

        story = story_of_simulation(source, seed, traces)
    findings = findings_of(story)
    if output or not as_json:
        from dra_sim.report.page import page_of

        output = output or _DEFAULT_OUTPUT
        output.write_text(page_of(story, findings), encoding="utf-8")
    click.echo(msgspec.json.encode(findings) if as_json else f"{findings.verdict}\nWrote {output}")
