"""`dra restore`"""

import os
from pathlib import Path

import click

from dra_daemon.cli.options import config_option
from dra_daemon.config.directories import DEFAULT_CONFIG


@click.command()
@config_option
@click.option(
    "--after-exit",
    is_flag=True,
    help="For the unit's ExecStopPost: after a crash, keep the CPU split for the restart.",
)
def restore(config_path: Path, after_exit: bool) -> None:
    """Put back every setting that dra changed.

    Works with a broken policy file. A running daemon stays in dry-run until `dra resume`.
    """
    from dra_daemon.service.recovery import restore_after_exit, restore_now

    if config_path != DEFAULT_CONFIG and not config_path.exists():
        click.echo(f"dra: {config_path} does not exist, so the default folders are used", err=True)
    outcome = (
        restore_after_exit(config_path, os.environ) if after_exit else restore_now(config_path)
    )
    if outcome:
        click.echo(outcome)
