"""Find the daemon that a command is meant for."""

from pathlib import Path

import click
import msgspec

from dra_daemon.config.directories import DEFAULT_CONFIG, DEFAULT_RUNTIME_DIR, find_runtime_dir
from dra_daemon.config.wording import printable
from dra_daemon.errors import InputError
from dra_daemon.service.client import ask
from dra_daemon.service.protocol import SOCKET_NAME, Request


def runtime_dir_of(config_path: Path) -> Path:
    if config_path == DEFAULT_CONFIG:
        if (DEFAULT_RUNTIME_DIR / SOCKET_NAME).exists():
            return DEFAULT_RUNTIME_DIR
    elif not config_path.is_file():
        # A mistyped path must not send the command to the host's own daemon.
        raise InputError(f"there is no file {config_path}; give the daemon's policy file")
    return find_runtime_dir(config_path)


def tell(config_path: Path, request: Request) -> None:
    click.echo(printable(ask(runtime_dir_of(config_path), request, str)))


def print_json(report: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(report)).decode())
