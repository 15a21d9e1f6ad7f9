"""Counting the node's other jobs that have not begun to end.

A job says in its ledger's file names whose it is and whether it is ending, so a count reads no file.
"""

import fcntl
import os
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import NamedTuple

from ..procs.offload import lock
from ..rules.errors import Problem
from ..rules.events import Observer
from ..store.ledger import listing, others
from ..store.state import State
from .context import Context

ENDING = "ending"
MARKS = f"{ENDING}|user-[0-9]+"
_USER = re.compile(r"user-([0-9]+)\.json")


class Mark(NamedTuple):
    uid: int


def arrive(context: Context, uid: int) -> None:
    context.ledger.try_put(f"user-{uid}", Mark(uid))


async def count(context: Context, uid: int, *, ending: bool) -> dict[str, str]:
    """The variables for a node hook. Of jobs that are `ending` together, only the last counts none."""
    if not (state := context.ledger.state):
        return {}
    try:
        async with _turn(context, state):
            if ending:
                context.ledger.try_put(ENDING, Mark(uid))
            uids = [owner for job_id, owner in _present(state).items() if job_id != context.job_id]
    except (Problem, OSError) as problem:
        context.observer.notice(f"cannot count the node's other jobs: {problem}")
        return {}
    return {"CRANE_USER_OTHER_JOBS": str(uids.count(uid)), "CRANE_NODE_OTHER_JOBS": str(len(uids))}


async def leave(context: Context) -> None:
    """Close the ledger between counts: with its ending mark gone before the rest, the job would count again."""
    async with AsyncExitStack() as stack:
        with suppress(Problem, OSError):  # then nobody can count
            if (state := context.ledger.state) and ENDING in context.ledger.all_keys():
                await stack.enter_async_context(_turn(context, state))
        context.ledger.close()


@asynccontextmanager
async def _turn(context: Context, state: State) -> AsyncIterator[None]:
    fd = state.open_lock("ending.lock")
    try:
        await lock(context.reaper, fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _present(state: State) -> dict[int, int]:
    """Each job's uid. A dead supervisor's job is here until its recovery, whose Epilog counts in its turn."""
    files = listing(state)
    ending = {(job_id, owner) for job_id, owner, key in files if key == f"{ENDING}.json"}
    present = {
        int(job_id): int(user[1])
        for job_id, owner, key in files
        if (user := _USER.fullmatch(key)) and (job_id, owner) not in ending
    }
    unmarked = {int(file[0]) for file in files} - present.keys() - {int(job_id) for job_id, _ in ending}
    for ledger in others(state, Observer()) if unmarked else ():  # with no node hook, or another release's
        if ledger.job_id in unmarked and (head := ledger.head()):
            present[ledger.job_id] = head.job.user.uid
    return present
