"""What `dra check` prints about a valid policy."""

from collections.abc import Callable, Iterator
from pathlib import Path
from textwrap import fill, indent
from typing import TYPE_CHECKING, Any

from msgspec import Struct, to_builtins

from dra_daemon.advice.finding import Finding
from dra_daemon.config.directories import INSTALLED_SAMPLES
from dra_daemon.config.document import DROP_IN_FOLDER
from dra_daemon.config.encode import to_plain, to_yaml
from dra_daemon.config.load import PolicyFile, load, locating
from dra_daemon.config.schema import OTHER
from dra_daemon.config.wording import printable
from dra_daemon.units import format_size

if TYPE_CHECKING:
    from dra_daemon.advice.review import Review
    from dra_daemon.advice.room import PoolBounds

_MOST_UNITS_SHOWN = 12


class Verdict(Struct, frozen=True):
    policy: PolicyFile
    review: "Review | None"
    findings: tuple[Finding, ...]

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": True,
            "files": [str(file) for file in self.policy.files],
            "digest": self.policy.digest,
            "policy": to_plain(self.policy.config),
            **(to_builtins(self.review) if self.review else {}),
            "findings": to_builtins(self.findings),
        }

    def as_text(self) -> str:
        config = self.policy.config
        files = ", ".join(printable(str(file)) for file in self.policy.files)
        effective = indent(to_yaml(to_plain(config, defaults=False)), "  ")
        parts = [f"Policy from {files}, defaults left out:\n{effective.rstrip()}"]
        if self.review:
            parts += ["\n".join(_pool_table(self.review)), "\n".join(_host_lines(self.review))]
        if self.findings:
            parts.append("\n".join(_wrap(f"{f.level}: {f.message}") for f in self.findings))
        warnings = sum(finding.level == "warning" for finding in self.findings)
        parts.append(
            f"OK: the policy is valid {'on this host' if self.review else '(host not checked)'}"
            + (f", with {warnings} warning{'s' * (warnings > 1)}." if warnings else ".")
            + (" It is in dry-run." if config.dry_run else "")
        )
        return "\n\n".join(parts)


def judge(config_path: Path, offline: bool) -> Verdict:
    policy = load(config_path)
    findings = tuple(_file_findings(policy, config_path))
    if offline:
        return Verdict(policy, None, findings)
    from dra_daemon.advice.review import review  # Loads numpy.

    with locating(policy):
        reviewed = review(policy.config)
    return Verdict(policy, reviewed, findings + reviewed.findings)


def _file_findings(policy: PolicyFile, config_path: Path) -> Iterator[Finding]:
    if policy.files[0] in INSTALLED_SAMPLES:
        yield Finding("note", "policy", "This is the sample. `dra init` writes one for this host.")
    for ignored in sorted((config_path.parent / DROP_IN_FOLDER).glob("[!.]*")):
        if ignored.suffix.lower() in (".yml", ".yaml", ".conf") and ignored not in policy.files:
            yield Finding("warning", "policy", f"{ignored} is ignored. End its name in .yaml.")


def _pool_table(review: "Review") -> Iterator[str]:
    def span(bounds: tuple[int, int] | None, show: Callable[[int], str]) -> str:
        return " to ".join(dict.fromkeys(map(show, bounds))) if bounds else "not managed"

    def cpus(pool: "PoolBounds") -> str:
        if pool.exclusive or pool.cpus is None:
            return span(pool.cpus, str)
        least, most = pool.cpus
        return f"shares up to {most}" + f", with {least} kept clear" * bool(least)

    rows = [("POOL", "WEIGHT", "CPUS", "MEMORY")] + [
        (pool.name, f"{pool.weight:g}", cpus(pool), span(pool.memory_bytes, format_size))
        for pool in review.room.pools
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _host_lines(review: "Review") -> Iterator[str]:
    room = review.room
    memory = f", {format_size(room.memory_bytes)}" if room.memory_bytes else ""
    yield f"Host: {room.cpus} CPUs{memory}, through the {review.backend} backend."
    parts = [f"{room.movable_cpus} CPUs"] * room.is_split
    parts += [f"a fence across {room.fence_cpus} CPUs"] * bool(room.fence_cpus)
    movable = f"{' and '.join(parts)}, {room.cpus_per_unit} at a time" if parts else "no CPUs"
    if room.movable_memory_bytes is not None:
        size, block = format_size(room.movable_memory_bytes), format_size(room.block_bytes)
        movable += f"; {size}, in blocks of {block}"
    yield f"Left to move: {movable}."
    if review.other:
        hidden = len(review.other) - _MOST_UNITS_SHOWN
        more = f" and {hidden} more (see --json)" if hidden > 0 else ""
        yield _wrap(f"In `{OTHER}`: {', '.join(review.other[:_MOST_UNITS_SHOWN])}{more}.")


def _wrap(text: str) -> str:
    return fill(
        printable(text), 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
