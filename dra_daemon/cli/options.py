"""Options that several commands share."""

from pathlib import Path

import click

from dra_daemon.config.directories import DEFAULT_CONFIG

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path, readable=False),
    default=DEFAULT_CONFIG,
    show_default=True,
    help="The policy file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
