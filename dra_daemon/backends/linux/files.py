"""Kernel files read through descriptors that stay open, which is several times cheaper."""

import os
import re
import resource
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from dra_daemon.errors import DraError


class Roots(Struct, frozen=True):
    mount: Path = Path("/sys/fs/cgroup")
    proc: Path = Path("/proc")
    sysfs: Path = Path("/sys")
    root: Path = Path("/")
    """Of /boot, /etc and /run."""

    def boot_id(self) -> str:
        return (self.proc / "sys/kernel/random/boot_id").read_text().strip()

    def kernel_release(self) -> str:
        return read_once(self.proc / "sys/kernel/osrelease").decode().strip()

    def kernel_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.kernel_release())[:2]))


class KeptFile:
    """Reads as empty while the file is missing. Cgroup files come and go with controllers."""

    __slots__ = ("_path", "descriptor", "text")

    def __init__(self, path: Path) -> None:
        self._path = os.fspath(path)
        self.descriptor = -1
        self.text = b""
        """What `read` last returned."""

    def read(self, size: int = 8192) -> bytes:
        if self.descriptor >= 0:
            try:
                self.text = os.pread(self.descriptor, size, 0)
                if self.text:
                    return self.text
            except OSError:
                pass
            self.close()
        try:
            self.descriptor = os.open(self._path, os.O_RDONLY)
            self.text = os.pread(self.descriptor, size, 0)
        except OSError:
            self.text = b""
        return self.text

    def read_all(self) -> bytes:
        """For files of many records, which the kernel hands out about a page at a time."""
        parts = [self.read(65536)]
        offset = 0
        while parts[-1]:
            offset += len(parts[-1])
            parts.append(os.pread(self.descriptor, 65536, offset))
        return b"".join(parts)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class Snapshot:
    """What some short files held when last read. Comparing is much cheaper than parsing."""

    def __init__(self, files: Sequence[KeptFile]) -> None:
        self._files, self._texts = files, [file.text for file in files]

    def still_holds(self) -> bool:
        """False, too, where a file is missing, empty or long."""
        try:
            texts = [os.pread(file.descriptor, 256, 0) or None for file in self._files]
        except OSError:
            return False
        return texts == self._texts


def read_once(path: Path) -> bytes:
    """Empty if the file is missing."""
    file = KeptFile(path)
    try:
        return file.read()
    finally:
        file.close()


def field(data: bytes, key: bytes) -> int:
    """The number after `key` at the start of a line, or 0 where this kernel has no such line."""
    start = 0 if data.startswith(key) else data.find(b"\n" + key) + 1 or len(data)
    start += len(key)
    words = data[start : start + 48].split(None, 1)
    return int(words[0]) if words else 0


def limit_bytes(data: bytes) -> int | None:
    """A limit such as `memory.high`; None for no limit."""
    return int(data) if data[:1].isdigit() else None


def stall_us(pressure: bytes) -> int | None:
    """The `some` total of a pressure file; None without PSI."""
    start = pressure.find(b"total=")
    return int(pressure[start + 6 : pressure.index(b"\n")]) if start >= 0 else None


def allow_descriptors(count: int) -> None:
    """Take the hard limit: besides `count`, every unit that starts beside a pool needs one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > hard:
        raise DraError(
            f"these pools need {count} open files and the limit is {hard}; "
            "raise it with `ulimit -n`, or LimitNOFILE= in the unit"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
