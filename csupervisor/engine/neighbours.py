"""Counting the node's other jobs that have not reached their Epilog.

A live job holds an abstract socket whose name has its id and uid. That needs no disk, and is seen from any
state directory. Anyone can make such a name, so it only ever adds to a count. Ledgers tell of the jobs
without one, such as dead ones. Any other job that has an extern step here is upstream's, and spoils the count.
"""

import fcntl
import os
import re
import socket
from contextlib import suppress

from ..rules.errors import Problem
from ..rules.spec import EXTERN, JOB_SOCKET, SOCKETS
from ..store.ledger import Ending, ledgers
from ..store.state import State
from .context import Context
from .locks import lock

_PRESENCE = re.compile(rb" @(csupervisor-job-([0-9]{1,10})-([0-9]{1,10})-[0-9a-f]+)\n")
_EXTERN_SOCKET = re.compile(rf"step_([0-9]+)\.{EXTERN}\.sock")


def arrive(job_id: int, uid: int) -> socket.socket | None:
    """The job counts until the socket is closed. With none, only its ledger tells of it."""
    with suppress(OSError):
        presence = socket.socket(socket.AF_UNIX)
        presence.bind(f"\0csupervisor-job-{job_id}-{uid}-{os.urandom(8).hex()}")
        return presence
    return None


def leave(context: Context) -> None:
    if context.presence:
        context.presence.close()


async def count(context: Context, uid: int, *, ending: bool) -> dict[str, str]:
    """Returns the variables for a node hook. Of jobs that are `ending` together, only the last counts none."""
    if not (state := context.ledger.state):
        return {}
    try:
        with open(state.open_lock("ending.lock"), "rb") as turn:
            await lock(context.reaper, turn.fileno(), fcntl.LOCK_EX)
            # A child that has just been forked still holds our socket, and so its name, after we have left.
            presence = context.presence
            own = presence.getsockname()[1:] if presence and presence.fileno() >= 0 else b""
            if ending:
                leave(context)
                context.ledger.put(Ending())
            uids = _other_users(context, state, own)
    except (Problem, OSError) as problem:
        context.observer.notice(f"cannot count the node's other jobs: {problem}")
        return {}
    return {"CRANE_USER_OTHER_JOBS": str(uids.count(uid)), "CRANE_NODE_OTHER_JOBS": str(len(uids))}


def _other_users(context: Context, state: State, own: bytes) -> list[int]:
    """Returns each job's uid. A job shows in these three places in the reverse order, and leaves the first last."""
    stored, in_cluster = ledgers(state), set[int]()
    with suppress(FileNotFoundError):
        matches = map(_EXTERN_SOCKET.fullmatch, os.listdir(SOCKETS))
        in_cluster = {int(match[1]) for match in matches if match}
    with open("/proc/net/unix", "rb") as sockets:
        announced = {found for found in _PRESENCE.findall(sockets.read()) if found[0] != own}
    uids = [int(uid) for _, _, uid in announced]

    counted = {(int(job_id), int(uid)) for _, job_id, uid in announced}
    seen = {context.job_id, *(ledger.job_id for ledger in stored if ledger.has(Ending()))}
    for ledger in (ledger for ledger in stored if ledger.job_id not in seen):
        # A dead job is here until its recovery, whose Epilog counts in its turn.
        if (whose := ledger.uid()) is not None:
            uids += [] if (ledger.job_id, whose) in counted else [whose]
            seen.add(ledger.job_id)
    # Only root makes that socket.
    seen |= {
        job_id for job_id, _ in counted if job_id not in seen and os.path.exists(JOB_SOCKET.format(job_id))
    }
    for job_id in in_cluster - seen:
        if os.path.exists(f"{SOCKETS}/step_{job_id}.{EXTERN}.sock"):  # or it has left as we looked
            raise Problem(f"job {job_id} has a supervisor that does not say whose it is")
    return uids
