"""What waits to be sent to cfored: merged into large messages, within a bound.

When it is full we stop reading, the pipes fill, and the tasks slow down.
"""

import asyncio
import os
from collections import deque
from enum import IntEnum
from typing import Any

from ...procs.waiting import readable

MAX_MESSAGE_BYTES = 1 << 20
MAX_WAITING_BYTES = 4 << 20
ITEM_BYTES = 256  # what one costs us, beside its data
CHUNK = 1 << 16
MAX_PIPE_BYTES = 2 << 20  # more than a pipe holds


class Type(IntEnum):
    REGISTER = 0
    STDOUT = 1
    UNREGISTER = 2
    X11_DATA = 3
    EXIT = 4
    X11_OPEN = 5
    X11_CLOSE = 6
    STDERR = 7


class Item:
    def __init__(self, type: Type, id: int, exit_code: int = 0, signalled: bool = False) -> None:
        self.type, self.id, self.exit_code, self.signalled = type, id, exit_code, signalled
        self.data = bytearray()


class Outbox:
    def __init__(self) -> None:
        self.items: deque[Item] = deque()
        self._growing: dict[tuple[Type, int], Item] = {}
        self._bytes = 0
        self._changed, self._room = asyncio.Event(), asyncio.Event()
        self.closed = self._discarding = False
        self.message_bytes, self.skips_successes = MAX_MESSAGE_BYTES, False

    @property
    def full(self) -> bool:
        return self._bytes >= MAX_WAITING_BYTES

    def put(self, item: Item) -> None:
        is_success = item.type is Type.EXIT and not item.exit_code
        if not (self._discarding or (is_success and self.skips_successes)):
            self.items.append(item)
            self._bytes += ITEM_BYTES
            self._changed.set()

    def write(self, type: Type, id: int, data: bytes) -> None:
        if self._discarding:
            return
        item = self._growing.get((type, id))
        if item is None or len(item.data) + len(data) > self.message_bytes:
            self.put(item := Item(type, id))
            self._growing[type, id] = item
        item.data += data
        self._bytes += len(data)

    async def pump(self, fd: int, type: Type, id: int, over: asyncio.Future[Any]) -> None:
        """Forward `fd` to its end, and close it. Once `over`, only what it holds: a stranger may keep it open."""
        os.set_blocking(fd, False)
        allowance = MAX_PIPE_BYTES
        try:
            while allowance > 0:
                while self.full:
                    self._room.clear()
                    await self._room.wait()
                try:
                    data = os.read(fd, CHUNK)
                except BlockingIOError:
                    if over.done():
                        return
                    await readable(fd, over)
                    continue
                except OSError:  # how a pty or a reset socket ends
                    return
                if not data:
                    return
                self.write(type, id, data)
                allowance -= len(data) if over.done() else 0
                await asyncio.sleep(0)
        finally:
            os.close(fd)

    async def peek(self) -> Item | None:
        """Returns the next to be sent, which may still grow; None when there will be no more."""
        while not self.items and not self.closed:
            self._changed.clear()
            await self._changed.wait()
        return self.items[0] if self.items else None

    def seal(self, item: Item) -> None:
        if self._growing.get((item.type, item.id)) is item:
            del self._growing[item.type, item.id]

    def sent(self) -> None:
        """Only now is the first item forgotten, so that a failed send is repeated."""
        self._bytes -= len(self.items.popleft().data) + ITEM_BYTES
        self._room.set()

    def close(self) -> None:
        self.closed = True
        self._changed.set()

    def discard(self) -> None:
        """Nobody is left to send it to. From now on the tasks write into nothing."""
        self._discarding, self._bytes = True, 0
        self.items.clear()
        self._growing.clear()
        self._room.set()
