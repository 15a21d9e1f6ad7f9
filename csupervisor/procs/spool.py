"""Keeping what users' scripts print, without holding it all in memory."""

import os
from collections.abc import Callable
from contextlib import suppress

DIRECTORY = "/var/tmp"
MEMORY_BYTES = 4 << 20

Kept = Callable[[], bytes]


class Spool:
    """The first few MiB stay in memory, as does whatever an unlinked file has no room for."""

    def __init__(self) -> None:
        self._fd: int | None = None
        self._size = 0

    def keep(self, data: bytes) -> Kept:
        at, size = self._size - MEMORY_BYTES, len(data)
        self._size += size
        with suppress(OSError):
            if at >= 0 and data:
                fd = self._fd = self._fd or os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
                if os.pwrite(fd, data, at) == size:
                    return lambda: os.pread(fd, size, at)
        return lambda: data

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
