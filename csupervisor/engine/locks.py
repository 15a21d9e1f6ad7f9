"""Waiting for other jobs on the node: for a turn under `Serial`, for their Epilogs, and for a job's steps."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from itertools import count
from typing import Any

from ..procs import linux
from ..procs.offload import Cancel, until
from ..procs.reaper import Reaper
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.spec import EXTERN
from ..store.directory import try_lock
from ..store.ledger import Head, Ledger, lock_file, others
from ..store.state import State
from .context import Context
from .owed import RunningHook

EPILOG_LOCKS = "epilogs"
QUIET_SECONDS = 2  # a shorter wait is not worth a line

_holds = count()


async def lock(reaper: Reaper, fd: int, mode: int, cancel: Cancel = None) -> bool:
    """Take flock(2) without blocking, until `fd` is closed. Returns False if cancelled."""
    # The lock belongs to the open file, so we keep what the child waited for.
    return await until(reaper, lambda: try_lock(fd, mode), fd, lambda fd: fcntl.flock(fd, mode), cancel)


async def _wait(context: Context, fd: int, mode: int, what: str, cancel: Cancel, *, under: str = "") -> bool:
    naming = asyncio.get_running_loop().call_later(
        QUIET_SECONDS, context.observer.notice, f"{under}waiting for {what}"
    )
    try:
        with context.observer.waiting_for(what):
            return await lock(context.reaper, fd, mode, cancel)
    finally:
        naming.cancel()


@asynccontextmanager
async def serial_turn(context: Context, cancel: Cancel) -> AsyncIterator[None]:
    """No other process with this state directory runs a node hook in this block. The lock names its holder."""
    with ExitStack() as stack:
        try:
            if state := context.ledger.state:
                stack.callback(os.close, fd := state.open_lock("serial.lock"))
                owed = "" if cancel else "; this job's Epilog is owed, so no cancel ends the wait"
                if await _wait(context, fd, fcntl.LOCK_EX, _whose(fd) + owed, cancel, under="Serial: "):
                    if holder := _holder(fd):  # it was killed, and its script's children were not
                        dead = Ledger(state, holder[0], holder[1], context.observer).refresh()
                        for running in dead.entries([RunningHook]):
                            await running.undo(context)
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
        return "another job's Prolog or Epilog"
    stopped = ", which is stopped" if linux.is_stopped(holder[2]) else ""
    return f"the Prolog or Epilog of job {holder[0]} (pid {holder[2]}{stopped})"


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
    """Wait until those that hold the node now have let go."""
    locks = state.child(EPILOG_LOCKS)
    try:
        for name in locks.names():
            with open(locks.open_lock(name), "rb") as held:
                what = f"the Epilog of job {name.partition('-')[0]}"
                if await _wait(context, held.fileno(), fcntl.LOCK_SH, what, cancel):
                    locks.remove(name)
    except (Problem, OSError) as problem:
        context.observer.notice(f"cannot wait for earlier Epilogs: {problem}")


async def wait_for_steps(reaper: Reaper, state: State, job_id: int, node: str) -> bool:
    """Wait until the steps that the job has now have run their epilogs, or are dead. Returns whether any lived."""
    heads = {ledger: ledger.get(Head) for ledger in others(state, job_id) if ledger.is_live()}
    steps = [ledger for ledger, head in heads.items() if head and head.step != EXTERN and head.node == node]
    for ledger in steps:
        await wait_for_owner(reaper, state, ledger)
    return bool(steps)


async def wait_for_owner(reaper: Reaper, state: State, ledger: Ledger) -> None:
    """Wait until the ledger's owner, or whoever is recovering it, has finished or died."""

    def wait(fd: int) -> None:
        fcntl.lockf(fd, fcntl.LOCK_SH, 1, ledger.owner)

    await until(reaper, lambda: not ledger.is_live(), lock_file(state), wait)
