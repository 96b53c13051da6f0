"""History on disk: numbered segment files, each a header line followed by frames.

A frame is its length and time span, then one compressed `Chunk`. Files are only appended to, and
never after a restart or a failed write, so a torn frame is always the last of its file.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from dra_daemon.service.protocol import Explanation, TimedEvent, plain_number

FOLDER = "history"
HEADER = b"dra history 2\n"
_READABLE_HEADERS = (b"dra history 1\n", HEADER)
"""Format 1 has neither the last three columns, nor fences, nor `Setting.shared`."""
COLUMNS = (
    "cpu_busy",
    "cpu_waiting",
    "measured",
    "weight",
    "cpus",
    "live_cpus",
    "memory_limit_bytes",
    "live_memory_limit_bytes",
    "memory_used_bytes",
    "memory_working_set_bytes",
    "memory_waiting",
    "kernel_weight",
    "latency_s",
    "latency_objective_s",
)
VALUE_TYPE = "<f4"
TIME_TYPE = "<f8"
_FRAME = struct.Struct("<Idd")


class Setting(msgspec.Struct, frozen=True):
    """What holds for a whole chunk."""

    pools: tuple[str, ...]
    host_cpus: int
    host_memory_bytes: int
    cpus_per_unit: int
    memory_block_bytes: int
    policy: str
    mode: str
    shared: tuple[str, ...] = ()
    """The pools that share CPUs, so that their counts of CPUs overlap."""


class Chunk(msgspec.Struct, frozen=True):
    setting: Setting
    times: bytes
    """Rows × (wall time at the row's end, seconds that it covers)."""
    values: bytes
    """`COLUMNS` × pools × rows, so that what changes slowly compresses well."""
    events: list[TimedEvent]
    explanations: list[Explanation]


def segments(folder: Path) -> list[Path]:
    """Oldest first. Numbers, unlike times, keep their order when the clock jumps."""
    found = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in found if path.suffix == ".seg" and path.stem.isdecimal())


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:010d}.seg"


def encode_frame(chunk: Chunk, first_s: float, last_s: float) -> bytes:
    packed = zlib.compress(msgspec.msgpack.encode(chunk, enc_hook=plain_number), 1)
    return _FRAME.pack(len(packed), first_s, last_s) + packed


class UnknownFormatError(ValueError):
    pass


def read_chunks(path: Path, since_s: float, until_s: float) -> Iterator[Chunk]:
    """Those that overlap the span, leaving out any that are torn or damaged."""
    decoder = msgspec.msgpack.Decoder(Chunk)
    with path.open("rb") as file:
        header = file.read(len(HEADER))
        if not any(known.startswith(header) for known in _READABLE_HEADERS):
            raise UnknownFormatError(path)
        size = os.fstat(file.fileno()).st_size
        while len(start := file.read(_FRAME.size)) == _FRAME.size:
            length, first_s, last_s = _FRAME.unpack(start)
            if not 0 < length <= size - file.tell():
                return
            if last_s < since_s or first_s > until_s:
                file.seek(length, os.SEEK_CUR)
                continue
            try:
                chunk = decoder.decode(zlib.decompress(file.read(length)))
            except (zlib.error, msgspec.DecodeError):
                continue
            yield chunk
