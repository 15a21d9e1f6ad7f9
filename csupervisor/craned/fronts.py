"""A worker's side of the shell that waits for it, and sets recovery going if it dies; see `start/front.sh`."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from ..procs import linux
from ..procs.launch import Launch
from ..procs.waiting import resolve
from . import home
from .parts import Node

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 60  # before a spare front is replaced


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

    def __init__(self, become: Callable[[], object]) -> None:
        """`become` makes it of a child whose stdin is the socket."""
        self._become = become
        self._connection: socket.socket | None = None
        self._started, self._released, self._pause = False, False, FIRST_PAUSE_SECONDS

    def start(self, node: Node) -> None:
        """From now until `release`, one that fails to start or ends is replaced."""
        if not self._started:
            self._started = True
            self._spawn(node)

    def _spawn(self, node: Node) -> None:
        if self._released:
            return
        try:
            self._connection, theirs = socket.socketpair()
        except OSError as error:
            self._replace(node, f"not started: {error.strerror}")
            return
        hooks = home.child("hooks")  # or the worker's own bound would kill it first
        with theirs:
            launch = Launch(
                streams=(theirs.fileno(), None, None),
                join=hooks.join_files() if hooks else (),
                inherited=node.inherited,
                detached=True,
                action=self._become,
            )
            shell = node.reaper.spawn(launch)
        shell.ended.add_done_callback(lambda ended: self._replace(node, str(ended.result())))

    def _replace(self, node: Node, why: str) -> None:
        if self._released:
            return
        if self._connection:
            self._connection.close()
        node.log.notice(f"spare front: {why}; starting another in {self._pause} s")
        asyncio.get_running_loop().call_later(self._pause, self._spawn, node)
        self._connection, self._pause = None, min(2 * self._pause, LONGEST_PAUSE_SECONDS)

    def release(self) -> None:
        self._released = True
        if self._connection:
            _release(self._connection)
