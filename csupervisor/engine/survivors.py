"""Processes that survive the end of their step, and when they count against the node.

SIGKILL does not end a process whose request a FUSE daemon has taken. If the job runs such a daemon in another
step, a survivor says nothing about the node until that daemon has been killed too.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ..procs import linux, marks
from ..procs.ending import end
from ..procs.offload import NoAnswer, compute
from ..procs.reaper import Reaper
from ..procs.scopes import Scope

FUSE = "/dev/fuse"
LOOK_SECONDS = 10


class Survivor(NamedTuple):
    """Not `linux.process_identity`, for which a process that is stuck in its exit has ended."""

    pid: int
    started: int  # in ticks since the boot

    @classmethod
    def at(cls, pid: int) -> "Survivor | None":
        with suppress(OSError):
            fields = linux.stat_fields(pid)
            if fields[0] != b"Z" or int(fields[17]) > 1:  # its first thread may have gone before the others
                return cls(pid, int(fields[19]))
        return None


async def excused(reaper: Reaper, step: Scope, job: Scope) -> tuple[Survivor, ...]:
    """Returns what is left in a step that has been killed, if another process of its job serves a FUSE mount."""
    left = step.pids()
    others = (job.pids() if job.group else job.whole_tree()) - left
    try:
        has_daemon = await compute(reaper, lambda: any(map(_serves_fuse, others)), LOOK_SECONDS)
    except NoAnswer:
        return ()
    return tuple(filter(None, map(Survivor.at, sorted(left)))) if has_daemon else ()


def _serves_fuse(pid: int) -> bool:
    with suppress(OSError):  # it has exited
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):  # it has been closed
                if os.readlink(f"/proc/{pid}/fd/{fd}") == FUSE:
                    return True
    return False


async def outlasting(survivors: Iterable[Survivor]) -> str:
    """Returns those that the end of their whole job has not freed, in words."""
    known = set(survivors)
    return marks.describe(await end(lambda: {one.pid for one in known if Survivor.at(one.pid) == one}))
