"""`dra init`."""

import os
import shlex
from pathlib import Path

import click

from dra_daemon.cli.options import config_option
from dra_daemon.config.directories import DEFAULT_CONFIG
from dra_daemon.errors import DraError


@click.command()
@config_option
@click.option("--print", "only_print", is_flag=True, help="Print the policy instead of saving it.")
def init(config_path: Path, only_print: bool) -> None:
    """Write a policy for this host, in dry-run.

    Its pools are the host's slices and busy services, watched for a second. An existing file is
    never overwritten.
    """
    import psutil

    from dra_daemon.advice.discover import discover
    from dra_daemon.advice.draft import draft, pools_that_fit
    from dra_daemon.backends.linux.files import Roots
    from dra_daemon.config.document import policy_files
    from dra_daemon.config.wording import printable

    if not only_print and os.path.lexists(config_path):
        raise DraError(
            f"{config_path} exists, and init never overwrites. "
            "Edit it, or see a fresh draft with `dra init --print`."
        )
    candidates = discover(Roots())
    cores = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    text = draft(candidates, cores)
    if only_print:
        click.echo(text, nl=False)
        return
    _create(config_path, text)
    targets = ", ".join(candidate.target for candidate in candidates[: pools_that_fit(cores)])
    click.echo(f"Wrote {config_path}, in dry-run. Pools: {targets or 'none found; add yours'}.")
    for drop_in in policy_files(config_path)[1:]:
        click.echo(f"{printable(str(drop_in))} is merged over it, and may turn dry-run off.")
    if config_path == DEFAULT_CONFIG:
        click.echo("Set the weights, run `dra check`, then `systemctl reload-or-restart dra`.")
    else:
        click.echo(
            f"Set the weights, then run `dra check --config {shlex.quote(str(config_path))}`."
        )


def _create(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("x", encoding="utf-8")
    try:
        with file:
            file.write(text)
    except OSError:
        path.unlink()  # Half a policy would block the next attempt.
        raise
