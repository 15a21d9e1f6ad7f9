"""Reading a child's output within a bound, for as long as the child lives and no longer."""

import asyncio
import fcntl
import os
import sys
import termios

from ..rules.quotation import tail_of
from .launch import Launch
from .reaper import Child, Reaper, unborn
from .spool import Kept, Spool

CHUNK = 65536
SPOOLED_BYTES = 8192


class Capture:
    """Spawns a process and keeps the first `keep` bytes of its stdout, and the tails of its output."""

    def __init__(self, reaper: Reaper, launch: Launch, keep: int = 0, spool: Spool | None = None) -> None:
        self._reaper, self._room, self._spool = reaper, keep, spool
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, int] = {}  # the number of each pipe's stream
        self._kept: list[Kept] = []
        self._fresh = bytearray()
        self.cut = False
        self._tails, self._whole_lines = {1: b"", 2: b""}, b""  # the second is of both streams
        ends: list[int] = []
        try:
            for stream in self._tails:
                fd, end = reaper.pipe(launch.user)
                ends.append(end)
                os.set_blocking(fd, False)
                self._open[fd] = stream
                self._loop.add_reader(fd, self._read, fd)
            self.child: Child = reaper.spawn(launch._replace(streams=(None, ends[0], ends[1])))
        except OSError as error:
            self.child = unborn(error)
        finally:
            for end in ends:
                os.close(end)

    def stdout(self) -> bytes:
        """Returns the bytes that were to be kept. It can be called only once."""
        return b"".join([*(kept() for kept in self._kept), self._fresh])

    @property
    def output(self) -> bytes:
        return self._tails[1]

    @property
    def errors(self) -> bytes:
        return self._tails[2]

    @property
    def both(self) -> bytes:
        return b"\n".join([self._whole_lines, *(tail.rpartition(b"\n")[2] for tail in self._tails.values())])

    def _keep(self, data: bytes) -> None:
        self._fresh += data[: self._room]
        self.cut |= len(data) > self._room
        self._room = max(0, self._room - len(data))
        if self._spool and len(self._fresh) > SPOOLED_BYTES:
            self._kept.append(self._spool.keep(bytes(self._fresh), once=True))
            self._fresh = bytearray()

    def _read(self, fd: int, size: int = CHUNK) -> None:
        try:
            data = os.read(fd, size)
        except BlockingIOError:
            return
        if not data:
            return self._close(fd)
        stream = self._open[fd]
        if stream == 1:
            self._keep(data)
        # Only whole lines are mixed, or one stream could break into the other's secret.
        ended, newline, _ = (self._tails[stream].rpartition(b"\n")[2] + data).rpartition(b"\n")
        self._whole_lines = tail_of(self._whole_lines + ended + newline)
        self._tails[stream] = tail_of(self._tails[stream] + data)

    def _close(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        del self._open[fd]
        os.close(fd)

    def finish(self, reader: Launch | None) -> None:
        """Take what the child left in the pipes. End of file may never come: its daemons hold them too.

        Their output goes to a process made as `reader` says, so that it is at their own expense, or else nowhere.
        """
        for fd in list(self._open):
            if waiting := int.from_bytes(fcntl.ioctl(fd, termios.FIONREAD, bytes(4)), sys.byteorder):
                self._read(fd, waiting)
            if fd in self._open:  # the user owns the pipe, and may have read from it too
                self._read(fd, 1)
            if fd in self._open and reader:
                # Closing it would kill the daemon by SIGPIPE. This reader ends when the last writer does.
                os.set_blocking(fd, True)
                cat = reader._replace(argv=["/bin/cat"], streams=(fd, None, None), detached=True)
                self._reaper.spawn(cat)
            if fd in self._open:
                self._close(fd)
