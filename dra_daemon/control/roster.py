"""Which pools dra may write to, and why not the others."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from dra_daemon.arrays import Flags
from dra_daemon.backends.interface import Host, PoolFacts
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.control.look import PoolState
from dra_daemon.control.overrides import Overrides


class Roster(Struct, frozen=True):
    names: tuple[str, ...]
    states: tuple[PoolState, ...]
    rehearsed: Flags
    """In a dry run: these have a would-be allocation, and nothing is written."""
    paused: Flags
    hands_off: Flags
    """Someone else manages these."""
    weights_only: bool

    @classmethod
    def of(cls, config: Config, host: Host, overrides: Overrides, observing: bool) -> "Roster":
        def states(facts: PoolFacts) -> Iterator[PoolState]:
            """All that hold, the most telling first."""
            if observing:
                yield "observed"
            if facts.stood_down:
                yield "stood-down"
            if overrides.all_paused or facts.name in overrides.paused:
                yield "paused"
            if facts.name in overrides.pins:
                yield "pinned"
            yield "live" if config.writes_to(facts.name) else "dry-run"

        held = [list(states(facts)) for facts in host.pools]

        def rows(*wanted: PoolState) -> Flags:
            return np.array([any(state in own for state in wanted) for own in held], dtype=bool)

        live = any(config.shares(name) and config.writes_to(name) for name in config.pools)
        hands_off = rows("observed", "stood-down")
        return cls(
            tuple(facts.name for facts in host.pools),
            tuple(
                # Beside live pools that share, `other` is simply never written.
                "live" if own[0] == "dry-run" and facts.name == OTHER and live else own[0]
                for facts, own in zip(host.pools, held, strict=True)
            ),
            rows("dry-run") & ~hands_off,
            rows("paused"),
            hands_off,
            overrides.weights_only,
        )
