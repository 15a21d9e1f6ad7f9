"""A file that keeps a job's steps from starting on this node unless its RunInJob Prolog has succeeded.

The extern supervisor makes and locks it before the Prolog, and removes it on success. So a step that finds
it unlocked knows that the Prolog failed, or that its supervisor died.
"""

import asyncio
import fcntl
import os
from contextlib import suppress
from typing import Any

from ..procs.offload import lock
from ..procs.reaper import Reaper
from . import files


def path_of(job_id: int) -> str:
    return f"{files.SOCKET_DIRECTORY}/job_{job_id}.prolog"


class Gate:
    def __init__(self, job_id: int) -> None:
        self.path = path_of(job_id)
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
        fd = os.open(path_of(job_id), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        ours = os.fstat(fd).st_uid == os.geteuid()
        return ours and await lock(reaper, fd, fcntl.LOCK_SH, cancel) and os.fstat(fd).st_nlink > 0
    finally:
        os.close(fd)
