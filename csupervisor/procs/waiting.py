"""Waiting, without blocking the event loop."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


async def first(*futures: asyncio.Future[Any] | None, timeout: float | None = None) -> None:
    """Wait for any one of them, cancelling none."""
    await asyncio.wait(filter(None, futures), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


class _BlockEnded(Exception):
    pass


@asynccontextmanager
async def owned_tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """Tasks in this group are cancelled when the block ends. An error is raised as itself, not in a group."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
            raise _BlockEnded
    except BaseExceptionGroup as ended:
        for error in ended.exceptions:
            if not isinstance(error, _BlockEnded):
                raise error from error.__cause__


async def race(
    work: Coroutine[Any, Any, T], *stops: asyncio.Future[Any] | None, timeout: float | None = None
) -> T | None:
    """Returns the work's result, or cancels it and returns None if a stop or the timeout comes first."""
    async with owned_tasks() as tasks:
        await first(task := tasks.create_task(work), *stops, timeout=timeout)
    return None if task.cancelled() else task.result()


def resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def readable(fd: int, cancel: asyncio.Future[Any] | None = None) -> None:
    loop = asyncio.get_running_loop()
    ready = loop.create_future()
    loop.add_reader(fd, resolve, ready)
    try:
        await first(ready, cancel)
    finally:
        loop.remove_reader(fd)


class Backoff:
    """Yields at once, and then ever less often until the time is up: for what has no event to wait for.

    Not a generator: leaving one of those early costs a task.
    """

    def __init__(self, seconds: float = math.inf, *, shortest: float = 0.001, longest: float = 0.1) -> None:
        self._end, self._pause, self._longest = time.monotonic() + seconds, shortest, longest
        self._begun = False

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    async def pause(self) -> None:
        await asyncio.sleep(min(self._pause, self.left))
        self._pause = min(self._pause * 2, self._longest)

    def __aiter__(self) -> "Backoff":
        return self

    async def __anext__(self) -> None:
        if self._begun:
            if self.left <= 0:
                raise StopAsyncIteration
            await self.pause()
        self._begun = True
