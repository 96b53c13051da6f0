"""Scenarios that ship with dra, by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from dra_sim.demo import DEMO
from dra_sim.extensions import bundled_files, contributed
from dra_sim.scenario import Scenario, file_scenario
from dra_sim.suite.development import DEVELOPMENT
from dra_sim.suite.reported import SUITE


def built_ins(traces_dir: Path | None = None) -> dict[str, Callable[[int], Scenario]]:
    """Each takes a seed. Those made of public traces need `traces_dir`."""
    recipes = {DEMO.name: DEMO, **SUITE, **DEVELOPMENT}
    return {
        **{name: partial(r.scenario, traces_dir=traces_dir) for name, r in recipes.items()},
        **{name: partial(file_scenario, path) for name, path in bundled_files().items()},
        **contributed("SCENARIOS"),
    }
