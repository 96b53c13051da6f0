"""Ways to use memory, run inside the guest's pools. Sizes are MiB.

Each mode that runs for ever keeps a count of what it has done in its progress file.
"""

import mmap
import os
import random
import sys
import time
from pathlib import Path

MIB = 1 << 20
CHUNK = 64 * 1024


def touch(mib):
    area = mmap.mmap(-1, mib * MIB, flags=mmap.MAP_PRIVATE)
    area.madvise(mmap.MADV_HUGEPAGE)
    # Every small page too, since the kernel may fall back to them.
    area[:: mmap.PAGESIZE] = b"x" * (len(area) // mmap.PAGESIZE)
    return area


def huge(mib):
    """Allocate as fast as possible, and report the microseconds that it took."""
    started_ns = time.monotonic_ns()
    area = touch(int(mib))
    took_ns = time.monotonic_ns() - started_ns
    area.close()
    yield took_ns // 1000


def heap(mib, mib_per_s=1e9):
    """Grow to this size, then keep using all of it."""
    areas = []
    for _ in range(int(mib) // 16):
        areas.append(touch(16))
        time.sleep(16 / float(mib_per_s))
        yield 16 * len(areas)
    while True:
        for area in areas:
            area[:: mmap.PAGESIZE]
            time.sleep(0.01)
        yield 16 * len(areas)


def leak(mib_per_s):
    areas = []
    while True:
        areas.append(touch(8))
        time.sleep(8 / float(mib_per_s))
        yield 8 * len(areas)


def fill(path, mib):
    with Path(path).open("wb", buffering=0) as file:
        for written in range(int(mib)):
            file.write(bytes(MIB))
            yield written + 1


def stream(path, mib_per_s):
    with Path(path).open("rb", buffering=0) as file:
        while file.read(MIB):
            time.sleep(1 / float(mib_per_s))
            yield file.tell() // MIB


def reread(path, pause_s=0):
    """Read a file's chunks at random, pausing after each MiB."""
    descriptor = os.open(path, os.O_RDONLY)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    chunks, done = os.fstat(descriptor).st_size // CHUNK, 0
    while True:
        for _ in range(MIB // CHUNK):
            os.pread(descriptor, CHUNK, random.randrange(chunks) * CHUNK)
        time.sleep(float(pause_s))
        done += 1
        yield done


if __name__ == "__main__":
    progress, mode, *arguments = sys.argv[1:]
    output = os.open(progress, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for count in globals()[mode](*arguments):
        os.pwrite(output, b"%15d" % count, 0)
