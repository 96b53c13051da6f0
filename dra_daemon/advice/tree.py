"""Where pools sit in a cgroup tree, and what lies outside them."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from dra_daemon.backends.linux.cgroup import ancestry
from dra_daemon.backends.linux.files import read_once
from dra_daemon.config.schema import Config


def children(folder: Path) -> list[Path]:
    """Empty if the cgroup has gone or may not be read."""
    _, names, _ = next(os.walk(folder), ("", [], []))
    return [folder / name for name in sorted(names)]


def subtree(folder: Path) -> Iterator[Path]:
    return (Path(path) for path, _, _ in os.walk(folder))


def has_tasks(folder: Path) -> bool:
    return b"populated 1" in read_once(folder / "cgroup.events")


def units(folder: Path) -> Iterator[Path]:
    """The system's units. What a service or scope holds belongs to another manager."""
    for child in children(folder):
        yield child
        if child.suffix == ".slice":
            yield from units(child)


def unit_name(folder: Path) -> str:
    # systemd prefixes an underscore to names that could clash with a cgroup file.
    return folder.name.removeprefix("_")


def pool_folders(config: Config, mount: Path) -> dict[str, Path]:
    """The cgroups of the pools that have one now."""
    by_unit = {unit_name(folder): folder for folder in units(mount)}
    found = {
        name: mount / pool.cgroup.lstrip("/") if pool.cgroup else by_unit.get(pool.unit or "")
        for name, pool in config.pools.items()
    }
    return {name: folder for name, folder in found.items() if folder and folder.is_dir()}


def unlisted(mount: Path, pools: Collection[Path]) -> list[str]:
    """The largest units that hold no pool: together they are `other`."""
    ancestors = {mount} | {level for pool in pools for level in ancestry(mount, pool)[1:]}
    outside = {child for folder in ancestors for child in children(folder)} - ancestors - {*pools}
    return sorted(unit_name(folder) for folder in outside if folder.suffix != ".mount")
