"""Which settings a policy lets a backend write."""

from collections.abc import Mapping

from msgspec import Struct

from dra_daemon.backends.interface import SetCpus, SetWeight, Write
from dra_daemon.backends.undo import CONTROLS, Claim, Control, Key
from dra_daemon.config.schema import Config


class Writable(Struct, frozen=True):
    keys: frozenset[Key] = frozenset()
    split: bool = False
    """Some pool is given CPUs of its own. Otherwise every CPU list is a fence."""

    @classmethod
    def of(cls, config: Config, targets: Mapping[str, str]) -> "Writable":
        """`targets` are by pool."""
        controls = {name: writable_controls(config, name) for name in (*config.pools, *targets)}
        return cls(
            frozenset(
                (target, kind) for name, target in targets.items() for kind in controls[name]
            ),
            any(config.is_exclusive(name) and "cpu" in controls[name] for name in config.pools),
        )

    def is_surplus(self, claim: Claim, rivalled: bool) -> bool:
        """The loop no longer watches over a pool that has a second writer."""
        if claim.original.key not in self.keys:
            return True
        if claim.original.resource != "cpu":
            return rivalled
        # Without a split, nobody would widen a list that is left from one.
        return not self.split and (rivalled or not claim.fence)


def control_of(write: Write) -> Control:
    if isinstance(write, SetCpus):
        return "cpu"
    return "weight" if isinstance(write, SetWeight) else "memory"


def writable_controls(config: Config, name: str) -> list[Control]:
    pool = config.pool(name)
    managed = {"memory": pool.memory, "weight": config.shares(name), "cpu": pool.cpus}
    return [control for control in CONTROLS if managed[control] and config.writes_to(name)]
