"""What works from a shell, but not inside dra.service."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from dra_daemon.advice.finding import Finding
from dra_daemon.backends.linux.files import read_once
from dra_daemon.config.schema import Config, Source

_WRITABLE_FOLDERS = ("/run", "/var/run", "/var/lib")
_PRIVATE_FOLDERS = ("/tmp", "/var/tmp")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")
_SYSTEMD_FOLDER = Path("/etc/systemd")


def beyond_sandbox(config: Config, systemd_folder: Path = _SYSTEMD_FOLDER) -> Iterator[Finding]:
    drop_ins = b"\n".join(map(read_once, systemd_folder.glob("system*/dra.service.d/*.conf")))
    messages = [*_files(config, _added("ReadWritePaths", drop_ins))]
    if not _added("IPAddressAllow", drop_ins):
        messages += _addresses(config)
    return (Finding("warning", "lacks", message) for message in messages)


def _added(setting: str, drop_ins: bytes) -> list[str]:
    lines = re.findall(rf"^{setting} *=(.*)", drop_ins.decode(errors="replace"), re.MULTILINE)
    return [word.lstrip("-+") for line in lines for word in line.split()]


def _files(config: Config, writable: list[str]) -> Iterator[str]:
    for path in (config.state_dir, config.runtime_dir, config.metrics.textfile):
        if path and not any(map(path.is_relative_to, (*_WRITABLE_FOLDERS, *writable))):
            yield (
                f"dra.service may not write to {path}. Choose a path under /var/lib or /run, "
                "or add ReadWritePaths= with `systemctl edit dra`."
            )
    for name, source in _sources(config):
        if (file := source.file) and any(map(file.is_relative_to, _PRIVATE_FOLDERS)):
            yield f"Pool {name}: dra.service has its own /tmp. Move {file} to /run."


def _addresses(config: Config) -> Iterator[str]:
    fix = "`systemctl set-property dra IPAddressAllow=ADDRESS`"
    if not _LOOPBACK.fullmatch(config.metrics.address):
        yield f"dra.service answers only localhost. Admit each scraper or network with {fix}."
    for name, source in _sources(config):
        host = urlsplit(source.url or "").hostname
        if host and not _LOOPBACK.fullmatch(host):
            yield f"Pool {name}: dra.service may reach only localhost, not {host}. Run {fix}."


def _sources(config: Config) -> Iterator[tuple[str, Source]]:
    for name, pool in config.pools.items():
        yield from ((name, source) for source in (pool.backlog, pool.latency) if source)
