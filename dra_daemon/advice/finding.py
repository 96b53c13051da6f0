"""One thing that `dra check` has to say. None of them stops dra from running."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    level: Literal["note", "warning"]
    topic: Literal["policy", "lacks", "conflict", "room"]
    message: str
