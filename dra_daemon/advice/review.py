"""A policy held against the host it would manage."""

import re
from collections.abc import Iterator
from contextlib import closing
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.advice.conflicts import cpu_quotas, pinned_threads, rival_programs
from dra_daemon.advice.finding import Finding
from dra_daemon.advice.room import Room, measure_room, room_findings
from dra_daemon.advice.tree import pool_folders, unlisted
from dra_daemon.backends.direct.files import given_roots
from dra_daemon.backends.interface import Host
from dra_daemon.backends.linux.files import Roots
from dra_daemon.backends.registry import backend_name, open_backend
from dra_daemon.config.schema import Config
from dra_daemon.control.limits import check_limits

_WRITABLE_FOLDERS = ("/run", "/var/run", "/var/lib")
_PRIVATE_FOLDERS = ("/tmp", "/var/tmp")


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
    with closing(open_backend(name, config.state_dir)) as backend:
        return review_host(config, name, backend.inspect(config), roots)


def review_host(config: Config, backend: str, host: Host, roots: Roots) -> Review:
    check_limits(config, host)
    room = measure_room(config, host)
    findings = list(_reported(config, host))
    if any(facts.name in config.pools for facts in host.pools):
        findings += room_findings(room)
    if backend in ("systemd", "cgroup2", "cgroup1"):
        findings += _conflicts(config, host, roots, is_version_1=backend == "cgroup1")
    other = []
    if backend == "systemd":
        findings += _beyond_sandbox(config)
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


def _beyond_sandbox(config: Config) -> Iterator[Finding]:
    """What works from a shell, but not inside dra.service."""
    for path in (config.state_dir, config.runtime_dir, config.metrics.textfile):
        if path and not any(map(path.is_relative_to, _WRITABLE_FOLDERS)):
            yield Finding(
                "warning",
                "lacks",
                f"dra.service may not write to {path}. Choose a path under /var/lib or /run, "
                "or add ReadWritePaths= with `systemctl edit dra`.",
            )
    for name, pool in config.pools.items():
        if not pool.backlog:
            continue
        if (file := pool.backlog.file) and any(map(file.is_relative_to, _PRIVATE_FOLDERS)):
            message = f"Pool {name}: dra.service has its own /tmp. Move {file} to /run."
            yield Finding("warning", "lacks", message)
        host = urlsplit(pool.backlog.url or "").hostname
        if host and not re.fullmatch(r"localhost|127(\.\d+){3}|::1", host):
            yield Finding(
                "warning",
                "lacks",
                f"Pool {name}: dra.service may reach only localhost, not {host}. "
                "Add IPAddressAllow= with `systemctl edit dra`.",
            )


def _conflicts(config: Config, host: Host, roots: Roots, is_version_1: bool) -> Iterator[Finding]:
    yield from rival_programs(roots.proc, any(pool.memory for pool in config.pools.values()))
    quota_mount = (roots.mount / "cpu").resolve() if is_version_1 else roots.mount
    cpusets = replace(roots, mount=roots.mount / "cpuset") if is_version_1 else roots
    cpu_ids = {cpu.id for cpu in host.cpus}
    for name, folder in pool_folders(config, cpusets.mount).items():
        if config.pools[name].cpus:
            yield from cpu_quotas(
                name, quota_mount / folder.relative_to(cpusets.mount), quota_mount
            )
            yield from pinned_threads(name, folder, cpusets, cpu_ids)
