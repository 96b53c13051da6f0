"""Scenarios that ship with dra, by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from dra_daemon.config.wording import closest
from dra_daemon.errors import InputError
from dra_sim.demo import DEMO
from dra_sim.extensions import bundled_files, contributed
from dra_sim.scenario import Scenario, file_scenario
from dra_sim.suite.development import DEVELOPMENT
from dra_sim.suite.reported import SUITE

SELFISH = "selfish"


def scenario_named(source: str, seed: int, traces_dir: Path | None = None) -> Scenario:
    """A built-in name wins over a file of that name, which `./NAME` reaches."""
    known = built_ins(traces_dir)
    if source in known:
        return known[source](seed)
    if Path(source).exists() or Path(source).suffix:
        return file_scenario(Path(source), seed)
    if source == SELFISH:
        raise InputError(f"{SELFISH} has no pools; only `dra simulate {SELFISH}` runs it")
    match = closest(source, [*known, SELFISH])
    fix = f"did you mean {match}?" if match else "`dra simulate --list` names the built-ins"
    raise InputError(f"{source!r} is neither a file nor a built-in scenario; {fix}")


def built_ins(traces_dir: Path | None = None) -> dict[str, Callable[[int], Scenario]]:
    """Each takes a seed. Those made of public traces need `traces_dir`."""
    recipes = {DEMO.name: DEMO, **SUITE, **DEVELOPMENT}
    return {
        **{name: partial(r.scenario, traces_dir=traces_dir) for name, r in recipes.items()},
        **{name: partial(file_scenario, path) for name, path in bundled_files().items()},
        **contributed("SCENARIOS"),
    }
