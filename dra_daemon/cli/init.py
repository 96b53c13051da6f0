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

    Its pools are the host's slices and services, or its processor sets, with weights guessed from
    their names. An existing file is never overwritten.
    """
    from dra_daemon.advice.discover import discover
    from dra_daemon.advice.draft import chosen, draft
    from dra_daemon.backends.direct.files import given_roots
    from dra_daemon.backends.linux.files import Roots
    from dra_daemon.config.document import policy_files
    from dra_daemon.config.wording import printable

    if not only_print and os.path.lexists(config_path):
        raise DraError(
            f"{config_path} exists, and init never overwrites. "
            "Edit it, or see a fresh draft with `dra init --print`."
        )
    found = discover(Roots(**given_roots()))
    text = draft(found)
    if only_print:
        click.echo(text, nl=False)
        return
    _create(config_path, text)
    pools = chosen(found)
    targets = ", ".join(pool.target for pool in pools)
    click.echo(f"Wrote {config_path}, in dry-run. Pools: {targets or 'none found; add yours'}.")
    for drop_in in policy_files(config_path)[1:]:
        click.echo(f"{printable(str(drop_in))} is merged over it, and may turn dry-run off.")
    if config_path == DEFAULT_CONFIG:
        uses_systemd = all(pool.key == "unit" for pool in pools)
        start = "`systemctl reload-or-restart dra`" if uses_systemd else "start or reload dra"
        click.echo(f"Review the weights, run `dra check`, then {start}.")
    else:
        click.echo(
            f"Review the weights, then run `dra check --config {shlex.quote(str(config_path))}`."
        )


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
    except PermissionError:
        raise
    except OSError as error:
        raise DraError(
            f"cannot create {path} ({error.strerror}). Name another file with --config."
        ) from None
    try:
        with file:
            file.write(text)
    except OSError:
        path.unlink()  # Half a policy would block the next attempt.
        raise
