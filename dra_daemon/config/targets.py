"""What can be told about the pools' units, cgroups and processor sets without a host."""

import re
from itertools import pairwise

from msgspec.structs import replace

from dra_daemon.config.schema import OTHER, Config, Pool
from dra_daemon.config.wording import closest, quoted
from dra_daemon.errors import PolicyKeyError

TARGET_KEYS = ("unit", "cgroup", "pset")
NEVER_POOLS = ("-.slice", "init.scope", "dra.service")
_TARGET_OF_BACKEND = {
    "systemd": "unit",
    "cgroup2": "cgroup",
    "cgroup1": "cgroup",
    "solaris": "pset",
}
_UNIT_TYPES = ("slice", "service", "scope")
_CGROUP_MOUNT = "/sys/fs/cgroup"


def with_clean_cgroup(pool: Pool) -> Pool:
    """`web//api/` is `/web/api`."""
    if pool.cgroup is None:
        return pool
    return replace(pool, cgroup="/" + "/".join(filter(None, pool.cgroup.split("/"))))


def require_targets(config: Config) -> None:
    """Only a simulation can do without them."""
    for name, pool in config.pools.items():
        if name != OTHER and not any(getattr(pool, key) for key in TARGET_KEYS):
            key = _TARGET_OF_BACKEND.get(config.backend, "unit")
            example = {"unit": f"{name}.slice", "cgroup": f"/{name}", "pset": f"{name}_set"}[key]
            raise PolicyKeyError(
                ("pools", name), f"has no unit, cgroup or pset. Add, say, `{key}: {example}`."
            )


def check_targets(config: Config) -> None:
    expected = _TARGET_OF_BACKEND.get(config.backend)
    because = f"`backend: {config.backend}` needs"
    owners: dict[tuple[str, ...], tuple[str, str]] = {}
    for name, pool in config.pools.items():
        keys = [key for key in TARGET_KEYS if getattr(pool, key)]
        if len(keys) > 1:
            raise PolicyKeyError(
                ("pools", name, keys[1]), f"`{keys[0]}` is set too. Keep only one."
            )
        if keys and not expected:
            expected, because = keys[0], f"pool {quoted(name)} uses"
        if keys and keys[0] != expected:
            raise PolicyKeyError(
                ("pools", name, keys[0]),
                f"{because} `{expected}`, and a policy has one kind of target. Use `{expected}`.",
            )
        for key in (*keys, *_memory_caps(name, pool)):
            try:
                place = (key, *_ancestry(key, getattr(pool, key)))
            except ValueError as error:
                raise PolicyKeyError(("pools", name, key), str(error)) from None
            if place in owners:
                raise PolicyKeyError(
                    ("pools", name, key),
                    f"pool {quoted(owners[place][0])} has the same {key}. Give each pool its own.",
                )
            owners[place] = name, key
    for outer, inner in pairwise(sorted(owners)):
        if inner[: len(outer)] == outer:
            raise PolicyKeyError(
                ("pools", *owners[inner]),
                f"lies inside pool {quoted(owners[outer][0])}, and pools cannot nest. "
                "Remove one, or list the outer pool's children instead.",
            )


def _memory_caps(name: str, pool: Pool) -> list[str]:
    keys = [key for key in ("zone", "project") if getattr(pool, key)]
    if keys and not pool.pset:
        raise PolicyKeyError(("pools", name, keys[0]), "needs a Solaris `pset`. Remove it.")
    if len(keys) > 1:
        raise PolicyKeyError(("pools", name, "project"), "`zone` is set too. Keep only one.")
    return keys


def _ancestry(key: str, target: str) -> list[str]:
    """The target's path from the root, as far as its name shows it."""
    if key == "unit":
        return _unit_ancestry(target)
    if key == "cgroup":
        return _cgroup_ancestry(target)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.,-]*", target):
        raise ValueError(f"{quoted(target)} is not a {key} name. Use letters, digits and `_.,-`.")
    return [target]


def _unit_ancestry(unit: str) -> list[str]:
    if unit.startswith("/"):
        raise ValueError(f"{quoted(unit)} is a path. Write a unit's name, or use `cgroup`.")
    if not re.fullmatch(r"[A-Za-z0-9:_.\\@*-]+", unit):
        raise ValueError(
            f"{quoted(unit)} is not a unit name. Copy one from `systemctl list-units`."
        )
    stem, _, kind = unit.rpartition(".")
    if kind not in _UNIT_TYPES or not stem.strip("."):
        meant = closest(kind, _UNIT_TYPES) if stem else None
        base = stem.strip(".") or kind
        fix = f"'{base}.{meant}'" if meant else f"'{base}.slice' or '{base}.service'"
        raise ValueError(f"{quoted(unit)} is not a slice, service or scope. Did you mean {fix}?")
    if unit in NEVER_POOLS:
        raise ValueError(f"{unit} holds systemd or dra itself. Name a unit of your workload.")
    if stem.endswith("@"):
        raise ValueError(f"{unit} is a template. Name an instance, or the slice that holds them.")
    if kind != "slice" or "*" in unit:
        return [unit]
    if "" in (parts := stem.split("-")):
        raise ValueError(f"{unit} is not a slice name. A dash may only join parent and child.")
    return parts


def _cgroup_ancestry(path: str) -> list[str]:
    parts = path.split("/")[1:]
    if path == "/":
        raise ValueError("the root cgroup cannot be a pool. Name a cgroup below it.")
    if {".", ".."} & set(parts):
        raise ValueError(f"{quoted(path)} has a `.` or `..` part. Write the plain path.")
    if f"{path}/".startswith(f"{_CGROUP_MOUNT}/"):
        below = path.removeprefix(_CGROUP_MOUNT) or "/NAME"
        raise ValueError(f"the path starts below the mount point. Write {quoted(below)}.")
    return parts
