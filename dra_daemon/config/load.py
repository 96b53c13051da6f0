"""Read a policy file and its drop-ins."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dra_daemon.config.decode import decode
from dra_daemon.config.document import Node, merge, parse, policy_files, read_file
from dra_daemon.config.rules import check_rules
from dra_daemon.config.schema import WEIGHT_WITH_OBJECTIVE, Config
from dra_daemon.config.shapes import shape_of
from dra_daemon.config.targets import with_clean_cgroup
from dra_daemon.errors import PolicyKeyError


class PolicyFile(Struct, frozen=True):
    config: Config
    files: tuple[Path, ...]
    """The file, then its drop-ins in the order in which they were merged."""
    digest: str
    """SHA-256 over the files' bytes: equal on hosts that have the same files."""
    root: Node


def load(path: Path) -> PolicyFile:
    """Raises InputError with the file, line, key and fix."""
    files = policy_files(path)
    contents = [read_file(file) for file in files]
    root = parse(contents[0], files[0])
    for file, data in zip(files[1:], contents[1:], strict=True):
        root = merge(root, parse(data, file))
    config: Config = decode(root, shape_of(Config))
    pools = {name: with_clean_cgroup(pool) for name, pool in config.pools.items()}
    for name, pool in pools.items():
        keys = root.nearest(("pools", name)).value
        if pool.latency and isinstance(keys, dict) and "weight" not in keys:
            pools[name] = replace(pool, weight=WEIGHT_WITH_OBJECTIVE)
    digest = sha256(b"\0".join(contents)).hexdigest()
    policy_file = PolicyFile(replace(config, pools=pools), tuple(files), digest, root)
    with locating(policy_file):
        check_rules(policy_file.config)
    return policy_file


@contextmanager
def locating(policy_file: PolicyFile) -> Iterator[None]:
    """Give a PolicyKeyError raised inside the file and line of its key."""
    try:
        yield
    except PolicyKeyError as error:
        raise policy_file.root.nearest(error.key).mistake(error.key, error.problem) from None
