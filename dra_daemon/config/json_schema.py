"""The policy file's JSON Schema, for editors. `python -m` on this module prints it."""

import json
from typing import Any, Literal

from msgspec import NODEFAULT

from dra_daemon.config.decode import BOOLEANS, EXTENSION_PREFIX
from dra_daemon.config.encode import to_plain
from dra_daemon.config.schema import Config
from dra_daemon.config.section import Section
from dra_daemon.config.shapes import Shape, keys_of, shape_of
from dra_daemon.config.values import CpuAmount, CpuIds, Seconds, TimeOfDay, Written

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_SWITCH = {"enum": [True, False, *BOOLEANS]}


def json_schema() -> dict[str, Any]:
    schema = _describe(shape_of(Config))
    # A drop-in may hold any part of a policy.
    del schema["required"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "dra policy file",
        **schema,
        "patternProperties": {f"^{EXTENSION_PREFIX}": {}},
    }


def _describe(shape: Shape) -> dict[str, Any]:
    forms = _forms(shape)
    if shape.is_switch:
        forms.append(_SWITCH)
    elif shape.optional or shape.is_a(Section):
        # Editors cannot tell a bare key from `null`, and a bare switch is a mistake.
        forms.append({"type": "null"})
    notes = {name: shape.meta(name) for name in ("description", "examples") if shape.meta(name)}
    if shape.kind is Config:
        return forms[0]
    return notes | (forms[0] if len(forms) == 1 else {"anyOf": forms})


def _forms(shape: Shape) -> list[dict[str, Any]]:
    if shape.is_a(Section):
        return [_object(shape.kind)]
    if shape.kind is dict:
        values = _describe(shape_of(shape.args[1]))
        limits = _constraints(shape, {"max_length": "maxProperties"})
        return [{"type": "object", "additionalProperties": values, **limits}]
    if shape.kind is tuple:
        items = [_describe(shape_of(arg)) for arg in shape.args if arg is not ...]
        if shape.args[-1] is not ...:
            return [{"type": "array", "items": items, "additionalItems": False}]
        limits = _constraints(shape, {"min_length": "minItems", "max_length": "maxItems"})
        return [{"type": "array", "items": items[0], **limits}, items[0]]
    if shape.is_a(Written):
        return _written_forms(shape)
    if shape.kind is Literal:
        return [{"enum": list(shape.args)}]
    if shape.kind is bool:
        return [_SWITCH]
    if shape.kind in (int, float):
        kind = "integer" if shape.kind is int else "number"
        return [{"type": kind, **_constraints(shape, _BOUNDS)}]
    return [{"type": "string", **_constraints(shape, {"pattern": "pattern"})}]


def _written_forms(shape: Shape) -> list[dict[str, Any]]:
    forms: list[dict[str, Any]] = [{"type": "string", "pattern": f"^(?:{shape.kind.pattern})$"}]
    if shape.is_a(frozenset):
        forms.append({"type": "array", "items": {"type": ["string", "integer"]}})
    if shape.kind in (Seconds, CpuAmount, CpuIds, TimeOfDay):
        # To a YAML 1.1 editor, 22:00 is a number too.
        kind = "number" if shape.kind is Seconds else "integer"
        forms.append({"type": kind, "minimum": 0, **_constraints(shape, _BOUNDS)})
    elif not shape.is_a(frozenset):
        forms.append({"const": 0})
    return forms


def _object(section: type[Section]) -> dict[str, Any]:
    properties = {}
    for name, (field, shape) in keys_of(section).items():
        properties[name] = _describe(shape)
        if field.default not in (None, NODEFAULT) and not shape.is_a(Section):
            properties[name] = properties[name] | {"default": to_plain(field.default)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    required = [name for name, (field, _) in keys_of(section).items() if field.required]
    return schema | {"required": required} if required else schema


def _constraints(shape: Shape, names: dict[str, str]) -> dict[str, Any]:
    return {new: shape.meta(old) for old, new in names.items() if shape.meta(old) is not None}


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
