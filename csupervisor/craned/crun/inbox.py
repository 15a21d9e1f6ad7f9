"""What cfored sends for the tasks and X11 clients, held until they read it.

While we do not read, cfored drops input and stops taking our output, which a task may be waiting to write. So
we take everything at once: into memory, then into a file. Past that, whoever reads nothing is cut off.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterable

MAX_MEMORY_BYTES = 4 << 20
MAX_FILE_BYTES = 256 << 20
MAX_CHUNK_BYTES = 1 << 20
CHUNK_OVERHEAD = 256
WRITE_BYTES = 1 << 16
STALL_SECONDS = 10
FILE_DIRECTORY = "/var/tmp"


class Chunk:
    """Held, and counted, once however many tasks it is for."""

    def __init__(self, size: int, sinks: list["Sink"], data: bytes = b"", fd: int = -1, at: int = 0) -> None:
        self.size, self.sinks, self.readers = size, sinks, len(sinks)
        self.data, self._fd, self._at = data, fd, at

    def read(self, offset: int) -> bytes:
        if self.data:
            return self.data[offset : offset + WRITE_BYTES]
        return os.pread(self._fd, min(WRITE_BYTES, self.size - offset), self._at + offset)


class Sink:
    """Takes data before it has a descriptor: input can arrive while a task's prologs run."""

    def __init__(self, inbox: "Inbox") -> None:
        self._inbox, self._loop = inbox, asyncio.get_running_loop()
        self._fd: int | None = None
        self._chunks: deque[Chunk] = deque()
        self._offset = 0
        self.ended = False

    @property
    def backlog(self) -> int:
        return sum(chunk.size for chunk in self._chunks)

    def attach(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._flush()

    def feed(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        if len(self._chunks) == 1:
            self._flush()

    def end(self) -> None:
        """Close it once what is waiting has been written."""
        self.ended = True
        self._flush()

    def close(self) -> None:
        self.ended = True
        while self._chunks:
            self._inbox.release(self._chunks.popleft())
        if self._fd is not None:
            self._loop.remove_writer(self._fd)
            self._shut(self._fd)
            self._fd = None

    def _shut(self, fd: int) -> None:
        os.close(fd)

    def _flush(self) -> None:
        if self._fd is None:
            return
        try:
            while self._chunks:
                self._offset += os.write(self._fd, self._chunks[0].read(self._offset))
                self._inbox.progress.set()
                if self._offset == self._chunks[0].size:
                    self._offset = 0
                    self._inbox.release(self._chunks.popleft())
        except BlockingIOError:
            self._loop.add_writer(self._fd, self._flush)
            return
        except OSError:  # its reader is gone
            self.ended = True
        if self.ended:
            self.close()
        else:
            self._loop.remove_writer(self._fd)


class Inbox:
    def __init__(self, complain: Callable[[str], None], *, has_eof: bool) -> None:
        self.tasks: dict[int, Sink] = {}
        self.x11: dict[int, Sink] = {}
        self._complain, self._has_eof = complain, has_eof  # a terminal has no end of file
        self._bytes = 0
        self.progress = asyncio.Event()
        self._file: int | None = None
        self._file_bytes = self._file_chunks = 0
        self._growing: Chunk | None = None  # the last chunk, if it is in the file

    def release(self, chunk: Chunk) -> None:
        chunk.readers -= 1
        if chunk.readers:
            return
        self._bytes -= len(chunk.data) + CHUNK_OVERHEAD
        self._file_chunks -= not chunk.data
        if self._file is not None and not self._file_chunks:
            os.close(self._file)
            self._file, self._file_bytes = None, 0
        self.progress.set()

    async def to_tasks(self, task_id: int | None, data: bytes, eof: bool) -> None:
        sinks = self.tasks.values() if task_id is None else [self.tasks.get(task_id)]
        await self._deliver(sinks, data, eof and self._has_eof)

    async def to_x11(self, connection_id: int, data: bytes, eof: bool) -> None:
        await self._deliver([self.x11.get(connection_id)], data, eof or not data)  # crun closes with no data

    async def _deliver(self, sinks: Iterable[Sink | None], data: bytes, eof: bool) -> None:
        chosen = [sink for sink in sinks if sink]
        while data and (takers := [one for one in chosen if not one.ended]) and not self._hold(data, takers):
            self.progress.clear()
            try:
                await asyncio.wait_for(self.progress.wait(), STALL_SECONDS)
            except TimeoutError:
                self._cut_off_the_slowest()
        for sink in chosen if eof else ():
            sink.end()

    def _hold(self, data: bytes, sinks: list[Sink]) -> bool:
        if self._bytes < MAX_MEMORY_BYTES:
            chunk, self._growing = Chunk(len(data), sinks, data), None
        elif self._bytes > 2 * MAX_MEMORY_BYTES + len(data) or (fd := self._append(data)) is None:
            return False
        elif (
            (last := self._growing)
            and last.size < MAX_CHUNK_BYTES
            and (last.sinks, last.readers) == (sinks, len(sinks))
        ):
            last.size += len(data)
            return True
        else:
            chunk = self._growing = Chunk(len(data), sinks, fd=fd, at=self._file_bytes - len(data))
            self._file_chunks += 1
        self._bytes += len(chunk.data) + CHUNK_OVERHEAD
        for sink in sinks:
            sink.feed(chunk)
        return True

    def _append(self, data: bytes) -> int | None:
        """Returns the file's descriptor, if there was room in it."""
        try:
            if self._file is None:
                self._file = os.open(FILE_DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
            if self._file_bytes > MAX_FILE_BYTES or os.pwrite(self._file, data, self._file_bytes) < len(data):
                return None
        except OSError:
            return None
        self._file_bytes += len(data)
        return self._file

    def _cut_off_the_slowest(self) -> None:
        named = {f"stdin of task {key}": sink for key, sink in self.tasks.items()}
        named |= {f"X11 connection {key}": sink for key, sink in self.x11.items()}
        backlogs = {name: sink.backlog for name, sink in named.items()}
        most = max(backlogs.values(), default=0)
        for name, backlog in backlogs.items():
            if backlog == most > 0:
                self._complain(f"{name} is closed: {backlog} bytes wait for it, and it reads none")
                named[name].close()
