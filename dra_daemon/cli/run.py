"""`dra run`"""

import sys
from pathlib import Path

import click

from dra_daemon.cli.options import config_option
from dra_daemon.cli.quantities import DURATION


@click.command()
@config_option
@click.option("--dry-run", is_flag=True, help="Log the moves it would make, and change nothing.")
@click.option("--duration", "duration_s", type=DURATION, help="Stop after this long, such as 10m.")
def run(config_path: Path, dry_run: bool, duration_s: float | None) -> None:
    """Run the daemon in the foreground."""
    from dra_daemon.service.run import run

    sys.exit(run(config_path, dry_run, duration_s))
