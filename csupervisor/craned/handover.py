"""The extern supervisor's side of the watcher, and what the two say to each other.

They share a socket. The supervisor sends lines of JSON: its Orders, `null` when the Prolog starts, and a
Farewell at shutdown; end of file without one means that it was killed. The watcher answers with one byte when
it has settled for earlier jobs, and another when nothing that must survive is left in the job's cgroup.
"""

import asyncio
import fcntl
import json
import os
import socket
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import cgroup

from ..procs.launch import Launch
from ..procs.linux import original_environment
from ..procs.offload import first, lock
from ..procs.reaper import Reaper
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.spec import Job
from ..store import schema
from ..store.directory import Directory
from ..store.ledger import Debt
from .wire.settings import NodeSettings

READY, CLEAR = b"r", b"c"
EPILOG_LOCKS = "epilogs"


class Orders(NamedTuple):
    job: Job
    node: NodeSettings
    epilog: Debt
    step_cgroup: dict[str, str]
    job_inodes: tuple[int, ...]
    script_dir: str
    supervisor_pid: int
    late: bool  # started as the job ends, perhaps in place of one that was killed
    cpuset_cgroup: str


class Farewell(NamedTuple):
    prolog_ran: bool
    exit_status: int | None  # of a job that failed before it had a step
    drains: tuple[str, ...]  # that cranectld has not yet had
    carry_at: float  # on the monotonic clock


class Watcher:
    def __init__(self, reaper: Reaper, orders: Orders, home: str) -> None:
        """`home` is /proc/self/cgroup as it was when craned started us."""
        loop = asyncio.get_running_loop()
        self.ready, self.clear = loop.create_future(), loop.create_future()  # both are set if it dies
        self.alive, self.never_started = True, False
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self.tell(orders)
        self._task = asyncio.create_task(self._run(reaper, home))

    def tell(self, message: Orders | Farewell | None) -> None:
        self._lines.put_nowait(json.dumps(schema.dump(message)).encode() + b"\n")

    def tell_prolog_ran(self) -> None:
        self.tell(None)

    async def _run(self, reaper: Reaper, home: str) -> None:
        loop, orders = asyncio.get_running_loop(), self._lines.get_nowait()
        argv = [sys.executable, "-P", "-m", "csupervisor.craned.watcher"]
        for place in (cgroup.current(membership=home), cgroup.locate("")):
            if place is None or any("/crane/" in f"{path}/" for path in place.directories):
                continue
            ours, theirs = socket.socketpair()
            with ours, suppress(OSError):
                with theirs:
                    streams = (theirs.fileno(), None, None)
                    env = original_environment()
                    reaper.spawn(Launch(argv, env, streams=streams, join=place.join_files(), detached=True))
                ours.setblocking(False)
                await loop.sock_sendall(ours, orders)
                sender = asyncio.create_task(self._send(ours))
                try:
                    while answer := await loop.sock_recv(ours, 1):
                        (self.ready if answer == READY else self.clear).set_result(None)
                finally:
                    sender.cancel()
            if self.ready.done():
                break
        self.alive, self.never_started = False, not self.ready.done()
        for future in (self.ready, self.clear):
            if not future.done():
                future.set_result(None)

    async def _send(self, connection: socket.socket) -> None:
        with suppress(OSError):
            while True:
                await asyncio.get_running_loop().sock_sendall(connection, await self._lines.get())


async def wait_for_epilogs(
    reaper: Reaper, state: Directory, log: Observer, cancel: asyncio.Future[Any]
) -> None:
    """Until the Epilogs that are running on this node now have ended. Each watcher locks a file of its own."""
    try:
        locks = state.child(EPILOG_LOCKS)
        for name in locks.names():
            fd = locks.open_lock(name)
            try:
                waiting = asyncio.create_task(lock(reaper, fd, fcntl.LOCK_SH, cancel))
                await first(waiting, timeout=0.1)
                if not waiting.done():
                    log.notice(f"waiting for the Epilog of job {name.partition('-')[0]}")
                if await waiting:
                    locks.remove(name)
            finally:
                os.close(fd)
    except (Problem, OSError) as problem:
        log.notice(f"cannot wait for earlier Epilogs: {problem}")
