"""Find a backend by name. Only the one in use is imported."""

import pkgutil
from pathlib import Path

from dra_daemon.backends.direct.files import given_roots, v1_mounts
from dra_daemon.backends.interface import Backend
from dra_daemon.config.schema import Config
from dra_daemon.config.targets import require_targets
from dra_daemon.config.wording import quoted, suggest
from dra_daemon.errors import DraError, PolicyKeyError

ENTRY_POINT_GROUP = "dra.backends"
BUILT_IN = {
    "systemd": "dra_daemon.backends.systemd:SystemdBackend",
    "cgroup2": "dra_daemon.backends.cgroup2:Cgroup2Backend",
    "cgroup1": "dra_daemon.backends.cgroup1:Cgroup1Backend",
    "solaris": "dra_daemon.backends.solaris:SolarisBackend",
}


def backend_name(config: Config) -> str:
    name = _from_targets(config) if config.backend == "auto" else config.backend
    if name in BUILT_IN:
        require_targets(config)
    elif name not in _registered():
        raise PolicyKeyError(("backend",), _unknown(name))
    return name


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


def _from_targets(config: Config) -> str:
    pools = config.pools.values()
    if any(pool.cgroup for pool in pools):
        # A hybrid host mounts version 2 as well, but without the controllers.
        proc = given_roots().get("proc", Path("/proc"))
        return "cgroup1" if "cpuset" in v1_mounts(proc) else "cgroup2"
    if any(pool.pset for pool in pools):
        return "solaris"
    return "simulated" if config.simulation and not any(pool.unit for pool in pools) else "systemd"


def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points  # Slow to import, and built-ins do without.

    return {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}


def _unknown(name: str) -> str:
    known = ["auto", *BUILT_IN, *sorted(_registered())]
    return f"there is no backend {quoted(name)}. {suggest(name, known)}"
