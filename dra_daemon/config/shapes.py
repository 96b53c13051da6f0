"""What the schema's annotations say, for the reader, the writer and the JSON Schema."""

from collections.abc import Iterator
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from msgspec import Meta
from msgspec.structs import FieldInfo, fields

from dra_daemon.config.section import Section


class Shape(NamedTuple):
    kind: Any
    """A class, or the origin of a generic: `tuple`, `dict` or `Literal`."""
    args: tuple[Any, ...]
    optional: bool
    metas: tuple[Meta, ...]

    def meta(self, name: str) -> Any:
        """A constraint or the description; None if no annotation sets it."""
        for meta in self.metas:
            if (value := getattr(meta, name)) is not None:
                return value
        return None

    def is_a(self, base: type | tuple[type, ...]) -> bool:
        return isinstance(self.kind, type) and issubclass(self.kind, base)

    @property
    def is_switch(self) -> bool:
        """A section that may also be written as `on` or `off`."""
        return self.optional and self.is_a(Section)


@cache
def shape_of(annotation: Any) -> Shape:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner = shape_of(args[0])
        return inner._replace(metas=(*reversed(args[1:]), *inner.metas))
    if origin in (Union, UnionType):
        (only,) = (arg for arg in args if arg is not NoneType)
        return shape_of(only)._replace(optional=True)
    return Shape(origin or annotation, args, optional=False, metas=())


@cache
def keys_of(section: type[Section]) -> dict[str, tuple[FieldInfo, Shape]]:
    return {field.encode_name: (field, shape_of(field.type)) for field in fields(section)}


def all_keys(section: type[Section]) -> Iterator[tuple[tuple[str, ...], FieldInfo, Shape]]:
    """Every key at any depth, in the schema's order. `NAME` stands for a pool's name."""
    for name, (field, shape) in keys_of(section).items():
        yield (name,), field, shape
        prefix = (name, "NAME") if shape.kind is dict else (name,)
        inner = shape
        if shape.kind in (dict, tuple):
            inner = shape_of(shape.args[1 if shape.kind is dict else 0])
        if inner.is_a(Section):
            for key, inner_field, inner_shape in all_keys(inner.kind):
                yield (*prefix, *key), inner_field, inner_shape
