"""The index of `jobs/`: a line for each record that is over, in order of ending.

It lets `show --list` leave the records unread, and pruning leave `jobs/` unlisted. Pruning removes only the
files that the index names, so never another's.

Lines are appended to `index/open.lines`, which is closed from time to time as `<number>-<jobs>-<bytes>.lines`.
The oldest of those goes, with its records, once the rest are enough. A line is a checksum and a JSON array.
One that is torn or damaged is passed over, and its record is read in its place.
"""

import json
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from .directory import FORMAT, Directory
from .locks import if_free

KEPT_JOBS = 10_100  # 10,000, and room for jobs that are entered twice because they were recovered
MAX_BYTES = 1 << 30
SEGMENT_LINES, SEGMENT_BYTES = 128, 4 << 20
BLOCK = 4096
OPEN = "open.lines"
CLOSED = re.compile(r"([0-9]{12})-([0-9]+)-([0-9]+)\.lines")


class Line(NamedTuple):
    file: str
    begins_job: bool
    size: int  # of the record and of this line, on disk
    summary: list[Any]


class Segment(NamedTuple):
    number: int
    jobs: int
    size: int

    @property
    def file(self) -> str:
        return f"{self.number:012}-{self.jobs}-{self.size}.lines"


class Index:
    def __init__(self, state: Directory) -> None:
        self._index, self._jobs = state.child("index"), state.child("jobs")

    def if_free(self) -> AbstractContextManager[bool]:
        """Held while segments are closed and removed."""
        return if_free(self._index, "lock")

    def add(self, file: str, begins_job: bool, summary: Iterable[Any]) -> None:
        """Takes no lock. A line that cannot be written is added by the next reader to miss it."""
        with suppress(OSError):
            text = json.dumps(list(summary), separators=(",", ":"))
            blocks = -(-os.lstat(file, dir_fd=self._jobs.fd).st_size // BLOCK)
            size = blocks * BLOCK + len(text) + 200  # and the rest of the line, and the name in `jobs/`
            line = f'[{FORMAT},"{file}",{begins_job:d},{size},{text}]'.encode()
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
            with open(os.open(OPEN, flags, 0o600, dir_fd=self._index.fd), "wb", buffering=0) as out:
                out.write(b"\n%08x %b" % (zlib.crc32(line), line))

    def summaries(self) -> dict[str, list[Any]]:
        """By the record's file. The last line for each counts."""
        files = [*(segment.file for segment in self._closed()), OPEN]
        return {row[1]: row[4] for file in files for row in self._rows(file)}

    def prune(self) -> None:
        """Call with the lock. Removes about as much as has been added since the last call."""
        lines = self._lines(OPEN)
        size = sum(line.size for line in lines)
        if len(lines) < SEGMENT_LINES and size < SEGMENT_BYTES:
            return
        segments = self._closed()
        number = segments[-1].number + 1 if segments else 1
        segments.append(Segment(number, sum(line.begins_job for line in lines), size))
        os.rename(OPEN, segments[-1].file, src_dir_fd=self._index.fd, dst_dir_fd=self._index.fd)
        jobs, size = sum(s.jobs for s in segments), sum(s.size for s in segments)
        for oldest in segments:
            if jobs - oldest.jobs < KEPT_JOBS and size + SEGMENT_BYTES <= MAX_BYTES:
                break
            for line in self._lines(oldest.file):
                self._jobs.remove(line.file)
                self._jobs.remove(f"{line.file}.tmp")
            self._index.remove(oldest.file)
            jobs, size = jobs - oldest.jobs, size - oldest.size

    def _closed(self) -> list[Segment]:
        """Oldest first."""
        matches = filter(None, map(CLOSED.fullmatch, self._index.names()))
        return [Segment(*map(int, match.groups())) for match in matches]

    def _lines(self, file: str) -> list[Line]:
        return [Line(*row[1:]) for row in self._rows(file)]

    def _rows(self, file: str) -> list[list[Any]]:
        try:
            with open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=self._index.fd), "rb") as source:
                lines = source.read().split(b"\n")
        except FileNotFoundError:
            return []
        sound = [line[9:] for line in lines if line[:9] == b"%08x " % zlib.crc32(line[9:])]
        return [row for row in json.loads(b"[%b]" % b",".join(sound)) if row[0] == FORMAT]
