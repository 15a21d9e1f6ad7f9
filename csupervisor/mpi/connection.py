"""Sockets that never make us wait, and that hold a bounded amount whatever the other end does."""

import asyncio
import socket
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from ..rules.text import size

MAX_DATA = 32 << 20  # of a fence, over all nodes; and of all that ranks have put through PMI
READ_BYTES = 256 << 10  # more than a Unix socket holds
WRITE_COST = 256  # what an unsent write takes of our memory, beside its data


class Violation(Exception):
    """The other end broke the protocol or a limit. The text continues a sentence about that end."""


class Connection(ABC):
    def __init__(
        self, sock: socket.socket, max_unsent: int, lost: Callable[[Violation | None], None]
    ) -> None:
        """`lost` is called at most once, after the other end has closed or has been cut off."""
        self._socket, self._max_unsent, self._lost = sock, max_unsent, lost
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._unsent_bytes = 0
        self._finishing = False
        self.closed: asyncio.Future[None] = self._loop.create_future()
        sock.setblocking(False)
        self._loop.add_reader(sock, self.read)

    @abstractmethod
    def take(self, received: bytearray) -> bool:
        """Remove the first message and act on it. Returns False if it is not all there."""

    def read(self) -> None:
        """Act on what has arrived. Call it once a process has ended, to hear its last words first."""
        if self.closed.done():
            return
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self._lose(None)
        self._received += data
        try:
            while not self.closed.done() and self.take(self._received):
                pass
        except Violation as violation:
            self._lose(violation)

    def write(self, data: bytes) -> None:
        if self.closed.done() or self._finishing:
            return
        self._unsent.append(memoryview(data))
        self._unsent_bytes += len(data)
        if self._unsent_bytes + WRITE_COST * len(self._unsent) > self._max_unsent:
            self._lose(Violation("left too much unread"))
        elif len(self._unsent) == 1 and not self._flush():
            self._loop.add_writer(self._socket, self._writable)

    def finish(self) -> None:
        """Send what is unsent, and then an end of file. `closed` follows when the other end has read all."""
        self._finishing = True
        if not self.closed.done():
            self._loop.add_writer(self._socket, self._writable)

    def close(self) -> None:
        if not self.closed.done():
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._unsent.clear()
            self.closed.set_result(None)

    def _lose(self, violation: Violation | None) -> None:
        if not self.closed.done():
            self.close()
            self._lost(violation)

    def _writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._socket)

    def _flush(self) -> bool:
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0], socket.MSG_NOSIGNAL)
                self._unsent_bytes -= sent
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
            if self._finishing:
                self._socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            return False
        except OSError:  # `read` will find the end, after what the other end sent before it went
            self._unsent.clear()
            self._unsent_bytes = 0
        return True


class Messages(Connection):
    """Each message is a type, three numbers whose meaning depends on it, and data."""

    HEADER = struct.Struct("!BqqqI")

    def __init__(
        self,
        sock: socket.socket,
        receive: Callable[[int, int, int, int, bytes], None],
        lost: Callable[[Violation | None], None],
    ) -> None:
        super().__init__(sock, 2 * MAX_DATA, lost)
        self._receive = receive

    def send(self, type: int, a: int = 0, b: int = 0, c: int = 0, data: bytes = b"") -> None:
        self.write(self.HEADER.pack(type, a, b, c, len(data)))
        if data:
            self.write(data)

    def take(self, received: bytearray) -> bool:
        if len(received) < self.HEADER.size:
            return False
        type, a, b, c, length = self.HEADER.unpack_from(received)
        if length > MAX_DATA:
            raise Violation(f"sent {size(length)} at once; the limit is {size(MAX_DATA)}")
        if len(received) < (end := self.HEADER.size + length):
            return False
        data = bytes(memoryview(received)[self.HEADER.size : end])
        del received[:end]
        self._receive(type, a, b, c, data)
        return True
