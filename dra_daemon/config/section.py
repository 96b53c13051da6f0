"""The base of every mapping in the policy file."""

from msgspec import Struct


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """Raise ValueError from `__post_init__` to refuse a combination of keys."""
