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

BRIEF_SECONDS = 0.5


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


async def until(
    reaper: Reaper,
    is_met: Callable[[], bool],
    fd: int,
    wait: Callable[[int], object],
    cancel: asyncio.Future[Any] | None = None,
) -> bool:
    """False if cancelled. `wait` blocks until it is worth looking again, in a child that shares the open file.

    Most waits are brief, and a few looks cost less than that child.
    """
    brief = Backoff(BRIEF_SECONDS, longest=0.02)
    again = Backoff(longest=1)  # there may be no room for a child, or it may wake to nothing
    while not (cancel and cancel.done()):
        if is_met():
            return True
        if brief.left > 0:
            await brief.pause()
            continue
        await anext(again)
        child = reaper.spawn(Launch(streams=(fd, None, None), action=lambda: wait(0)))
        try:
            await first(child.ended, cancel)
        finally:
            send(child.live, signal.SIGKILL)
    return False


def try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def lock(reaper: Reaper, fd: int, mode: int, cancel: asyncio.Future[Any] | None = None) -> bool:
    """flock(2) without blocking. False if cancelled; the lock lasts until `fd` is closed."""
    # The lock belongs to the open file, so we keep what the child waited for.
    return await until(reaper, lambda: try_lock(fd, mode), fd, lambda fd: fcntl.flock(fd, mode), cancel)
