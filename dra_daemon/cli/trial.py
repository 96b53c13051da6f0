"""`dra trial`"""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dra_daemon.cli.options import config_option, json_option
from dra_daemon.cli.quantities import DURATION

if TYPE_CHECKING:
    from dra_daemon.service.protocol import Against, TrialReport

_POLL_S = 1.0


@click.command()
@click.option("--for", "duration_s", type=DURATION, help="Start a trial this long, such as 2h.")
@click.option(
    "--against",
    type=click.Choice(["off", "weights"]),
    help="Compare with dra off, or with kernel weights alone.  [default: off]",
)
@click.option("--no-wait", is_flag=True, help="Return once it has started.")
@click.option("--cancel", is_flag=True, help="End the running trial.")
@config_option
@json_option
def trial(
    duration_s: float | None,
    against: "Against | None",
    no_wait: bool,
    cancel: bool,
    config_path: Path,
    as_json: bool,
) -> None:
    """Measure what dra gains on this host, by turning it on and off at random.

    A trial changes the host even if the policy is in dry-run, and ends in the mode that it began
    in. It runs in the daemon, so closing the terminal does not stop it. Without options, this
    shows the latest trial.
    """
    from dra_daemon.cli.connect import print_json, runtime_dir_of
    from dra_daemon.cli.trial_view import render
    from dra_daemon.service import protocol
    from dra_daemon.service.client import ask

    if duration_s is None and (against or no_wait):
        raise click.UsageError("say how long the trial runs, as in --for 2h")
    if duration_s and cancel:
        raise click.UsageError("give either --for or --cancel")
    if duration_s and not protocol.SHORTEST_TRIAL_S <= duration_s <= protocol.LONGEST_TRIAL_S:
        raise click.BadParameter("a trial takes from 2m to 7d", param_hint="--for")
    runtime_dir = runtime_dir_of(config_path)
    if cancel:
        ask(runtime_dir, protocol.CancelTrial(), str)
    if duration_s:
        started = ask(runtime_dir, protocol.StartTrial(duration_s, against or "off"), str)
        click.echo(f"{started}\n`dra trial` shows it, and `dra trial --cancel` ends it.", err=True)
    report = _latest(runtime_dir, wait=bool(duration_s and not no_wait))
    return print_json(report) if as_json else click.echo(render(report))


def _latest(runtime_dir: Path, wait: bool) -> "TrialReport":
    from dra_daemon.service.client import NoAnswerError, ask
    from dra_daemon.service.protocol import ShowTrial, TrialReport

    while True:
        try:
            report = ask(runtime_dir, ShowTrial(), TrialReport)
            if report.state != "running" or not wait:
                return report
            time.sleep(_POLL_S)
        except NoAnswerError:  # The daemon may be busy putting settings back.
            if not wait:
                raise
            time.sleep(_POLL_S)
        except KeyboardInterrupt:
            click.echo("\nThe trial goes on without this command.", err=True)
            wait = False
