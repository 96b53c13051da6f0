"""`dra status`"""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import click

from dra_daemon.cli.options import config_option, json_option
from dra_daemon.errors import DraError

_REFRESH_S = 1.0


@click.command()
@config_option
@json_option
@click.option("--watch", is_flag=True, help="Refresh every second, with a map of cores.")
def status(config_path: Path, as_json: bool, watch: bool) -> None:
    """Show what each pool has, uses and waits for."""
    import msgspec

    from dra_daemon.cli.connect import print_json, runtime_dir_of
    from dra_daemon.cli.status_view import render
    from dra_daemon.service.client import ask
    from dra_daemon.service.protocol import Status, StatusReport

    runtime_dir = runtime_dir_of(config_path)
    report = ask(runtime_dir, Status(), StatusReport)
    if not watch:
        return print_json(report) if as_json else click.echo(render(report))

    def frame(width: int) -> str:
        try:
            report = ask(runtime_dir, Status(), StatusReport)
        except DraError as error:  # It may only be restarting.
            return msgspec.json.encode({"error": str(error)}).decode() if as_json else str(error)
        return msgspec.json.encode(report).decode() if as_json else render(report, width)

    with suppress(KeyboardInterrupt):
        if sys.stdout.isatty() and not as_json:
            _fill_the_screen(frame)
        while True:
            click.echo(frame(80) + ("" if as_json else "\n"))
            time.sleep(_REFRESH_S)
    return None


def _fill_the_screen(frame: Callable[[int], str]) -> NoReturn:
    from rich.live import Live
    from rich.text import Text

    with Live(screen=True, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            live.update(Text.from_ansi(frame(live.console.width)), refresh=True)
            time.sleep(_REFRESH_S)
