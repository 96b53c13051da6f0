"""YAML as a tree of text that remembers where each part was written.

Scalars stay text until the schema says what they are, so YAML's own guesses (`no` is false,
`010` is eight, `08:30` is a number) never apply.
"""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import yaml

from dra_daemon.config.directories import DEFAULT_CONFIG, INSTALLED_SAMPLES
from dra_daemon.config.wording import printable, quoted, shortened
from dra_daemon.errors import InputError, NoPermissionError
from dra_daemon.units import MIB

MAX_FILE_BYTES = MIB
MAX_DEPTH = 32
MAX_VALUES = 100_000
DROP_IN_FOLDER = "conf.d"

_Parser = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_PLAIN_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")
}

Key: TypeAlias = tuple[str | int, ...]


class Node(NamedTuple):
    value: "str | list[Node] | dict[str, Node] | None"
    """None is an explicit `null`. A key with nothing after it has the empty text."""
    file: Path
    line: int
    """For a mapping's value, the line of its key."""

    def mistake(self, key: Key, problem: str) -> InputError:
        dotted = ".".join(shortened(str(part)) for part in key)
        place = printable(f"{self.file}:{self.line}")
        return InputError(": ".join(filter(None, (place, dotted, printable(problem)))))

    def nearest(self, key: Key) -> "Node":
        """The node at `key`, or the closest one above it that was written."""
        node = self
        for part in key:
            if isinstance(node.value, dict) and str(part) in node.value:
                node = node.value[str(part)]
            elif isinstance(node.value, list) and part in range(len(node.value)):
                node = node.value[int(part)]
            else:
                break
        return node


def policy_files(path: Path) -> list[Path]:
    """The file, then the drop-ins beside it in name order."""
    folder = path.parent / DROP_IN_FOLDER
    try:
        names = sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        names = []
    # Names with a leading dot are editors' lock and swap files.
    drop_ins = [folder / name for name in names if re.fullmatch(r"[^.].*\.yaml", name)]
    if path == DEFAULT_CONFIG and not drop_ins and not os.path.lexists(path):
        return [next(filter(Path.exists, INSTALLED_SAMPLES), path)]
    return [path, *drop_ins]


def read_file(path: Path) -> bytes:
    shown = printable(str(path))
    try:
        # Opening a named pipe that has no writer would otherwise block for ever.
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                os.set_blocking(file.fileno(), True)
            data = file.read(MAX_FILE_BYTES + 1) or b""
    except PermissionError:
        raise NoPermissionError(f"{shown}: you may not read it. Run as root.") from None
    except OSError as error:
        fix = "Remove it" if path.parent.name == DROP_IN_FOLDER else "Name a policy file"
        if isinstance(error, FileNotFoundError) and path.parent.name != DROP_IN_FOLDER:
            fix = "Check the path, or write a policy with `dra init`"
        raise InputError(f"{shown}: {error.strerror}. {fix}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{shown}: larger than the limit of 1 MiB. Is it a policy file?")
    return data


def parse(data: bytes, file: Path) -> Node:
    try:
        return _Builder(yaml.parse(data, _Parser), file).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, data, file) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = f"not plain text ({error.reason}). Remove that character, or save as UTF-8."
        raise Node(None, file, line).mistake((), problem) from None


def merge(base: Node, later: Node) -> Node:
    """Mappings merge by key. Anything else, lists included, is replaced."""
    if isinstance(base.value, dict) and later.value == "":
        return base
    if not (isinstance(base.value, dict) and isinstance(later.value, dict)):
        return later
    merged = dict(base.value)
    for name, node in later.value.items():
        merged[name] = merge(merged[name], node) if name in merged else node
    return base._replace(value=merged)


class _Builder:
    """Counts while it reads, so that a hostile file is refused before it is expanded."""

    def __init__(self, events: Iterator[yaml.Event], file: Path) -> None:
        self._events = events
        self._file = file
        self._values = 0
        self._anchors: dict[str | None, tuple[Node, int, int]] = {}
        self._deepest = 0

    def document(self) -> Node:
        root = Node("", self._file, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, ())
                if node.value and root.value:
                    raise node.mistake((), "a second YAML document. Remove the `---` above it.")
                root = node if node.value else root
        return root

    def _node(self, event: yaml.Event, key: Key) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        node = Node(None, self._file, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"*{event.anchor} refers to nothing. Define &{event.anchor} above it."
                raise node.mistake(key, problem)
            anchored, values, depth = self._anchors[event.anchor]
            self._count(node, key, values, depth)
            return anchored
        if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
            raise node.mistake(key, f"the YAML tag {quoted(str(tag))} is not allowed. Remove it.")
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        # Long text counts as several values, or its aliases could add up to gigabytes.
        self._count(node, key, 1 + len(getattr(event, "value", "")) // 64, 0)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in ("~", "null", "Null", "NULL")
            node = Node(None if is_null else event.value, self._file, node.line)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = [self._node(item, (*key, i)) for i, item in enumerate(self._children())]
            node = Node(items, self._file, node.line)
        else:
            node = Node(self._mapping(key), self._file, node.line)
        if event.anchor:
            size = self._values - values_before, self._deepest - len(key)
            self._anchors[event.anchor] = (node, *size)
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, key: Key) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        for event in self._children():
            name = self._node(event, key)
            if not isinstance(name.value, str):
                raise name.mistake(key, "a key must be a name. Put it in quotes, or remove it.")
            here = (*key, name.value)
            if name.value in entries:
                first = entries[name.value].line
                raise name.mistake(here, f"repeated key, first on line {first}. Keep only one.")
            value = self._node(next(self._events), here).value
            entries[name.value] = Node(value, self._file, name.line)
        if (shared := entries.pop("<<", None)) is not None:
            for source in shared.value if isinstance(shared.value, list) else [shared]:
                if not isinstance(source.value, dict):
                    raise shared.mistake(key, "`<<` merges mappings. Write `<<: *anchor`.")
                for inherited, node in source.value.items():
                    entries.setdefault(inherited, node)
        return entries

    def _count(self, node: Node, key: Key, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, len(key) + depth)
        if self._deepest > MAX_DEPTH:
            raise node.mistake(key[:3], f"nested more than {MAX_DEPTH} deep. Check the brackets.")
        if self._values > MAX_VALUES:
            raise node.mistake(
                key[:3],
                f"more than {MAX_VALUES:,} keys and values once aliases are expanded. "
                "Use fewer aliases, and at most 1,024 pools.",
            )


_SYNTAX_FIXES = (
    (r"^ *\t", "Indent with spaces, not tabs."),
    (r"^[^#]*[^\S \t]", "This line has a non-breaking or other unusual space. Retype it."),
    (r"^```", "Remove the Markdown fence."),
    (r"^\s*\w+:[^\s:]", "Put a space after the colon."),
    (r"^\s*\w+\s*=", "Write `key: value`, not `key = value`."),
    (r":\s+[%@`*]", "Put the value in quotes."),
)


def _syntax_mistake(error: yaml.MarkedYAMLError, data: bytes, file: Path) -> InputError:
    lines = data.decode(errors="replace").splitlines()
    found = error.problem_mark.line if error.problem_mark else 0
    began = error.context_mark.line if error.context_mark else found
    # The parser notices an unclosed bracket or quote, or a missing colon, only further down.
    if re.search("flow|quoted|simple key", error.context or ""):
        found = began
    problem = f"not valid YAML ({error.problem})."
    for number in (found, found - 1):
        for pattern, fix in _SYNTAX_FIXES:
            if number in range(len(lines)) and re.search(pattern, lines[number][:200]):
                return Node(None, file, number + 1).mistake((), f"{problem} {fix}")
    fix = "Check the indentation, colons, quotes and brackets here."
    return Node(None, file, found + 1).mistake((), f"{problem} {fix}")
