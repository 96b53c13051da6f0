"""Append frames to segment files, and delete the oldest to stay within age and size."""

import os
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from dra_daemon.config.schema import History
from dra_daemon.service.history.format import HEADER, segment_path, segments

_SEGMENTS_WHEN_FULL = 32
"""History is deleted a segment at a time, so this much finer than its limits."""


@dataclass
class _Segment:
    path: Path
    size_bytes: int
    last_s: float


class SegmentFiles:
    """Used by one thread. A file's modification time is that of its last row."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._segments: deque[_Segment] = deque()
        self._open_since_s: float | None = None
        """None while the newest segment may end in a torn frame."""

    def append(self, frame: bytes, last_s: float, limits: History) -> None:
        needed_bytes = len(HEADER) + len(frame)
        if needed_bytes > limits.max_size:
            raise ValueError(f"history.max_size is less than one write of {needed_bytes} bytes")
        open_since_s, self._open_since_s = self._open_since_s, None
        if open_since_s is None:
            self._scan()
        number = int(self._segments[-1].path.stem) + 1 if self._segments else 1
        self._prune(last_s - limits.keep, limits.max_size - needed_bytes)
        if (
            open_since_s is None
            or not self._segments
            or not self._segments[-1].path.exists()
            or abs(last_s - open_since_s) >= limits.keep / _SEGMENTS_WHEN_FULL
            or self._segments[-1].size_bytes >= limits.max_size / _SEGMENTS_WHEN_FULL
        ):
            self._make_folder()
            self._segments.append(_Segment(segment_path(self._folder, number), 0, last_s))
            open_since_s, frame = last_s, HEADER + frame
        self._write(self._segments[-1], frame, last_s)
        self._open_since_s = open_since_s

    def _write(self, segment: _Segment, data: bytes, last_s: float) -> None:
        try:
            with segment.path.open("ab") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(data)
        except OSError:
            if not segment.size_bytes:  # Or a full disk would collect an empty file per attempt.
                segment.path.unlink(missing_ok=True)
            raise
        os.utime(segment.path, (last_s, last_s))
        segment.size_bytes += len(data)
        segment.last_s = last_s

    def _make_folder(self) -> None:
        if not self._folder.is_dir():
            self._folder.mkdir()
            self._folder.chmod(0o755)

    def _scan(self) -> None:
        stats = ((path, path.stat()) for path in segments(self._folder))
        self._segments = deque(_Segment(path, stat.st_size, stat.st_mtime) for path, stat in stats)

    def _prune(self, oldest_s: float, room_bytes: int) -> None:
        size_bytes = sum(segment.size_bytes for segment in self._segments)
        while self._segments and (size_bytes > room_bytes or self._segments[0].last_s < oldest_s):
            oldest = self._segments.popleft()
            oldest.path.unlink(missing_ok=True)
            size_bytes -= oldest.size_bytes
