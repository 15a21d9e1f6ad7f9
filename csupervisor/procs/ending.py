"""The one way to end processes: a signal, a grace, and then SIGKILL until none is left."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Set
from contextlib import suppress
from signal import SIGCONT, SIGKILL
from typing import Any

from ..rules.outcome import Ending
from .waiting import Backoff, first, resolve

KILL_WAIT_SECONDS = 10
SECOND_WAIT_SECONDS = 0.5  # for one that has outlasted that: what it waited for may have been killed since

_unkillable: set[int] = set()


class EndRequest:
    """Whether, and how, a step or job has been told to end."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[Ending] = loop.create_future()
        self.hurry: asyncio.Future[None] = loop.create_future()  # cuts the ending's grace short

    def end(self, ending: Ending) -> None:
        """The first ending is the cause. A later one with no grace only hastens the kill."""
        if not self.ending.done():
            self.ending.set_result(ending)
        elif not ending.grace:
            self.hasten()

    def hasten(self) -> None:
        resolve(self.hurry)


def send(pids: set[int], *numbers: int) -> None:
    for number in numbers:
        for pid in sorted(pids):  # parents first, or a shell reports its child's death as "Terminated"
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


async def end(
    pids: Callable[[], set[int]],
    signal: int = SIGKILL,
    grace: float = 0,
    *,
    spared: Set[int] = frozenset(),
    hurry: asyncio.Future[None] | None = None,
    leader: asyncio.Future[Any] | None = None,
    before_kill: asyncio.Future[Any] | None = None,
    kill: Callable[[], None] | None = None,
) -> set[int]:
    """Returns those that SIGKILL does not end.

    The grace is for all of them: a shell dies at once while its program saves its work. `leader` is the end
    of one, before which there is no need to look. `kill` is a better way to send SIGKILL to all.
    Those that are `spared` do not get the first signal.
    """
    if grace:
        send(pids() - spared, signal, SIGCONT)
        polls = Backoff(grace)
        if leader:
            await first(leader, hurry, timeout=grace)
        async for _ in polls:
            if (hurry and hurry.done()) or not pids():
                break
    if before_kill:
        await first(before_kill)
    killed_at: dict[int, float] = {}
    async for _ in Backoff(KILL_WAIT_SECONDS):
        if not (left := pids()):
            return left
        killed_at = {pid: killed_at.get(pid, time.monotonic()) for pid in left}
        if kill:
            kill()
        else:
            send(left, SIGKILL)
        if left <= _unkillable and time.monotonic() - min(killed_at.values()) > SECOND_WAIT_SECONDS:
            return left
    # One that has only just appeared says nothing about the node, and any user can make those.
    long_ago = time.monotonic() - KILL_WAIT_SECONDS / 2
    survivors = {pid for pid in pids() if killed_at.get(pid, math.inf) < long_ago}
    _unkillable.update(survivors)
    return survivors
