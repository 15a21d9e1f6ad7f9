"""A worker's side of the shell that waits for it, and sets recovery going if it dies; see `start/front.sh`."""

import asyncio
import socket
from contextlib import suppress

from ..procs import linux
from ..procs.launch import Launch
from ..procs.reaper import Child, unborn
from ..procs.waiting import Backoff, first, resolve
from . import home
from .setup import Worker


def _release(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.send(b"0\n")


class Front:
    """The pid that craned spawned."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self.pid = connection, linux.peer(connection)[0]
        self._loop = asyncio.get_running_loop()
        self.died: asyncio.Future[None] = self._loop.create_future()
        self._loop.add_reader(connection, self._on_end)

    def _on_end(self) -> None:
        self._loop.remove_reader(self._connection)
        resolve(self.died)

    def release(self) -> None:
        """Let it exit. craned then clears the step's cgroup."""
        self._loop.remove_reader(self._connection)
        _release(self._connection)


class SpareFront:
    """The same shell, outside the job and unknown to craned, for a worker whose work outlasts its front."""

    def __init__(self, launch: Launch) -> None:
        """`launch` is that of the shell, whose stdin is to be the socket."""
        self._launch = launch
        self._connection: socket.socket | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._released = False

    def start(self, worker: Worker) -> None:
        """The first is started at once. Until `release`, one that fails to start or ends is replaced."""
        if not (self._keeper or self._released):
            self._keeper = worker.tasks.create_task(self._keep(worker, self._spawn(worker)))

    async def _keep(self, worker: Worker, shell: Child) -> None:
        pauses = Backoff(shortest=1, longest=60)
        while True:
            await first(shell.ended)
            worker.log.notice(f"spare front: {shell.ended.result()}; starting another after a pause")
            await pauses.pause()
            shell = self._spawn(worker)

    def _spawn(self, worker: Worker) -> Child:
        if self._connection:
            self._connection.close()
        try:
            self._connection, theirs = socket.socketpair()
        except OSError as error:
            return unborn(error)
        hooks = home.child("hooks")  # or the worker's own bound would kill it first
        launch = self._launch._replace(inherited=worker.inherited, detached=True)
        with theirs:
            stdio, join = (theirs.fileno(), None, None), hooks.join_files() if hooks else ()
            return worker.reaper.spawn(launch._replace(streams=stdio, join=join))

    def release(self) -> None:
        self._released = True
        if self._keeper:
            self._keeper.cancel()
        if self._connection:
            _release(self._connection)
