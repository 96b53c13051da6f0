"""Where the daemon keeps its files, found even when the policy is broken or missing."""

from contextlib import suppress
from pathlib import Path

from dra_daemon.errors import DraError

DEFAULT_CONFIG = Path("/etc/dra/dra.yaml")
INSTALLED_SAMPLES = (Path("/usr/local/share/dra/dra.yaml"), Path("/usr/share/dra/dra.yaml"))
"""In force, in dry-run, until there is a policy in /etc/dra."""
DEFAULT_STATE_DIR = Path("/var/lib/dra")
DEFAULT_RUNTIME_DIR = Path("/run/dra")


def find_state_dir(config_path: Path) -> Path:
    return _find(config_path, "state_dir") or DEFAULT_STATE_DIR


def find_runtime_dir(config_path: Path) -> Path:
    return _find(config_path, "runtime_dir") or DEFAULT_RUNTIME_DIR


def _find(config_path: Path, key: str) -> Path | None:
    from dra_daemon.config.document import parse, policy_files, read_file

    files = [config_path]
    with suppress(OSError):
        files = policy_files(config_path)
    for file in reversed(files):
        try:
            data = read_file(file)
        except DraError:
            continue
        # If the file does not parse, the key's own line still may.
        own_lines = [line for line in data.splitlines() if key.encode() in line]
        for text in (data, *own_lines):
            with suppress(DraError):
                entries = parse(text, file).value
                node = entries.get(key) if isinstance(entries, dict) else None
                if node and isinstance(node.value, str) and node.value.strip().isprintable():
                    return file.absolute().parent / node.value.strip() if node.value else None
                if text is data:
                    break
    return None
