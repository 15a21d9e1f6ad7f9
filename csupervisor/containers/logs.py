"""A container's log, where `ccon logs` looks for it. Only the user ever opens it by that name."""

import errno
import os
import stat
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from ..engine.context import Context
from ..engine.streams import Streams
from ..procs import linux
from ..procs.launch import Launch, write_all
from ..procs.mounts import acting_as
from ..rules.errors import Problem
from ..rules.spec import StepSpec, User
from . import mounts
from .children import as_launched, in_child

STREAMS = {1: b"stdout", 2: b"stderr"}


class ContainerLog:
    def __init__(self, context: Context, step: StepSpec, node: str) -> None:
        self._context, self._user = context, step.job.user.outside_job()
        self.name = f"{step.id}.{node}.log"
        self._path = os.path.join(step.cwd, f"{step.job.id}.out", self.name)

    @asynccontextmanager
    async def streams(self, task_ids: Iterable[int]) -> AsyncIterator[Streams]:
        """Lend streams for what the engine tells the user, which must reach the log in the runtime's format."""
        with (
            open(linux.memory_file("stdout"), "rb") as stdout,
            open(linux.memory_file("stderr"), "rb") as stderr,
        ):
            yield Streams(dict.fromkeys(task_ids, (None, stdout.fileno(), stderr.fileno())))
            stdout.seek(0)
            stderr.seek(0)
            try:
                await self.append([(1, stdout.read()), (2, stderr.read())])
            except Problem as problem:
                self._context.observer.notice(str(problem))

    async def append(self, output: Iterable[tuple[int, bytes]]) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z").encode()
        pairs = ((STREAMS[fd], line) for fd, data in output for line in data.splitlines())
        lines = [b"%b %b F %b\n" % (now, stream, line) for stream, line in pairs]
        if lines:
            write = partial(_append, self._path, b"".join(lines))
            await as_launched(self._context.reaper, f"write {self._path}", write, Launch(user=self._user))

    async def bind(self, directory: str) -> None:
        """Create it, and show it under the same name in a directory of root's."""
        bind = partial(_bind, self._user, self._path, f"{directory}/{self.name}")
        await in_child(self._context.reaper, f"create {self._path}", bind)


def _open(path: str) -> int:
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(path), 0o700)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    return fd


def _append(path: str, data: bytes) -> None:
    write_all(_open(path), data)


def _bind(user: User, path: str, target: str) -> None:
    with acting_as(user):
        fd = _open(path)
    mounts.bind(fd, target)
