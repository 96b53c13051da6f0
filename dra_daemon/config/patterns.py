"""Pools whose `unit` has a `*`, and so stand for a pool of each running unit that matches."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from dra_daemon.config.schema import MAX_POOLS, Config
from dra_daemon.config.targets import NEVER_POOLS


def patterns(config: Config) -> dict[str, str]:
    """By the name that the policy gives them."""
    return {
        name: pool.unit for name, pool in config.pools.items() if pool.unit and "*" in pool.unit
    }


def matches(pattern: str, unit: str) -> bool:
    return fnmatchcase(unit, pattern) and unit not in NEVER_POOLS


def expanded(config: Config, running: Mapping[str, Sequence[str]]) -> Config:
    """Each match is a pool named after its unit. `running` gives the slices around each unit.

    Pools cannot nest, so a listed unit wins, then the earlier pattern, then the outer match.
    """
    if not (wanted := patterns(config)):
        return config
    pools = {name: pool for name, pool in config.pools.items() if name not in wanted}
    taken = {pool.unit for pool in pools.values() if pool.unit}
    around_taken = {outer for unit in taken for outer in running.get(unit, ())}
    outermost_first = sorted(running, key=lambda unit: (len(running[unit]), unit))
    for name, pattern in wanted.items():
        for unit in outermost_first:
            is_free = unit not in around_taken and taken.isdisjoint((unit, *running[unit]))
            if is_free and matches(pattern, unit) and unit not in pools and len(pools) < MAX_POOLS:
                pools[unit] = replace(config.pools[name], unit=unit, optional=True)
                taken.add(unit)
                around_taken.update(running[unit])
    return replace(config, pools=pools)
