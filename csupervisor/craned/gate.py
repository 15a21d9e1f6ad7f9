"""A file that keeps a job's steps from starting on this node unless its RunInJob Prolog has succeeded.

The extern supervisor makes and locks it before the Prolog, and removes it on success. So a step that finds
it unlocked knows that the Prolog failed, or that its supervisor died.
"""

import asyncio
import fcntl
import os
from contextlib import suppress
from typing import Any

from cgroup import Cgroup, CgroupError

from ..procs.offload import lock
from ..procs.reaper import Reaper
from . import files

ENDED = "ended"


class Gate:
    def __init__(self, job_id: int) -> None:
        self.path = files.gate_path(job_id)
        self._fd: int | None = None
        with suppress(OSError):
            self._fd = files.create(self.path, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX)

    def open(self) -> None:
        files.remove(self.path)
        if self._fd is not None:
            os.close(self._fd)

    def bar(self) -> bool:
        """False if there is no file to keep steps out."""
        if self._fd is None:
            return False
        os.close(self._fd)
        return True


async def is_barred(reaper: Reaper, job_id: int, cancel: asyncio.Future[Any]) -> bool:
    """Waits for a Prolog that is still running."""
    try:
        fd = os.open(files.gate_path(job_id), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        ours = os.fstat(fd).st_uid == os.geteuid()
        return ours and await lock(reaper, fd, fcntl.LOCK_SH, cancel) and os.fstat(fd).st_nlink > 0
    finally:
        os.close(fd)


def mark_ended(job: Cgroup) -> None:
    """Keep steps out once the Epilog has begun. The mark is an empty cgroup, so it goes with the job's."""
    with suppress(CgroupError):
        job.child(ENDED).create(exist_ok=True)


def has_ended(job: Cgroup) -> bool:
    return bool(job.child(ENDED).inodes())
