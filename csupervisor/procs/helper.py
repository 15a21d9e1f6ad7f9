"""A child that answers several questions in turn, since starting one costs more than most answers do.

A short job asks for its config, its user, and each directory and script of its hooks. The child goes soon after
its last answer, so that an idle supervisor has none. It is a fork of us or, for a `Shortcut`, the packages' C program.
"""

import asyncio
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from ..rules.outcome import Exited
from . import native
from .ending import send
from .launch import Launch, write_all
from .offload import FAULTS, Cancel, NoAnswer, Seconds, compute, in_words, unanswered
from .reaper import Child, Reaper, unborn
from .shortcuts import Shortcut
from .waiting import first, owned_tasks

IDLE_SECONDS = 2
EXIT_SECONDS = 0.5
SECOND_CHANCE_SECONDS = 0.2
SIZE_BYTES = 4

T = TypeVar("T")


async def ask(
    reaper: Reaper,
    question: Callable[[], T],
    timeout: Seconds,
    cancel: Cancel = None,
    shortcut: Shortcut[T] | None = None,
) -> T:
    """Do as `offload.compute` does, for a question that can be pickled."""
    if shortcut and native.is_present() and not (helper := _helper(reaper, is_native=True)).is_busy:
        began = time.monotonic()
        answer = await helper.ask(shortcut.question, timeout, cancel)
        with suppress(*FAULTS):  # the fork meets it too, and puts it in words
            if answer and (value := shortcut.meaning(answer)) is not None:
                return value
        helper.end()
        timeout = timeout and timeout - int(time.monotonic() - began)
    if (helper := _helper(reaper, is_native=False)).is_busy:
        return await compute(reaper, question, timeout, cancel)
    words, value = pickle.loads(await helper.ask(pickle.dumps(question), timeout, cancel))
    if words:
        raise NoAnswer(words, Exited(126))
    return cast(T, value)


async def dismiss() -> None:
    """Call it before exiting, so that none outlives us, and where we must be alone in our cgroup."""
    for helper in list(_helpers.values()):
        if not helper.is_busy:
            helper.end()
        if helper.killed and not helper.killed.ended.done():
            await first(helper.killed.ended, timeout=EXIT_SECONDS)


class _Helper:
    def __init__(self, reaper: Reaper, is_native: bool) -> None:
        self._reaper, self._is_native, self._loop = reaper, is_native, asyncio.get_running_loop()
        self.is_busy = False
        self.killed: Child | None = None  # the last one, which may have yet to exit
        self._running: tuple[Child, socket.socket] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def ask(self, question: bytes, timeout: Seconds, cancel: Cancel) -> bytes:
        if self._idle:
            self._idle.cancel()
        child, connection = self._start()
        self.is_busy, answer = True, None
        try:
            async with owned_tasks() as tasks:
                exchange = tasks.create_task(self._exchange(child, connection, question))
                await first(exchange, cancel, timeout=timeout)
                if not exchange.done():  # it may be we who were stopped, even before we had asked
                    await first(exchange, cancel, timeout=SECOND_CHANCE_SECONDS)
                answer = exchange.result() if exchange.done() else None
        finally:
            self.is_busy = False
            if answer is None:
                self.end()
        if answer is None:
            raise NoAnswer("", child.ended.result() if child.ended.done() else unanswered(timeout, cancel))
        self._idle = self._loop.call_later(IDLE_SECONDS, self.end)
        return answer

    def _start(self) -> tuple[Child, socket.socket]:
        self._reaper.reap()
        if self._running and not self._running[0].ended.done():
            return self._running
        self.end()
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise NoAnswer("", unborn(error).ended.result()) from error
        with theirs:
            streams, action = (theirs.fileno(), None, None), _answer_nothing if self._is_native else _serve
            launch = Launch(streams=streams, action=action, is_native_helper=self._is_native)
            child = self._reaper.spawn(launch)
        ours.setblocking(False)
        self._running = child, ours
        return self._running

    async def _exchange(self, child: Child, connection: socket.socket, question: bytes) -> bytes | None:
        """Returns None if the child has ended."""
        received = bytearray()
        with suppress(ConnectionError):
            await self._loop.sock_sendall(connection, question)
            while part := await self._loop.sock_recv(connection, 1 << 16):
                received += part
                if len(received) == SIZE_BYTES + int.from_bytes(received[:SIZE_BYTES]):
                    return bytes(received[SIZE_BYTES:])
        await first(child.ended)
        return None

    def end(self) -> None:
        if self._running:
            (self.killed, connection), self._running = self._running, None
            send(self.killed.live, signal.SIGKILL)
            connection.close()


_helpers: dict[tuple[Reaper, bool], _Helper] = {}


def _helper(reaper: Reaper, *, is_native: bool) -> _Helper:
    if (reaper, is_native) not in _helpers:
        _helpers[reaper, is_native] = _Helper(reaper, is_native)
    return _helpers[reaper, is_native]


def _answer_nothing() -> None:
    """Stand in for the C program, which could not be started."""
    while questions := os.read(0, 1 << 16):
        write_all(0, bytes(SIZE_BYTES) * questions.count(0))


def _serve() -> None:
    with open(0, "rb") as questions:
        while questions.peek(1):
            question = pickle.load(questions)
            try:
                answer = pickle.dumps(("", question()))
            except FAULTS as error:
                answer = pickle.dumps((in_words(error), None))
            write_all(0, len(answer).to_bytes(SIZE_BYTES) + answer)
