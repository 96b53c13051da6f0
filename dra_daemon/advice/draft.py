"""The commented policy that `dra init` writes."""

import json
import re
from collections.abc import Iterator, Sequence

from dra_daemon.advice.discover import Candidate
from dra_daemon.config.directories import INSTALLED_SAMPLES
from dra_daemon.config.schema import OTHER
from dra_daemon.units import format_size

_HEAD = """\
# The policy of dra, first written by `dra init`. Every key is in dra.yaml(5).
# After an edit:  dra check && dra reload

# Watch, learn and log the moves, but change nothing. Set to false to go live.
dry_run: true

# Everything that no pool lists is one more pool, `other`, which keeps at least this much.
reserve: {cpus: 1, memory: 512MiB}

# A pool takes these keys:
#   weight: 10                  one task waiting here costs as much as ten at weight 1
#   optional: true              dra starts without it, and takes it in when it appears
#   cpus: {min: 2, max: 50%}    logical CPUs, or a share of the host
#   memory: {min: 1GiB}         memory is managed only where this key is present
pools:"""
_NOTHING_FOUND = """\
  # No workload was found. Add a pool for each slice or service that should have its own CPUs.
  users:
    unit: user.slice
    optional: true
"""


def chosen(candidates: Sequence[Candidate], cores: int) -> Sequence[Candidate]:
    """Every pool holds a core, `other` too. Half of the host should stay free to move."""
    if any(candidate.key == "pset" for candidate in candidates):
        return candidates  # A set that is left out keeps all its CPUs.
    return candidates[: max(1, cores // 2 - 1)]


def draft(candidates: Sequence[Candidate], cores: int) -> str:
    return "\n".join([*_editor_hint(), _HEAD, *_pools(candidates, cores)])


def _editor_hint() -> list[str]:
    schemas = (sample.with_name("dra.schema.json") for sample in INSTALLED_SAMPLES)
    return [f"# yaml-language-server: $schema={path}" for path in schemas if path.exists()][:1]


def _pools(candidates: Sequence[Candidate], cores: int) -> Iterator[str]:
    if not candidates:
        yield _NOTHING_FOUND
    taken, fitting = {OTHER}, len(chosen(candidates, cores))
    for rank, candidate in enumerate(candidates):
        if rank == fitting:
            yield f"  # With {cores} cores, more pools would leave little to move. Also found:"
        use = f"{candidate.busy_cpus:.1f} CPUs"
        if candidate.memory_bytes:
            use += f", {format_size(candidate.memory_bytes)}"
        lines = (
            f"{_new_name(candidate.target, taken)}:  # was using {use}",
            f"  {candidate.key}: {_scalar(candidate.target)}",
            "  weight: 1",
            "  optional: true",
        )
        yield from (f"  {line}" if rank < fitting else f"  # {line}" for line in lines)
        yield ""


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
