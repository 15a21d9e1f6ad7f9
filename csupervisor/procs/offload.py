"""What could block, or must be done as the user, goes to a child."""

import asyncio
import fcntl
import signal
from collections.abc import Callable
from typing import Any

from ..rules.outcome import OK
from .capture import Capture
from .ending import send
from .launch import Launch, write_all
from .reaper import Reaper
from .waiting import Backoff, first


async def call(
    reaper: Reaper,
    function: Callable[[], bytes],
    launch: Launch,
    timeout: float,
    cancel: asyncio.Future[Any] | None = None,
) -> bytes:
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
        await first(child.ended, cancel, timeout=timeout)
        reaper.reap()  # it may be we who were stopped
    finally:
        send(child.live, signal.SIGKILL)
        capture.finish()
    if not child.ended.done():
        raise OSError(f"no answer in {timeout:g} s")
    if child.ended.result() != OK:
        raise OSError(capture.error_tail.decode(errors="replace") or str(child.ended.result()))
    return capture.stdout()


async def block(
    reaper: Reaper, fd: int, wait: Callable[[int], object], cancel: asyncio.Future[Any] | None = None
) -> None:
    """Until `wait` returns, in a child that shares the open file. It returns early if there is no child."""
    child = reaper.spawn(Launch(streams=(fd, None, None), action=lambda: wait(0)))
    try:
        await first(child.ended, cancel)
    finally:
        send(child.live, signal.SIGKILL)


def try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def lock(reaper: Reaper, fd: int, mode: int, cancel: asyncio.Future[Any] | None = None) -> bool:
    """flock(2) without blocking or polling. False if cancelled; the lock lasts until `fd` is closed."""
    async for _ in Backoff():
        if cancel and cancel.done():
            break
        if try_lock(fd, mode):
            return True
        # The lock belongs to the open file, so we keep what the child waited for.
        await block(reaper, fd, lambda shared: fcntl.flock(shared, mode), cancel)
    return False
