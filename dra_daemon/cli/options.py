"""Options that several commands share."""

from pathlib import Path

import click

from dra_daemon.config.directories import DEFAULT_CONFIG
from dra_daemon.errors import DraError

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path, readable=False),
    default=DEFAULT_CONFIG,
    show_default=True,
    help="The policy file.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def complete_pool(context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    """For `shell_complete=` on an argument that names a pool."""
    from dra_daemon.config.load import load

    try:
        pools = load(context.params.get("config_path") or DEFAULT_CONFIG).config.pools
    except (DraError, OSError):
        return []
    return [name for name in pools if name.startswith(start)]
