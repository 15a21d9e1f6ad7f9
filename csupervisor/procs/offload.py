"""What could block, or must be done as the user, goes to a child."""

import asyncio
import os
import pickle
import signal
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..rules.errors import Problem
from ..rules.outcome import CANCELLED, OK, Outcome, TimedOut
from .capture import Capture
from .ending import send
from .launch import Launch, write_all
from .reaper import Reaper
from .waiting import Backoff, first

BRIEF_SECONDS = 0.5
MAX_ANSWER_BYTES = 64 << 20
FAULTS = (OSError, Problem, ValueError)  # of a child's work, which it tells in words

T = TypeVar("T")
Seconds = float | None  # None is no limit
Cancel = asyncio.Future[Any] | None


class NoAnswer(OSError, Problem):
    """A child has failed, in the words that it gave or else in those of its `outcome`."""

    def __init__(self, words: str, outcome: Outcome) -> None:
        super().__init__(words or str(outcome))
        self.words, self.outcome = words, outcome


def in_words(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or repr(error)


def unanswered(timeout: Seconds, cancel: Cancel) -> Outcome:
    """Returns why we have stopped waiting for a child."""
    return CANCELLED if cancel and cancel.done() else TimedOut(timeout or 0)


async def output_of(reaper: Reaper, launch: Launch, timeout: float | None, cancel: Cancel = None) -> bytes:
    """Run a child to its end, and return its stdout. It is killed at the timeout or the cancel."""
    capture = Capture(reaper, launch, keep=MAX_ANSWER_BYTES)
    child = capture.child
    try:
        await first(child.ended, cancel, timeout=timeout)
        reaper.reap()  # it may be we who were stopped
    finally:
        send(child.live, signal.SIGKILL)
        capture.finish(Launch(user=launch.user) if child.ended.done() else None)
    if not child.ended.done():
        raise NoAnswer("", unanswered(timeout, cancel))
    if child.ended.result() != OK:
        raise NoAnswer(os.fsdecode(capture.stdout() or capture.errors).strip(), child.ended.result())
    return capture.stdout()


async def call(
    reaper: Reaper, work: Callable[[], bytes | None], launch: Launch, timeout: Seconds, cancel: Cancel = None
) -> bytes:
    """Returns what `work` does in a child that is made as `launch` says."""

    def action() -> None:
        try:
            write_all(1, work() or b"")
        except FAULTS as error:
            write_all(1, os.fsencode(in_words(error)))
            raise

    return await output_of(reaper, launch._replace(action=action), timeout, cancel)


async def compute(reaper: Reaper, work: Callable[[], T], timeout: Seconds, cancel: Cancel = None) -> T:
    """Do as `call` does, for any value. The child stays who we are, or its answer could not be trusted."""
    answer = await call(reaper, lambda: pickle.dumps(work()), Launch(), timeout, cancel)
    return cast(T, pickle.loads(answer))


async def until(
    reaper: Reaper, is_met: Callable[[], bool], fd: int, wait: Callable[[int], object], cancel: Cancel = None
) -> bool:
    """Returns False if cancelled. `wait` blocks until it is worth looking again, in a child that shares the file.

    Most waits are brief, and a few looks cost less than that child.
    """
    brief = Backoff(BRIEF_SECONDS, longest=0.02)
    again = Backoff(longest=1)  # there may be no room for a child, or it may wake to nothing
    while not (cancel and cancel.done()):
        if is_met():
            return True
        if brief.left > 0:
            await brief.pause()
        else:
            await anext(again)
            waiter = reaper.spawn(Launch(streams=(fd, None, None), action=lambda: wait(0)))
            await waiter.end_within(None, cancel)
    return False
