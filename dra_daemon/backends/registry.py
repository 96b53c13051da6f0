"""Find a backend by name. Only the one in use is imported."""

import os
import pkgutil
from pathlib import Path

from dra_daemon.backends.interface import Backend
from dra_daemon.config.schema import Config
from dra_daemon.errors import DraError, PolicyKeyError

ENTRY_POINT_GROUP = "dra.backends"
BUILT_IN = {
    "systemd": "dra_daemon.backends.systemd:SystemdBackend",
    "cgroup2": "dra_daemon.backends.cgroup2:Cgroup2Backend",
    "cgroup1": "dra_daemon.backends.cgroup1:Cgroup1Backend",
    "solaris": "dra_daemon.backends.solaris:SolarisBackend",
}


def backend_name(config: Config, cgroup_mount: Path = Path("/sys/fs/cgroup")) -> str:
    if config.backend != "auto":
        if config.backend not in BUILT_IN and config.backend not in _registered():
            raise PolicyKeyError(("backend",), _unknown(config.backend))
        return config.backend
    pools = config.pools.values()
    if any(pool.unit for pool in pools):
        return "systemd"
    if any(pool.cgroup for pool in pools):
        # A hybrid host mounts v2 further down, without the controllers.
        return "cgroup1" if os.path.ismount(cgroup_mount / "cpuset") else "cgroup2"
    if any(pool.pset for pool in pools):
        return "solaris"
    if config.simulation:
        return "simulated"
    raise PolicyKeyError(("pools",), "no pool has a target; give each a unit, cgroup or pset")


def open_backend(name: str, state_dir: Path) -> Backend:
    target = BUILT_IN.get(name) or _registered().get(name)
    if target is None:
        raise DraError(_unknown(name))
    try:
        backend: type[Backend] = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise DraError(
            f"the {name} backend cannot be loaded ({error}); reinstall its package"
        ) from error
    return backend(state_dir)


def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points  # Slow to import, and built-ins do without.

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _unknown(name: str) -> str:
    known = ", ".join(["auto", *BUILT_IN, *sorted(_registered())])
    return f"there is no backend {name!r}; use one of {known}"
