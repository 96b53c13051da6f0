"""Which settings a policy lets a backend write."""

from dra_daemon.backends.interface import SetCpus, SetWeight, Write
from dra_daemon.backends.undo import Control
from dra_daemon.config.schema import Config

CONTROLS: tuple[Control, ...] = ("memory", "weight", "cpu")
"""In the order of a restore: what can freeze or starve a pool goes first."""


def control_of(write: Write) -> Control:
    if isinstance(write, SetCpus):
        return "cpu"
    return "weight" if isinstance(write, SetWeight) else "memory"


def writable_controls(config: Config, name: str) -> list[Control]:
    pool = config.pool(name)
    managed = {"memory": pool.memory, "weight": config.shares(name), "cpu": pool.cpus}
    return [control for control in CONTROLS if managed[control] and config.writes_to(name)]


def is_split(config: Config) -> bool:
    """Whether some pool is given CPUs of its own. Otherwise every CPU list is a fence."""
    return any(
        config.is_exclusive(name) and "cpu" in writable_controls(config, name)
        for name in config.pools
    )
