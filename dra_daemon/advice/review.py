"""A policy held against the host it would manage."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.advice.conflicts import cpu_quotas, pinned_threads, rival_programs
from dra_daemon.advice.finding import Finding
from dra_daemon.advice.room import Room, measure_room, room_findings
from dra_daemon.advice.sandbox import beyond_sandbox
from dra_daemon.advice.sharing import sharing_findings
from dra_daemon.advice.tree import has_tasks, pool_folders, unit_name, units, unlisted
from dra_daemon.backends.direct.files import given_roots
from dra_daemon.backends.interface import Host
from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.registry import backend_name, open_backend
from dra_daemon.config.patterns import expanded, matches, patterns
from dra_daemon.config.schema import Config
from dra_daemon.control.limits import check_limits


class Review(Struct, frozen=True):
    backend: str
    room: Room
    other: tuple[str, ...]
    """The running units that make up the pool `other`."""
    findings: tuple[Finding, ...]


def review(config: Config) -> Review:
    """Raises PolicyKeyError for whatever would stop the daemon from starting."""
    name = backend_name(config)
    roots = Roots() if name == "systemd" else Roots(**given_roots())
    unmatched: list[Finding] = []
    if name == "systemd":
        config, unmatched = _with_matches(config, roots.mount)
    with closing(open_backend(name, config.state_dir)) as backend:
        found = review_host(config, name, backend.inspect(config), roots)
    return replace(found, findings=(*unmatched, *found.findings))


def _with_matches(config: Config, mount: Path) -> tuple[Config, list[Finding]]:
    running = {
        unit_name(folder): tuple(map(unit_name, folder.relative_to(mount).parents[:-1]))
        for folder in units(mount)
    }
    matched = expanded(config, running)
    return matched, [
        Finding("note", "lacks", f"Pool {name}: {pattern} matches no running unit that is free.")
        for name, pattern in patterns(config).items()
        if not any(matches(pattern, unit) for unit in matched.pools.keys() - config.pools.keys())
    ]


def review_host(config: Config, backend: str, host: Host, roots: Roots) -> Review:
    check_limits(config, host)
    room = measure_room(config, host)
    findings = list(_reported(config, host))
    if any(facts.name in config.pools for facts in host.pools):
        findings += room_findings(room)
    findings += sharing_findings(config, host)
    if backend in ("systemd", "cgroup2", "cgroup1"):
        findings += _conflicts(config, host, room, roots, is_version_1=backend == "cgroup1")
    other = []
    if backend == "systemd":
        findings += _empty_services(config, roots.mount)
        findings += beyond_sandbox(config)
        other = unlisted(roots.mount, pool_folders(config, roots.mount).values())
    return Review(backend, room, tuple(other), tuple(findings))


def _reported(config: Config, host: Host) -> Iterator[Finding]:
    yield from (Finding("warning", "lacks", lack) for lack in host.lacks)
    if host.observe_only:
        yield Finding("warning", "conflict", f"dra will only watch: {host.observe_only}")
    for facts in host.pools:
        if facts.stood_down:
            message = f"dra will leave pool {facts.name} alone: {facts.stood_down}"
            yield Finding("warning", "conflict", message)
    present = {facts.name for facts in host.pools}
    for name in config.pools:
        if name not in present:
            yield Finding("note", "lacks", f"Pool {name} is not here now. It joins when it starts.")


def _conflicts(
    config: Config, host: Host, room: Room, roots: Roots, is_version_1: bool
) -> Iterator[Finding]:
    yield from rival_programs(roots.proc, any(pool.memory for pool in config.pools.values()))
    quota_mount = (roots.mount / "cpu").resolve() if is_version_1 else roots.mount
    cpusets = replace(roots, mount=roots.mount / "cpuset") if is_version_1 else roots
    folders = pool_folders(config, cpusets.mount)
    for pool in room.pools:
        # A pool that shares wastes nothing by leaving a CPU unused.
        if pool.cpus and config.is_exclusive(pool.name) and (folder := folders.get(pool.name)):
            quota_folder = quota_mount / folder.relative_to(cpusets.mount)
            yield from cpu_quotas(pool.name, quota_folder, quota_mount, pool.cpus[1])
            yield from pinned_threads(pool.name, folder, cpusets, {cpu.id for cpu in host.cpus})


def _empty_services(config: Config, mount: Path) -> Iterator[Finding]:
    """Such as Debian's postgresql.service, which only starts postgresql@15-main.service."""
    busy = {unit_name(folder): folder for folder in units(mount) if has_tasks(folder)}
    for name, pool in config.pools.items():
        stem, _, kind = (pool.unit or "").rpartition(".")
        if kind != "service" or pool.unit in busy:
            continue
        if instances := [unit for unit in busy if unit.startswith(f"{stem}@")]:
            holder = unit_name(busy[instances[0]].parent)
            is_own_slice = holder.replace(r"\x2d", "-") == f"system-{stem}.slice"
            yield Finding(
                "warning",
                "policy",
                f"Pool {name} manages nothing: {pool.unit} has no processes. They are in "
                f"{instances[0]}. Write `unit: {holder if is_own_slice else instances[0]}`.",
            )
