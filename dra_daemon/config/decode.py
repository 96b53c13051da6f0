"""From the tree of text to typed values, by the schema's annotations."""

import operator
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from dra_daemon.config.document import Key, Node
from dra_daemon.config.schema import Config
from dra_daemon.config.section import Section
from dra_daemon.config.shapes import Shape, all_keys, keys_of, shape_of
from dra_daemon.config.values import Amount, Written, parse_number
from dra_daemon.config.wording import closest, quoted, suggest
from dra_daemon.errors import InputError, PolicyKeyError

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
EXTENSION_PREFIX = "x-"
"""Top-level keys that only hold anchors."""

_NOT_DRAS = {
    r"(blk|block|disk)?_?io[_.]?(weight|max|min|limit|latency)?": "dra does not manage I/O. Set "
    "IOWeight= or another I/O limit on the unit, with `systemctl set-property`.",
    r"(cpus?[_.]?)?quota": "dra sets no quota. Use `cpus.max` for whole CPUs, or set CPUQuota= on "
    "the unit.",
}
"""Keys that resemble one of ours, but mean something else."""
_BOUNDS = (
    ("gt", operator.gt, "more than"),
    ("ge", operator.ge, "at least"),
    ("lt", operator.lt, "less than"),
    ("le", operator.le, "at most"),
)


def decode(node: Node, shape: Shape, key: Key = ()) -> Any:
    try:
        return _decode(node, shape, key)
    except ValueError as error:
        raise node.mistake(key, str(error)) from None
    except PolicyKeyError as error:
        raise node.nearest(error.key).mistake((*key, *error.key), error.problem) from None


def _decode(node: Node, shape: Shape, key: Key) -> Any:
    value = node.value
    if value is None and shape.optional:
        return None
    if shape.is_switch and isinstance(value, str):
        if not value:
            raise ValueError(
                f"has no value. Write `{key[-1]}: {{}}` to turn it on with the defaults, "
                f"or `{key[-1]}: off`."
            )
        if value.lower() in BOOLEANS:
            return _section({}, shape.kind, key) if BOOLEANS[value.lower()] else None
    if shape.is_a(Section):
        return _section(_entries(node, shape, key), shape.kind, key)
    if shape.kind is dict:
        entries = _entries(node, shape, key)
        _check_length(len(entries), shape)
        names, items = map(shape_of, shape.args)
        return {
            decode(item._replace(value=name), names, (*key, name)): decode(
                item, items, (*key, name)
            )
            for name, item in entries.items()
        }
    if shape.kind is tuple:
        return _tuple(value if isinstance(value, list) else [node] if value else [], shape, key)
    return _scalar(node, shape)


def _entries(node: Node, shape: Shape, key: Key) -> dict[str, Node]:
    if isinstance(node.value, dict):
        return node.value
    if not node.value:
        return {}
    names = list(keys_of(shape.kind)) if shape.is_a(Section) else ["NAME"]
    if isinstance(node.value, list):
        raise ValueError(f"expected keys, found a list. Write `{names[0]}: ...` with no dash.")
    if re.match(r"\w+:(?!//)\S", node.value):
        fix = "Put a space after the colon."
    elif not key:
        fix = "A policy starts with `pools:`; `dra init` writes one."
    elif key[-1] == "cpus" and re.fullmatch(r"\d+([-, ]+\d+)+", node.value):
        fix = "dra chooses which CPUs. Say how many, as in `cpus: {max: 8}`, or give `numa_nodes`."
    elif not shape.is_a(Section):
        fix = f"Write `{key[-1]}: {{NAME: ...}}`."
    elif name := _key_that_takes(node, shape.kind):
        fix = f"Write, for example, `{key[-1]}: {{{name}: {node.value}}}`."
    else:
        fix = f"Its keys are: {', '.join(names)}."
    raise ValueError(f"expected keys, found {quoted(node.value)}. {fix}")


def _key_that_takes(node: Node, section: type[Section]) -> str | None:
    """The key whose value this probably is. Advice must itself be accepted."""
    text = str(node.value)
    if not re.fullmatch(r"[\w/.%:@-]{1,80}", text):
        return None
    for name, (_, shape) in keys_of(section).items():
        # Any text is a path, so it has to look like one.
        if shape.kind is not Path or text.startswith("/"):
            with suppress(InputError, ValueError, PolicyKeyError):
                _section({name: node}, section, (name,))
                return name
    return None


def _section(entries: dict[str, Node], section: type[Section], key: Key) -> Section:
    known = keys_of(section)
    values = {}
    for name, node in entries.items():
        if name in known:
            field, shape = known[name]
            if node.value is None and shape.optional and field.default is not None:
                problem = f"null could mean off or the defaults. Write `{name}: off`, or its keys."
                raise node.mistake((*key, name), problem)
            values[field.name] = decode(node, shape, (*key, name))
        elif key or not name.startswith(EXTENSION_PREFIX):
            raise node.mistake((*key, name), f"unknown key. {_key_fix(name, node, section)}")
    for name, (field, _) in known.items():
        if field.required and name not in entries:
            raise ValueError(f"`{name}` is missing. Add it.")
    return section(**values)


def _key_fix(name: str, node: Node, section: type[Section]) -> str:
    known = keys_of(section)
    if re.match(r"\w+:\S", name):
        return "Put a space after the colon."
    for pattern, advice in _NOT_DRAS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return advice
    if node.value == "" and not closest(name, known):
        return "Inside { }, a value with a comma needs quotes, and decimals take a point."
    homes = [key for key, _, _ in all_keys(Config) if key[-1] == name]
    if homes:
        homes.sort(key=len)
        home = ".".join(homes[0])
        otherwise = suggest(name, known) if closest(name, known) else ""
        return f"If you mean `{home}`, check the indentation. {otherwise}".strip()
    return suggest(name, known)


def _tuple(items: list[Node], shape: Shape, key: Key) -> tuple[Any, ...]:
    _check_length(len(items), shape)
    kinds = shape.args[:1] * len(items) if shape.args[-1] is ... else shape.args
    if len(kinds) != len(items):
        raise ValueError(f"has {len(items)} values. Write a list of {len(kinds)}.")
    return tuple(decode(item, shape_of(kinds[i]), (*key, i)) for i, item in enumerate(items))


def _check_length(length: int, shape: Shape) -> None:
    if length < (fewest := shape.meta("min_length") or 0):
        raise ValueError(f"has {length} entries. Add at least {fewest - length}.")
    if (most := shape.meta("max_length")) is not None and length > most:
        raise ValueError(f"has {length:,} entries, and the limit is {most:,}. Remove some.")


def _scalar(node: Node, shape: Shape) -> Any:
    text = node.value
    is_set = shape.is_a(frozenset)
    if is_set and isinstance(text, list) and all(isinstance(item.value, str) for item in text):
        text = ",".join(str(item.value) for item in text)
    if isinstance(text, list | dict):
        found = "a list" if isinstance(text, list) else "keys"
        raise ValueError(f"expected one value, found {found}. Write it on the line of its key.")
    text = (text or "").strip()
    if not text and not is_set:
        raise ValueError("has no value. Write one, or remove the key.")
    value = _parse(text, shape, node.file)
    number = value.value if isinstance(value, Amount) else value
    for name, holds, phrase in _BOUNDS:
        if (bound := shape.meta(name)) is not None and not holds(number, bound):
            shown = shape.kind(bound).written() if bound and shape.is_a(Written) else f"{bound:g}"
            raise ValueError(f"{quoted(text)} is out of range. Write {phrase} {shown}.")
    return value


def _parse(text: str, shape: Shape, file: Path) -> Any:
    if shape.is_a(Written):
        return shape.kind.parse(text)
    if shape.kind is bool:
        if text.lower() not in BOOLEANS:
            raise ValueError(f"{quoted(text)} is neither true nor false. Write one of those.")
        return BOOLEANS[text.lower()]
    if shape.kind is Literal:
        choices = {str(choice).lower(): choice for choice in shape.args}
        if text.lower() not in choices:
            raise ValueError(f"unknown value {quoted(text)}. {suggest(text, choices)}")
        return choices[text.lower()]
    if shape.kind in (int, float):
        number = parse_number(text)
        if shape.kind is int and not number.is_integer():
            raise ValueError(f"{quoted(text)} is not a whole number. Round it.")
        return shape.kind(number)
    if not text.isprintable():
        raise ValueError(f"{quoted(text)} has a control or invisible character. Remove it.")
    if len(text) > (longest := shape.meta("max_length") or 4096):
        raise ValueError(f"{quoted(text)} is too long. Use at most {longest} characters.")
    if shape.kind is Path:
        if text.startswith("~"):
            raise ValueError(f"{quoted(text)} depends on who runs dra. Write the full path.")
        return file.absolute().parent / text
    if text.lower() in (shape.meta("examples") or ()):
        return text.lower()
    if (pattern := shape.meta("pattern")) and not re.search(pattern, text):
        raise ValueError(f"{quoted(text)} is not allowed here. It must match {pattern}.")
    return text
