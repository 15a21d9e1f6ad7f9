"""Keeping what users' scripts print, without holding it all in memory."""

import mmap
import os
from collections.abc import Callable
from contextlib import suppress

from .linux import punch_hole

DIRECTORY = "/var/tmp"
MEMORY_BYTES = 4 << 20

Kept = Callable[[], bytes]


class Spool:
    """The first few MiB stay in memory, as does whatever an unlinked file has no room for."""

    def __init__(self) -> None:
        self._fd: int | None = None
        self._size = 0

    def keep(self, data: bytes, *, once: bool = False) -> Kept:
        """What is to be read only `once` then gives its room back: on a tmpfs that is our own memory."""
        at, size = self._size - MEMORY_BYTES, len(data)
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self._size += room

        def read() -> bytes:
            found = os.pread(fd, size, at)
            if once:
                punch_hole(fd, at, room)
            return found

        with suppress(OSError):
            if at >= 0 and data:
                fd = self._fd = self._fd or os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
                if os.pwrite(fd, data, at) == size:
                    return read
        return lambda: data

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
