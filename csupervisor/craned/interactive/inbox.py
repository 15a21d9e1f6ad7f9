"""What cfored sends for the tasks and X11 clients, held until they read it.

cfored drops what we are slow to take, so we take it at once, up to a bound.
"""

import asyncio
import os
from collections import deque
from collections.abc import Iterable

MAX_WAITING_BYTES = 8 << 20
CHUNK_OVERHEAD = 256


class Chunk:
    """Held, and counted, once however many tasks it is for."""

    def __init__(self, data: bytes, readers: int) -> None:
        self.data, self.readers = memoryview(data), readers


class Sink:
    """Takes data before it has a descriptor: input can arrive while a task's prologs run."""

    def __init__(self, inbox: "Inbox") -> None:
        self._inbox, self._loop = inbox, asyncio.get_running_loop()
        self._fd: int | None = None
        self._chunks: deque[Chunk] = deque()
        self._offset = 0
        self.ended = False

    def attach(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._flush()

    def feed(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        if len(self._chunks) == 1:
            self._flush()

    def end(self) -> None:
        """Close once what is waiting has been written."""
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
                self._offset += os.write(self._fd, self._chunks[0].data[self._offset :])
                if self._offset == len(self._chunks[0].data):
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
    def __init__(self) -> None:
        self.tasks: dict[int, Sink] = {}
        self.x11: dict[int, Sink] = {}
        self.honours_eof = True  # a terminal has none
        self._bytes = 0
        self._room = asyncio.Event()

    def release(self, chunk: Chunk) -> None:
        chunk.readers -= 1
        if not chunk.readers:
            self._bytes -= len(chunk.data) + CHUNK_OVERHEAD
            self._room.set()

    async def to_tasks(self, task_id: int | None, data: bytes, eof: bool) -> None:
        sinks = self.tasks.values() if task_id is None else [self.tasks.get(task_id)]
        await self._deliver(sinks, data, eof and self.honours_eof)

    async def to_x11(self, connection_id: int, data: bytes, eof: bool) -> None:
        await self._deliver([self.x11.get(connection_id)], data, eof or not data)  # crun closes with no data

    async def _deliver(self, sinks: Iterable[Sink | None], data: bytes, eof: bool) -> None:
        open_sinks = [sink for sink in sinks if sink and not sink.ended]
        if data and open_sinks:
            self._bytes += len(data) + CHUNK_OVERHEAD
            chunk = Chunk(data, len(open_sinks))
            for sink in open_sinks:
                sink.feed(chunk)
        for sink in open_sinks if eof else ():
            sink.end()
        while self._bytes > MAX_WAITING_BYTES:
            self._room.clear()
            await self._room.wait()
