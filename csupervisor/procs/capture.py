"""Reading a child's output within a bound, for as long as the child lives and no longer."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import Callable

from .launch import Launch
from .reaper import Child, Reaper, unborn
from .spool import Kept, Spool

TAIL_BYTES = 4096
CHUNK = 65536
SPOOLED_BYTES = 8192


class Capture:
    """Spawns a process and keeps the first `keep` bytes of its stdout, and the tails of its output."""

    def __init__(self, reaper: Reaper, launch: Launch, keep: int = 0, spool: Spool | None = None) -> None:
        self._reaper, self._room, self._spool = reaper, keep, spool
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, Callable[[bytes], None]] = {}
        self._kept: list[Kept] = []
        self._fresh = bytearray()
        self.cut = False
        self.tail = self.output_tail = self.error_tail = b""
        ends: list[int] = []
        try:
            for sink in (self._on_stdout, self._on_stderr):
                fd, end = reaper.pipe(launch.user)
                ends.append(end)
                os.set_blocking(fd, False)
                self._open[fd] = sink
                self._loop.add_reader(fd, self._read, fd)
            self.child: Child = reaper.spawn(launch._replace(streams=(None, ends[0], ends[1])))
        except OSError as error:
            self.child = unborn(error)
        finally:
            for end in ends:
                os.close(end)

    def stdout(self) -> bytes:
        """To be called once."""
        return b"".join(kept() for kept in self._kept) + self._fresh

    def _on_stdout(self, data: bytes) -> None:
        self._fresh += data[: self._room]
        self.cut |= len(data) > self._room
        self._room = max(0, self._room - len(data))
        if self._spool and len(self._fresh) > SPOOLED_BYTES:
            self._kept.append(self._spool.keep(bytes(self._fresh), once=True))
            self._fresh = bytearray()
        self.output_tail = (self.output_tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]

    def _on_stderr(self, data: bytes) -> None:
        self.error_tail = (self.error_tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
        self.tail = (self.tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]

    def _read(self, fd: int, size: int = CHUNK) -> None:
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return
        if data:
            self._open[fd](data)
        else:
            self._close(fd)

    def _close(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        del self._open[fd]
        os.close(fd)

    def finish(self, reader: Launch | None = None) -> None:
        """Take what the child left in the pipes. End of file may never come: its daemons hold them too.

        Their output goes to a process made as `reader` says, so that it is at their own expense.
        """
        for fd in list(self._open):
            if waiting := int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder):
                self._read(fd, waiting)
            if fd in self._open:  # the user owns the pipe, and may have read from it too
                self._read(fd, 1)
            if fd in self._open:
                # Closing it would kill the daemon by SIGPIPE. This reader ends when the last writer does.
                os.set_blocking(fd, True)
                self._reaper.spawn(
                    (reader or Launch())._replace(argv=["/bin/cat"], streams=(fd, None, None), detached=True)
                )
                self._close(fd)
