"""Subpackages add scenarios and rules through `SCENARIOS` and `RULES` in a `catalogue` module."""

from importlib import import_module
from pathlib import Path
from typing import Any, Literal

PACKAGE_DIR = Path(__file__).parent


def contributed(table: Literal["SCENARIOS", "RULES"]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for path in sorted(PACKAGE_DIR.glob("*/catalogue.py")):
        entries |= getattr(import_module(f"dra_sim.{path.parent.name}.catalogue"), table, {})
    return entries


def bundled_files() -> dict[str, Path]:
    """Scenario files in subpackages, by name."""
    return {path.stem: path for path in sorted(PACKAGE_DIR.glob("*/*.yaml"))}
