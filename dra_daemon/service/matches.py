"""Follows the units that the policy's patterns match, as they come and go."""

from pathlib import Path

from dra_daemon.config.patterns import expanded, matches, patterns
from dra_daemon.config.schema import Config

_SEARCH_EVERY_S = 2.0
_GRACE_S = 60.0
"""A unit that stops stays a pool this long, so that a restart loses nothing that was learned."""


class Matches:
    def __init__(self, mount: Path | None) -> None:
        """None for a backend that has no units."""
        self._mount = mount
        self._due_s = 0.0
        self._seen_s: dict[str, float] = {}
        self._around: dict[str, tuple[str, ...]] = {}

    @classmethod
    def of_backend(cls, name: str) -> "Matches":
        if name != "systemd":
            return cls(None)
        from dra_daemon.backends.linux.files import Roots  # Solaris loads nothing of Linux.

        return cls(Roots().mount)

    def expand(self, config: Config) -> Config:
        return expanded(config, self._around) if self._mount else config

    def is_due(self, now_s: float) -> bool:
        return now_s >= self._due_s

    def search(self, config: Config, now_s: float) -> bool:
        """Whether `expand` may now give other pools."""
        self._due_s = now_s + _SEARCH_EVERY_S
        if not (self._mount and (wanted := patterns(config).values())):
            return False
        from dra_daemon.backends.systemd.tree import running_units, unit_of

        listed = {pool.unit for pool in config.pools.values()}
        running = {
            unit: tuple(map(unit_of, folder.relative_to(self._mount).parents[:-1]))
            for unit, folder in running_units(self._mount).items()
            if unit in listed or any(matches(pattern, unit) for pattern in wanted)
        }
        self._seen_s = {
            unit: seen_s for unit, seen_s in self._seen_s.items() if now_s - seen_s < _GRACE_S
        } | dict.fromkeys(running, now_s)
        before = self._around
        self._around = {unit: running.get(unit, before.get(unit, ())) for unit in self._seen_s}
        return self._around != before
