"""How a policy's pools map onto the host's processor sets, zones and projects."""

import re
from collections.abc import Mapping

from dra_daemon.backends.interface import PoolFacts
from dra_daemon.backends.solaris.caps import Capped, Usage
from dra_daemon.backends.solaris.commands import Commands
from dra_daemon.backends.solaris.psets import DEFAULT_PSET, POOLD_SERVICE, Pset, poold_runs
from dra_daemon.config.schema import OTHER, Config
from dra_daemon.config.wording import quoted, suggest
from dra_daemon.errors import PolicyKeyError

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9,._-]*")


def psets_of(config: Config, psets: Mapping[str, Pset]) -> dict[str, str]:
    """By pool, for those that exist. Unless a pool names the default set, it is `other`."""
    named = {name: pool.pset for name, pool in config.pools.items() if pool.pset}
    if DEFAULT_PSET not in named.values():
        named.setdefault(OTHER, DEFAULT_PSET)
    return {name: pset for name, pset in named.items() if pset in psets and _NAME.fullmatch(pset)}


def caps_of(config: Config) -> dict[str, Capped]:
    return {
        name: Capped("zone" if pool.zone else "project", owner)
        for name, pool in config.pools.items()
        if pool.memory and (owner := pool.zone or pool.project)
    }


def shareable_cpus(config: Config, psets: Mapping[str, Pset]) -> frozenset[int]:
    shared = (pset for name, pset in psets_of(config, psets).items() if config.pool(name).cpus)
    return frozenset[int]().union(*(psets[pset].online for pset in shared))


def cpu_facts(config: Config, psets: Mapping[str, Pset]) -> list[PoolFacts]:
    pools = psets_of(config, psets)
    any_live = any(config.writes_to(name) and config.pool(name).cpus for name in pools)
    return [
        PoolFacts(
            name,
            min_cpus=max(pset.min - len(pset.offline), 1),
            max_cpus=None if pools[name] == DEFAULT_PSET else max(pset.max - len(pset.offline), 1),
            pinned_cpus=pset.pinned & pset.online,
            stood_down="it is in a dry run, and its CPUs cannot go to a pool that is not"
            if any_live and not config.writes_to(name)
            else None,
        )
        for name, pset in zip(pools, map(psets.__getitem__, pools.values()), strict=True)
    ]


def reason_to_observe(commands: Commands) -> str | None:
    if poold_runs(commands):
        return f"poold is running; to hand over to dra, run `svcadm disable {POOLD_SERVICE}`"
    if not commands.in_global_zone:
        return "pools and caps can be changed only from the global zone"
    return None


def check(config: Config, psets: Mapping[str, Pset], usage: Mapping[Capped, Usage]) -> None:
    found, caps = psets_of(config, psets), caps_of(config)
    for name, pool in config.pools.items():
        if name not in found and not pool.optional:
            raise PolicyKeyError(
                ("pools", name, "pset"),
                f"there is no pset {quoted(pool.pset or '')}. {suggest(pool.pset or '', psets)}",
            )
        if pool.memory and name not in caps:
            raise PolicyKeyError(
                ("pools", name, "memory"),
                "Solaris caps zones and projects, not pools. Add `zone: NAME` or `project: NAME`.",
            )
        if (capped := caps.get(name)) and capped not in usage and not pool.optional:
            lister = "zoneadm list" if capped.kind == "zone" else "projects -l"
            raise PolicyKeyError(
                ("pools", name, capped.kind),
                f"{quoted(capped.name)} is not among those of `{lister}`. Name one that is, or "
                "set `optional: true`.",
            )
        if name in found and pool.cpus:
            _check_bounds(config, name, psets)


def _check_bounds(config: Config, name: str, psets: Mapping[str, Pset]) -> None:
    pool, host_cpus = config.pools[name], len(shareable_cpus(config, psets))
    assert pool.cpus and pool.pset
    pset = psets[pool.pset]
    if pool.pset != DEFAULT_PSET and int(pool.cpus.min.of(host_cpus)) > pset.max:
        raise PolicyKeyError(
            ("pools", name, "cpus", "min"),
            f"{pool.pset} has pset.max {pset.max}. Lower this, or raise that with poolcfg.",
        )
    if pool.cpus.max and pool.cpus.max.of(host_cpus) < pset.min:
        raise PolicyKeyError(
            ("pools", name, "cpus", "max"),
            f"{pool.pset} has pset.min {pset.min}. Raise this, or lower that with poolcfg.",
        )
