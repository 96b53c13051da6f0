"""Phrases shared by the messages about a policy file."""

from collections.abc import Iterable

_LONGEST_QUOTE = 80


def printable(text: str) -> str:
    """The text with control characters escaped, so that it is safe on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")


def quoted(text: str) -> str:
    return f"'{shortened(text)}'"


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(word[:_LONGEST_QUOTE].lower(), list(choices), 1)), None)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The fix for a word that is not among the choices."""
    known = list(choices)
    match = closest(word, known)
    return f"Did you mean {quoted(match)}?" if match else f"Use one of: {', '.join(known)}."
