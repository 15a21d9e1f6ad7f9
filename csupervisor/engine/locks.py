"""Waiting for other jobs on the node: for a turn under `Serial`, for their Epilogs, and for a job's steps."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from itertools import count
from typing import Any

from ..procs import linux, marks
from ..procs.ending import end
from ..procs.offload import lock, until
from ..procs.reaper import Reaper
from ..rules.errors import Problem
from ..rules.events import Observer
from ..store.ledger import RUNNING, Ledger, Running, lock_file, others
from ..store.state import State
from .context import Context

EPILOG_LOCKS = "epilogs"
QUIET_SECONDS = 2  # a shorter wait is not worth a line

_holds = count()


async def _wait(context: Context, fd: int, mode: int, line: str, cancel: asyncio.Future[Any] | None) -> bool:
    naming = asyncio.get_running_loop().call_later(QUIET_SECONDS, context.observer.notice, line)
    try:
        return await lock(context.reaper, fd, mode, cancel)
    finally:
        naming.cancel()


@asynccontextmanager
async def serial_turn(context: Context, cancel: asyncio.Future[Any] | None) -> AsyncIterator[None]:
    """No other process with this state directory runs a node hook meanwhile. The lock's text names its holder."""
    with ExitStack() as stack:
        try:
            if state := context.ledger.state:
                stack.callback(os.close, fd := state.open_lock("serial.lock"))
                line = _whose(fd) + (
                    "" if cancel else "; this job's Epilog is owed, so no cancel ends the wait"
                )
                if await _wait(context, fd, fcntl.LOCK_EX, line, cancel):
                    if holder := _holder(fd):  # it was killed, and its script's children were not
                        await end_running_hooks(
                            context, Ledger(state, holder[0], holder[1], context.observer)
                        )
                    stack.callback(os.ftruncate, fd, 0)
                    os.ftruncate(fd, 0)
                    os.pwrite(fd, b"%d %d %d" % (context.job_id, context.ledger.owner, os.getpid()), 0)
        except (Problem, OSError) as error:  # out of turn is better than not at all
            context.observer.notice(f"Serial is not in force: {error}")
        yield


def _holder(fd: int) -> list[int]:
    words = os.pread(fd, 100, 0).split()
    return list(map(int, words)) if len(words) == 3 and all(map(bytes.isdigit, words)) else []


def _whose(fd: int) -> str:
    if not (holder := _holder(fd)):
        return "Serial: waiting for another job's Prolog or Epilog"
    stopped = ", which is stopped" if linux.is_stopped(holder[2]) else ""
    return f"Serial: waiting for the Prolog or Epilog of job {holder[0]} (pid {holder[2]}{stopped})"


async def end_running_hooks(context: Context, dead: Ledger) -> None:
    if running := dead.get(RUNNING, Running):
        context.left_behind(
            marks.describe(await end(lambda: marks.find_anywhere(running.marks.__contains__)))
        )


@contextmanager
def holding_the_node(state: State | None, job_id: int, log: Observer) -> Iterator[None]:
    """The next job's Prolog waits meanwhile."""
    name = f"{job_id}-{os.getpid()}-{next(_holds)}"  # a second lock on one file would wait for our first
    with ExitStack() as stack:
        try:
            if state:
                locks, fd = state.child(EPILOG_LOCKS), None
                # A waiter that opened it before we locked it has removed it.
                while fd is None or not os.fstat(fd).st_nlink:
                    stack.callback(os.close, fd := locks.open_lock(name))
                    fcntl.flock(fd, fcntl.LOCK_EX)
                stack.callback(locks.remove, name)
        except (Problem, OSError) as problem:
            log.notice(f"the next job will not wait for this Epilog: {problem}")
        yield


async def wait_for_epilogs(context: Context, state: State, cancel: asyncio.Future[Any]) -> None:
    """Until those that hold the node now have let go."""
    locks = state.child(EPILOG_LOCKS)
    for name in locks.names():
        fd = locks.open_lock(name)
        try:
            line = f"waiting for the Epilog of job {name.partition('-')[0]}"
            if await _wait(context, fd, fcntl.LOCK_SH, line, cancel):
                locks.remove(name)
        finally:
            os.close(fd)


async def wait_for_steps(reaper: Reaper, state: State, job_id: int, log: Observer) -> None:
    """Until the steps that the job has now have run their epilogs, or are dead."""
    for ledger in others(state, log, job_id):
        if (head := ledger.head()) and head.step:
            await wait_for_owner(reaper, state, ledger)


async def wait_for_owner(reaper: Reaper, state: State, ledger: Ledger) -> None:
    """Until the ledger's owner, or whoever is recovering it, has finished or died."""

    def wait(fd: int) -> None:
        fcntl.lockf(fd, fcntl.LOCK_SH, 1, ledger.owner)

    await until(reaper, lambda: not ledger.is_live(), lock_file(state), wait)
