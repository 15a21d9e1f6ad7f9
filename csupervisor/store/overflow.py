"""A directory whose files go to /run when its disk will not take them. They then outlast a crash, if not a reboot."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..rules.errors import Problem
from .directory import RUN, Directory

MOST_BYTES = 64 << 20  # from one process, whose memory they count as

T = TypeVar("T")


class Overflowing(Directory):
    """A file that has overflowed stays in /run, and hides any older version on the disk."""

    def __init__(self, name: str, parent: Directory, *, may_add: bool) -> None:
        """Unless we `may_add` to the overflow, we only use what others have put there."""
        super().__init__(name, parent)
        self._disk = Directory(name, parent)
        self._spare = Directory(f"{RUN}/overflow-{zlib.crc32(os.fsencode(parent.path)):08x}-{name}")
        self._may_add, self._added = may_add, 0

    def _has_overflowed(self, name: str = "") -> bool:
        return name != "." and os.access(f"{self._spare.path}/{name}", os.F_OK)

    def _holder(self, name: str) -> Directory:
        return self._spare if self._has_overflowed(name) else self._disk

    def _make_room(self, size: int) -> bool:
        """Half of /run stays free, since no job can start without it."""
        self._added += size
        with suppress(OSError):
            if self._may_add and self._added <= MOST_BYTES:
                os.makedirs(RUN, 0o700, exist_ok=True)
                run = os.statvfs(RUN)
                has_blocks = 2 * (run.f_bavail - size // run.f_frsize) >= run.f_blocks
                return has_blocks and 2 * run.f_favail >= run.f_files
        return False

    def _put(self, name: str, size: int, put: Callable[[Directory], T]) -> T:
        """Do it where the file is or else, if the disk refuses, in the overflow."""
        if self._has_overflowed(name):
            if size and not self._make_room(size):
                raise Problem(f"cannot write {self._spare.path}/{name}: it may take no more room")
            return put(self._spare)
        try:
            return put(self._disk)
        except Problem:
            if not self._make_room(size):
                raise
        return put(self._spare)

    def names(self, prefix: str = "") -> list[str]:
        names = self._disk.names(prefix)
        return sorted({*names, *self._spare.names(prefix)}) if self._has_overflowed() else names

    def status(self, name: str) -> os.stat_result | None:
        return self._holder(name).status(name)

    def read_bytes(self, name: str, start: int = 0) -> bytes | None:
        return self._holder(name).read_bytes(name, start)

    def read(self, name: str, kind: type[T]) -> T | None:
        return self._holder(name).read(name, kind)

    def sync(self, name: str = ".") -> None:
        self._holder(name).sync(name)

    def open_lock(self, name: str) -> int:
        return self._put(name, 0, lambda place: place.open_lock(name))

    def touch(self, name: str) -> None:
        """The name goes on the disk even if its content has overflowed, so that it outlasts a reboot."""
        try:
            self._disk.touch(name)
        except Problem:
            super().touch(name)

    def write_bytes(self, name: str, data: bytes, *, durable: bool = False) -> None:
        self._put(name, len(data), lambda place: place.write_bytes(name, data, durable=durable))

    def append(self, name: str, data: bytes, header: bytes = b"") -> None:
        whole = 0  # the file's size before the disk took what it could of `data`
        with suppress(Problem):  # then the write fails too
            whole = found.st_size if (found := self.status(name)) else 0

        def put(place: Directory) -> None:
            if place is self._disk or self._has_overflowed(name):
                place.append(name, data, header)
            else:
                place.write_bytes(name, ((self._disk.read_bytes(name) or b"")[:whole] or header) + data)

        self._put(name, len(data), put)

    def remove(self, name: str) -> bool:
        has_gone = self._disk.remove(name)
        return (not self._has_overflowed(name) or self._spare.remove(name)) and has_gone
