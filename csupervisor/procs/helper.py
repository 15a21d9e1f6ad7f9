"""A child that answers several questions in turn, since a fork costs more than most answers do.

A short job asks for its config, its user, and each directory and script of its hooks. The child goes soon after
its last answer, so that an idle supervisor has none.
"""

import asyncio
import pickle
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from ..rules.errors import Problem
from ..rules.outcome import CANCELLED, Exited, TimedOut
from .ending import send
from .launch import Launch, write_all
from .offload import Cancel, NoAnswer, Seconds, compute
from .reaper import Child, Reaper, unborn
from .waiting import first, race

IDLE_SECONDS = 0.5
SIZE_BYTES = 4

T = TypeVar("T")


async def ask(reaper: Reaper, question: Callable[[], T], timeout: Seconds, cancel: Cancel = None) -> T:
    """Do as `offload.compute` does, for a question that can be pickled."""
    helper = _helpers.get(reaper) or _helpers.setdefault(reaper, _Helper(reaper))
    if helper.is_busy:
        return await compute(reaper, question, timeout, cancel)
    return cast(T, await helper.ask(question, timeout, cancel))


async def dismiss() -> None:
    """Call it before exiting, so that none outlives us even for a moment."""
    for helper in _helpers.values():
        if child := helper.end():
            await first(child.ended, timeout=IDLE_SECONDS)


class _Helper:
    def __init__(self, reaper: Reaper) -> None:
        self._reaper, self._loop, self.is_busy = reaper, asyncio.get_running_loop(), False
        self._running: tuple[Child, socket.socket] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def ask(self, question: Callable[[], object], timeout: Seconds, cancel: Cancel) -> object:
        if self._idle:
            self._idle.cancel()
        child, connection = self._start()
        self.is_busy, answer = True, None
        try:
            answer = await race(self._exchange(child, connection, question), cancel, timeout=timeout)
        finally:
            self.is_busy = False
            if not answer:
                self.end()
        if not answer:
            if child.ended.done():
                raise NoAnswer("", child.ended.result())
            raise NoAnswer("", CANCELLED if cancel and cancel.done() else TimedOut(timeout or 0))
        self._idle = self._loop.call_later(IDLE_SECONDS, self.end)
        words, value = pickle.loads(answer)
        if words:
            raise NoAnswer(words, Exited(126))
        return value

    def _start(self) -> tuple[Child, socket.socket]:
        self._reaper.reap()
        if not self._running or self._running[0].ended.done():
            self.end()
            try:
                ours, theirs = socket.socketpair()
            except OSError as error:
                raise NoAnswer("", unborn(error).ended.result()) from error
            with theirs:
                ours.setblocking(False)
                self._running = (
                    self._reaper.spawn(Launch(streams=(theirs.fileno(), None, None), action=_serve)),
                    ours,
                )
        return self._running

    async def _exchange(
        self, child: Child, connection: socket.socket, question: Callable[[], object]
    ) -> bytes:
        """Returns nothing if the child has ended."""
        received = bytearray()
        with suppress(ConnectionError):
            await self._loop.sock_sendall(connection, pickle.dumps(question))
            while part := await self._loop.sock_recv(connection, 1 << 16):
                received += part
                if len(received) == SIZE_BYTES + int.from_bytes(received[:SIZE_BYTES]):
                    return bytes(received[SIZE_BYTES:])
        await first(child.ended)
        return b""

    def end(self) -> Child | None:
        if not self._running:
            return None
        (child, connection), self._running = self._running, None
        send(child.live, signal.SIGKILL)
        connection.close()
        return child


_helpers: dict[Reaper, _Helper] = {}


def _serve() -> None:
    with open(0, "rb") as questions:
        while questions.peek(1):
            question = pickle.load(questions)
            try:
                answer = pickle.dumps(("", question()))
            except (OSError, Problem, ValueError) as error:
                answer = pickle.dumps((getattr(error, "strerror", None) or str(error) or repr(error), None))
            write_all(0, len(answer).to_bytes(SIZE_BYTES) + answer)
