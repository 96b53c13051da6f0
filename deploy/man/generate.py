"""Write dra(8) and dra.yaml(5) below a folder, from the commands' help and the policy's types."""

import sys
from collections.abc import Iterator
from inspect import cleandoc
from pathlib import Path
from typing import Literal

import click
from msgspec import NODEFAULT

from dra_daemon import __version__
from dra_daemon.cli import dra
from dra_daemon.config.encode import to_plain
from dra_daemon.config.schema import Config
from dra_daemon.config.section import Section
from dra_daemon.config.shapes import all_keys


def escaped(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("\b\n", "")
    return "\n".join(rf"\&{line}" if line else ".PP" for line in text.splitlines())


def commands() -> Iterator[str]:
    parent = click.Context(dra, info_name="dra")
    for name in dra.list_commands(parent):
        command = dra.get_command(parent, name)
        assert command
        context = click.Context(command, parent, info_name=name)
        yield f".SS dra {name} {escaped(' '.join(command.collect_usage_pieces(context)))}"
        yield escaped(cleandoc(command.help or ""))
        for parameter in command.params:
            if isinstance(parameter, click.Option) and (
                record := parameter.get_help_record(context)
            ):
                yield f".TP\n.B {escaped(record[0])}\n{escaped(record[1])}"


def keys() -> Iterator[str]:
    for key, field, shape in all_keys(Config):
        sentences = [shape.meta("description") or ""]
        if shape.kind is Literal:
            sentences.append(f"One of: {', '.join(map(str, shape.args))}.")
        if field.default not in (None, NODEFAULT, (), frozenset()) and not shape.is_a(Section):
            default = to_plain(field.default)
            sentences.append(f"Default: {str(default).lower() if shape.kind is bool else default}.")
        yield f".TP\n.B {'.'.join(key)}\n{escaped(' '.join(sentences).strip())}".strip()


def main(folder: Path) -> None:
    for page, entries in (("dra.8", commands()), ("dra.yaml.5", keys())):
        template = Path(__file__).with_name(f"{page}.in").read_text()
        target = folder / f"man{page[-1]}" / page
        target.parent.mkdir(parents=True, exist_ok=True)
        text = template.replace("@VERSION@", __version__).replace("@ENTRIES@", "\n".join(entries))
        target.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
