"""The `dra` command. Each subcommand's module is imported only when it is needed."""

import os
import sys
from pkgutil import resolve_name

import click

from dra_daemon import __version__
from dra_daemon.errors import DraError, NoPermissionError

_COMMANDS = {
    "check": "dra_daemon.cli.check:check",
    "explain": "dra_daemon.cli.explain:explain",
    "init": "dra_daemon.cli.init:init",
    "pause": "dra_daemon.cli.overrides:pause",
    "pin": "dra_daemon.cli.overrides:pin",
    "reload": "dra_daemon.cli.reload:reload",
    "restore": "dra_daemon.cli.restore:restore",
    "resume": "dra_daemon.cli.overrides:resume",
    "run": "dra_daemon.cli.run:run",
    "status": "dra_daemon.cli.status:status",
    "trial": "dra_daemon.cli.trial:trial",
    "unpin": "dra_daemon.cli.overrides:unpin",
}


def _added_commands() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group="dra.commands")}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS | _added_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        target = _COMMANDS.get(cmd_name) or _added_commands().get(cmd_name)
        return resolve_name(target) if target else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except DraError as error:
            message, exit_code = str(error), error.exit_code
        except PermissionError as error:
            message, exit_code = f"{error}. Run it as root.", NoPermissionError.exit_code
        except BrokenPipeError:
            raise  # click ends quietly, as `dra status | head` should
        except OSError as error:
            message, exit_code = str(error), DraError.exit_code
        click.echo(f"dra: {message}", err=True)
        sys.exit(exit_code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dra")
def dra() -> None:
    """Move CPUs and memory between a host's pools, to where they are worth most."""


def main() -> None:
    # The arrays are tiny: BLAS threads would only spin. This must precede numpy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    dra(prog_name="dra")
