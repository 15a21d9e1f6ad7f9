"""The index of `jobs/`: a line for each record that is over, so that `show --list` can leave the records unread.

It is only a cache. Lines are appended to `index/open.lines`, which is moved into `closed.lines` from time to
time. A line is a checksum and a JSON array. One that is torn or damaged is passed over, and its record is read.
"""

import json
import zlib
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from .directory import FORMAT, Directory

OPEN_LINES, OPEN_BYTES = 128, 4 << 20  # of records, between two prunings
OPEN, CLOSED = "open.lines", "closed.lines"


class Row(NamedTuple):
    format: int
    file: str
    begins_job: bool
    size: int  # of the record
    summary: list[Any]


class Index:
    def __init__(self, state: Directory) -> None:
        self._index = state.child("index")

    def add(self, file: str, begins_job: bool, size: int, summary: Iterable[Any]) -> None:
        """Append a line, with no lock. One that is lost is added by the next reader to miss it."""
        line = json.dumps(Row(FORMAT, file, begins_job, size, list(summary)), separators=(",", ":")).encode()
        self._index.append(OPEN, b"\n%08x %b" % (zlib.crc32(line), line))

    def summaries(self) -> dict[str, list[Any]]:
        """Returns them by the record's file. The last line for each counts."""
        return {row.file: row.summary for row in self._rows(self._files())}

    def is_full(self) -> bool:
        rows = self._rows([OPEN])
        return len(rows) >= OPEN_LINES or sum(row.size for row in rows) >= OPEN_BYTES

    def close(self, kept: Container[str]) -> None:
        """Start a new open file, and forget the records that are not `kept`."""
        files = self._files()
        lines = [line for line in self._lines(files) if line.split(b'"', 2)[1].decode() in kept]
        self._index.write_bytes(CLOSED, b"\n".join(lines))
        for file in set(files) - {CLOSED}:
            self._index.remove(file)

    def _files(self) -> list[str]:
        return [name for name in self._index.names() if name.endswith(".lines")]

    def _lines(self, files: Iterable[str]) -> list[bytes]:
        lines = (line for file in files for line in (self._index.read_bytes(file) or b"").split(b"\n"))
        ours = (line for line in lines if line.startswith(b'[%d,"' % FORMAT, 9))
        return [line for line in ours if line[:9] == b"%08x " % zlib.crc32(line[9:])]

    def _rows(self, files: Iterable[str]) -> list[Row]:
        return [Row(*row) for row in json.loads(b"[%b]" % b",".join(line[9:] for line in self._lines(files)))]
