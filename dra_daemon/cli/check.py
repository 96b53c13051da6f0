"""`dra check`."""

from pathlib import Path

import click

from dra_daemon.cli.options import config_option, json_option
from dra_daemon.errors import DraError


@click.command()
@config_option
@click.option("--offline", is_flag=True, help="Check only the files, not this host.")
@json_option
def check(config_path: Path, offline: bool, as_json: bool) -> None:
    """Check the policy against this host, changing nothing.

    Shows the policy after drop-ins, how much is left to move, what falls into `other`, what the
    host lacks and what would fight dra. A mistake exits with 78; warnings do not change the exit
    status.
    """
    import json

    from dra_daemon.advice.verdict import judge

    try:
        verdict = judge(config_path, offline)
    except DraError as error:
        if as_json:
            click.echo(json.dumps({"ok": False, "error": str(error)}))
        raise
    click.echo(json.dumps(verdict.as_json(), indent=2) if as_json else verdict.as_text())
