"""Things worth telling the operator. The core returns them; the service logs them."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

from msgspec import Struct

Level: TypeAlias = Literal["info", "warning", "error"]
Resource: TypeAlias = Literal["cpu", "memory"]


class Event(Struct, frozen=True):
    name: str
    message: str
    fields: Mapping[str, str | int | float | bool] = {}
    level: Level = "info"
