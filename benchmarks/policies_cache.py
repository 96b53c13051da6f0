"""Costs of the rules that dra is compared with, kept between runs in the user's cache folder.

An entry's key covers the scenario's arrivals and policy file, the source of the rule and of the
queue model, and the outcome of a short probe. The probe stands for the loop and the backend:
a change to what they do voids the entry, and a change to how they are written does not.
"""

import hashlib
import inspect
import os
from functools import cache, partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from dra_daemon.config.encode import to_plain
from dra_daemon.config.values import Seconds
from dra_daemon.storage import write_atomically
from dra_sim import jobs, queues
from dra_sim.queues import CpuQueues
from dra_sim.rules import Rule, targets
from dra_sim.rules.table import rules
from dra_sim.run import Result, run
from dra_sim.scenario import Scenario, trace_scenario
from dra_sim.suite.development import DEVELOPMENT

VERSION = 1
PROBE_S = 10.0
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dra" / "peer-costs"


def queues_of(scenario: Scenario) -> CpuQueues:
    model = scenario.model()
    assert isinstance(model, CpuQueues)
    return model


def opening(scenario: Scenario, duration_s: float, warmup_s: float = 0.0) -> Scenario:
    return _remade(scenario, warmup=Seconds(warmup_s), duration=Seconds(duration_s))


def harder(scenario: Scenario) -> Scenario:
    """Whole jobs, noisy samples, and moves that land a step late."""
    return _remade(scenario, whole_jobs=True, noise=0.02, move_delay=Seconds(0.1))


def _remade(scenario: Scenario, **changes: object) -> Scenario:
    config = scenario.with_simulation(**changes).config
    remade = trace_scenario(scenario.name, config, queues_of(scenario).trace)
    return replace(remade, seed=scenario.seed)


def scenario_digest(scenario: Scenario) -> bytes:
    digest = hashlib.sha256(repr(to_plain(scenario.config, defaults=False)).encode())
    for values in queues_of(scenario).trace.cpu.values:
        digest.update(values.tobytes())
    return digest.digest()


@cache
def rule_digest(name: str) -> bytes:
    rule = rules()[name]
    code = rule.factory if isinstance(rule, Rule) else rule.backlog
    arguments = code.keywords if isinstance(code, partial) else {}
    digest = hashlib.sha256(repr((VERSION, name, arguments)).encode())
    model = queues if isinstance(rule, Rule) and rule.starts_at_best_split else CpuQueues.advance
    for part in (code.func if isinstance(code, partial) else code, targets, model, jobs):
        digest.update(inspect.getsource(part).encode())
    probe = opening(DEVELOPMENT["dev-drift"].scenario(), PROBE_S)
    for scenario in (probe, harder(probe)):
        digest.update(f"{run(scenario, name).cost:.9g}".encode())
    return digest.digest()


def entry(scenario_key: bytes, name: str) -> Path:
    return FOLDER / f"{hashlib.sha256(scenario_key + rule_digest(name)).hexdigest()}.json"


def read(path: Path) -> Result | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Result)
    except (OSError, msgspec.DecodeError):
        return None


def measure(scenario: Scenario, policy: str | Rule, keep_at: Path | None = None) -> Result:
    result = replace(run(scenario, policy), allocations=())
    if keep_at:
        FOLDER.mkdir(parents=True, exist_ok=True)
        write_atomically(keep_at, msgspec.json.encode(result))
    return result
