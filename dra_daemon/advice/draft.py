"""The commented policy that `dra init` writes."""

import json
import math
import re
from collections.abc import Iterator

from dra_daemon.advice.discover import Candidate, Discovery
from dra_daemon.advice.roles import WEIGHTS, Role
from dra_daemon.config.directories import INSTALLED_SAMPLES
from dra_daemon.config.schema import OTHER
from dra_daemon.config.values import Bytes
from dra_daemon.units import MIB, format_size

_HEAD = """\
# The policy of dra, first written by `dra init`. Every key is in dra.yaml(5).
# After an edit:  dra check && dra reload

# Watch, learn and log the moves, but change nothing. Set to false to go live.
dry_run: true

# Pools share the CPUs, and a fence keeps lighter pools off those that heavier ones need.
# What no pool lists is left as it is. The weights are guesses from the names: check them.
#   weight: 10                  one task waiting here costs as much as ten at weight 1
#   optional: true              dra starts without it, and takes it in when it appears
#   cpus: {min: 2, max: 50%}    kept clear of lighter pools; the most that it may run on
#   exclusive: true             CPUs of its own, instead of sharing
#   memory: {min: 1GiB}         memory is managed only where this key is present
pools:"""
_NOTHING_FOUND = """\
  # No workload was found. Add a pool for each slice or service that matters more or less.
  users:
    unit: user.slice
    optional: true
"""
_MEMORY_STEP_BYTES = 128 * MIB
_ROOM_TO_GROW = 2
_DATABASES_SHARE = 0.5
"""The most of the host's memory that the proposed minimums add up to."""


def chosen(found: Discovery) -> list[Candidate]:
    return [candidate for candidate in found.candidates if candidate.is_workload]


def draft(found: Discovery) -> str:
    return "\n".join([*_editor_hint(), _HEAD, *_pools(found)])


def _editor_hint() -> list[str]:
    schemas = (sample.with_name("dra.schema.json") for sample in INSTALLED_SAMPLES)
    return [f"# yaml-language-server: $schema={path}" for path in schemas if path.exists()][:1]


def _pools(found: Discovery) -> Iterator[str]:
    pools, taken = chosen(found), {OTHER}
    if not pools:
        taken.add("users")
        yield _NOTHING_FOUND
    databases = sum(candidate.role is Role.DATABASE for candidate in pools)
    most_bytes = found.memory_bytes * _DATABASES_SHARE / max(databases, 1)
    for candidate in pools:
        use = f"{candidate.busy_cpus:.1f} CPUs"
        if candidate.memory_bytes:
            use += f", {format_size(candidate.memory_bytes)}"
        yield f"  {_new_name(candidate.target, taken)}:  # was using {use}"
        yield f"    {candidate.key}: {_scalar(candidate.target)}"
        yield f"    weight: {WEIGHTS[candidate.role]}  # taken for {candidate.role.value}"
        if candidate.role is Role.DATABASE and (least := _least_memory(candidate, most_bytes)):
            yield f"    memory: {{min: {least.written()}}}  # its limit is never set below this"
        yield "    optional: true\n"
    if idle := [candidate for candidate in found.candidates if not candidate.is_workload]:
        yield "  # Also running, but idle:"
        for candidate in idle:
            name, weight = _new_name(candidate.target, taken), WEIGHTS[candidate.role]
            yield f"  # {name}: {{unit: {_scalar(candidate.target)}, weight: {weight}}}"
        yield ""


def _least_memory(database: Candidate, most_bytes: float) -> Bytes:
    """What it holds, and as much again for its cache."""
    wanted = max(1, math.ceil(_ROOM_TO_GROW * database.memory_bytes / _MEMORY_STEP_BYTES))
    return Bytes(min(wanted, int(most_bytes // _MEMORY_STEP_BYTES)) * _MEMORY_STEP_BYTES)


def _new_name(target: str, taken: set[str]) -> str:
    stem = re.sub(r"^(system-|pset_)|(\.slice|\.service|_p?set)$", "", target).replace(r"\x2d", "-")
    stem = re.sub(r"\W+", "-", stem, flags=re.ASCII).strip("-")[:64] or "pool"
    name, number = stem, 1
    while name in taken or name.lower() == "null":
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return name


def _scalar(text: str) -> str:
    return text if re.fullmatch(r"[\w/][\w/.@\\-]*", text) else json.dumps(text, ensure_ascii=False)
