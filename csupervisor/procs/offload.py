"""Waiting without blocking the event loop. What could block, or must be done as the user, goes to a child."""

import asyncio
import fcntl
import signal
from collections.abc import Callable
from typing import Any

from ..rules.outcome import OK
from .capture import Capture
from .launch import Launch, write_all
from .reaper import Reaper, send


async def first(*futures: asyncio.Future[Any] | None, timeout: float | None = None) -> None:
    """Wait for any one of them, cancelling none."""
    await asyncio.wait(filter(None, futures), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


async def readable(fd: int, cancel: asyncio.Future[Any] | None = None) -> None:
    loop = asyncio.get_running_loop()
    ready = loop.create_future()
    loop.add_reader(fd, lambda: None if ready.done() else ready.set_result(None))
    try:
        await first(ready, cancel)
    finally:
        loop.remove_reader(fd)


async def call(reaper: Reaper, function: Callable[[], bytes], launch: Launch, timeout: float) -> bytes:
    """What `function` returns in a child made as `launch` says. OSError tells why there is no answer."""

    def action() -> None:
        try:
            write_all(1, function())
        except OSError as error:
            write_all(2, str(error).encode(errors="replace"))
            raise

    capture = Capture(reaper, launch._replace(action=action), keep=1 << 20)
    child = capture.child
    try:
        await first(child.ended, timeout=timeout)
    finally:
        send(child.live, signal.SIGKILL)
        capture.finish()
    if not child.ended.done():
        raise OSError(f"no answer in {timeout:g} s")
    if child.ended.result() != OK:
        raise OSError(capture.error_tail.decode(errors="replace") or str(child.ended.result()))
    return bytes(capture.stdout)


async def lock(reaper: Reaper, fd: int, mode: int, cancel: asyncio.Future[Any] | None = None) -> bool:
    """flock(2) without blocking or polling. False if cancelled; the lock lasts until `fd` is closed."""
    while not (cancel and cancel.done()):
        try:
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            # The lock belongs to the open file, which the child shares, so we keep what it waited for.
            child = reaper.spawn(Launch(streams=(fd, None, None), action=lambda: fcntl.flock(0, mode)))
            try:
                await first(child.ended, cancel)
            finally:
                send(child.live, signal.SIGKILL)
            if child.ended.done() and child.ended.result() != OK:
                await asyncio.sleep(0.1)  # it could not be forked, or was killed
        else:
            return True
    return False
