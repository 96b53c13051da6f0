"""`dra reload`"""

from pathlib import Path

import click

from dra_daemon.cli.options import config_option


@click.command()
@config_option
def reload(config_path: Path) -> None:
    """Apply the edited policy file, or say why not.

    If the file has a mistake, the old policy stays in force.
    """
    from dra_daemon.cli.connect import tell
    from dra_daemon.service.protocol import Reload

    tell(config_path, Reload())
