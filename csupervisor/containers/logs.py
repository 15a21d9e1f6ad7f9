"""A container's log, where `ccon logs` looks for it. Only the user ever opens it or writes to it.

The runtime is root, whom no quota bounds and whom a file server may refuse. So it writes to a FIFO, and a
process of the user's copies from there.
"""

import asyncio
import errno
import fcntl
import os
import stat
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from ..engine.context import Context
from ..engine.streams import Streams
from ..procs import linux
from ..procs.launch import DEFAULT_PATH, File, Launch, write_all
from ..procs.scopes import Scope
from ..procs.waiting import first, readable
from ..rules.errors import Problem
from ..rules.outcome import OK
from ..rules.spec import StepSpec
from .children import WAIT_SECONDS, as_launched

STREAMS = {1: b"stdout", 2: b"stderr"}
FLAGS = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
FIFO_BYTES = 1 << 20  # so that the runtime seldom waits for the copy


class ContainerLog:
    def __init__(self, context: Context, step: StepSpec, node: str) -> None:
        self._context, self._user = context, step.job.user.outside_job()
        self.name = f"{step.id}.{node}.log"
        self._path = os.path.join(step.cwd, f"{step.job.id}.out", self.name)
        self._writer: int | None = None  # of the FIFO, so that it does not end when the runtime restarts
        self._copying: asyncio.Task[None] | None = None
        self._loss = ""  # why it lacks some of the output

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
        if lines := _lines(output):
            await self._write("write", lines)

    async def _write(self, doing: str, data: bytes) -> None:
        write = partial(_append, self._path, data)
        await as_launched(self._context.reaper, f"{doing} {self._path}", write, Launch(user=self._user))

    async def begin(
        self, preamble: Iterable[tuple[int, bytes]], directory: str, scope: Scope, tasks: asyncio.TaskGroup
    ) -> None:
        """Create it, and copy to it what is written under the same name in a directory of root's."""
        await self._write("create", _lines(preamble))
        os.mkfifo(fifo := f"{directory}/{self.name}", 0o600)
        reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
        self._writer = os.open(fifo, os.O_WRONLY)
        with suppress(PermissionError):  # the node's pipe-max-size is lower
            fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, FIFO_BYTES)
        os.set_blocking(reader, True)
        streams = reader, File(self._path, FLAGS), None
        launch = Launch(["cat"], {"PATH": DEFAULT_PATH}, self._user, streams=streams, search=True)
        self._copying = tasks.create_task(self._copy(scope.place(launch), reader))

    async def _copy(self, launch: Launch, reader: int) -> None:
        """The FIFO must never lack a reader, or the runtime would wait for one."""
        try:
            await (copier := self._context.reaper.spawn(launch)).end_within(None)
            if (outcome := copier.ended.result()) != OK:
                why = f"cannot write {self._path} (cat: {outcome})"
                self._lose(f"{why}; the rest of the container's output is dropped")
                os.set_blocking(reader, False)
                while True:
                    await readable(reader)
                    with suppress(BlockingIOError):
                        if not os.read(reader, FIFO_BYTES):
                            return
        finally:
            os.close(reader)

    async def flush(self, seconds: float = WAIT_SECONDS) -> str:
        """Wait until the log has all the output of a container that has ended. Returns why it has not, if so."""
        if self._writer is not None:
            os.close(self._writer)
            self._writer = None
        if self._copying:
            await first(self._copying, timeout=seconds)
            if self._copying.cancel():
                self._lose(f"the end of {self._path} was not written within {seconds:g} s")
        return self._loss

    def _lose(self, why: str) -> None:
        self._loss = self._loss or why
        self._context.observer.notice(why)


def _lines(output: Iterable[tuple[int, bytes]]) -> bytes:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z").encode()
    pairs = ((STREAMS[fd], line) for fd, data in output for line in data.splitlines())
    return b"".join(b"%b %b F %b\n" % (now, stream, line) for stream, line in pairs)


def _open(path: str) -> int:
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(path), 0o700)
    fd = os.open(path, FLAGS | os.O_CREAT, 0o600)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise OSError(errno.EINVAL, "not a regular file")
    return fd


def _append(path: str, data: bytes) -> None:
    write_all(_open(path), data)
