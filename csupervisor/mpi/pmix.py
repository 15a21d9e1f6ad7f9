"""PMIx, which Open MPI speaks: running `pmix_server.py`, and serving it.

That process is the user's, so what it says is checked like a rank's words.
"""

import asyncio
import os
import socket
import sys
from contextlib import AsyncExitStack
from enum import IntEnum
from functools import partial

from ..engine.context import Context
from ..engine.owed import Scratch, owe
from ..procs.ending import end
from ..procs.launch import Launch
from ..procs.linux import memory_file
from ..procs.scopes import Scope
from ..rules.directives import changed, unpack
from ..rules.outcome import Outcome
from ..rules.spec import StepSpec
from ..rules.text import printable
from . import settings
from .connection import Messages, Violation
from .desk import Answer
from .exchange import Exchange, Fence
from .layout import Layout
from .ranks import Ranks

# Read now, since an upgrade may replace the file while a step waits to start.
with open(os.path.join(os.path.dirname(__file__), "pmix_server.py"), "rb") as _file:
    SERVER_SOURCE = _file.read()
SERVER_FD = 4
MAX_ENVIRONMENT = 8 << 10
NOT_SUPPORTED = -47


class Type(IntEnum):
    """As `pmix_server.py` numbers them. A tag is what the server knows an answer by."""

    START = 0  # this node; the job's description
    ENVIRONMENT = 1  # rank; its variables
    UNAVAILABLE = 2  # why
    INITIALIZED = 3  # rank
    FINALIZED = 4  # rank
    ABORT = 5  # rank, code; words
    FENCE = 6  # -, -, tag; data
    ASK = 7  # rank, the asking node, tag
    ANSWER = 8  # status, the asking node, tag; data
    REQUEST = 9  # -, -, tag; a request for the desk
    LOG = 10  # rank, -, tag; words for its stderr
    SPAWN = 11  # rank, -, tag; the command


class Pmix:
    def __init__(self, name: str, layout: Layout, exchange: Exchange, ranks: Ranks) -> None:
        self._name, self._layout, self._exchange, self._ranks = name, layout, exchange, ranks
        self._local = set(layout.local_ranks())
        self._environments: dict[int, bytes] = {}
        self._fencing = False
        self.unavailable: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # why, or empty

    async def start(self, stack: AsyncExitStack, context: Context, spec: StepSpec, scope: Scope) -> None:
        """`scope` is the server's own, and is destroyed with `stack`."""
        directory = f"/dev/shm/{self._name}.{os.urandom(8).hex()}"
        self._for_libraries = settings.for_libraries(spec, directory)
        await stack.enter_async_context(owe(context, Scratch(directory, spec.job.user)))
        ours, theirs = socket.socketpair()
        self._link = Messages(ours, self._receive, self._lost)
        stack.callback(self._link.close)
        python = os.path.realpath(sys.executable)  # a venv may lie where only root can go
        with theirs, open(memory_file("pmix_server"), "w+b") as source:
            source.write(SERVER_SOURCE)
            source.seek(0)
            launch = Launch(
                argv=(python, "-I", "-S", "-", f"csupervisor: [{spec.job.id}.{spec.id}] pmix"),
                env=settings.for_libpmix(spec),
                user=spec.job.user,
                inherited=context.inherited,
                streams=(source.fileno(), None, None),
                pass_fds={SERVER_FD: theirs.fileno()},
            )
            server = context.reaper.spawn(scope.place(launch))
        server.ended.add_done_callback(self._died)

        @stack.push_async_callback
        async def stop() -> None:
            server.ended.remove_done_callback(self._died)
            await end(lambda: server.live)
            await scope.destroy()  # the step names any survivors

        cpus = (spec.tasks[rank].cpu_ids or spec.limits.cpu_ids for rank in sorted(self._local))
        pins = ";".join(",".join(map(str, ids)) for ids in cpus)
        job = (self._name, directory, self._layout.host, *self._layout.pmix_maps(), pins)
        self._link.send(Type.START, self._layout.here, data=os.fsencode("\0".join(job)))

    def environment(self, rank: int) -> dict[str, str]:
        if not self._environments and self._layout.size > 1:
            # With no more than this, Open MPI fails in MPI_Init. With nothing, version 5 runs as a job of size 1.
            return {"PMIX_NAMESPACE": self._name} | self._for_libraries
        return changed({}, unpack(self._environments.get(rank, b"") + b"\0")) | self._for_libraries

    def catch_up(self) -> None:
        """The server tells us of a rank's call before it lets the rank go on, so this hears all of an ended one."""
        self._link.read()

    def ask(self, rank: int, node: int, tag: int) -> None:
        self._link.send(Type.ASK, rank, node, tag)

    def answer(self, status: int, tag: int, data: bytes) -> None:
        self._link.send(Type.ANSWER, status, 0, tag, data)

    def _receive(self, type: int, a: int, b: int, tag: int, data: bytes) -> None:
        starting = not self.unavailable.done()
        match type:
            case Type.ENVIRONMENT if starting and a in self._local and len(data) <= MAX_ENVIRONMENT:
                self._environments[a] = data
                if len(self._environments) == len(self._local):
                    self.unavailable.set_result("")
            case Type.UNAVAILABLE if starting:
                self._fail(printable(data, 300))
            case Type.INITIALIZED if a in self._local:
                self._ranks.initialized(a)
            case Type.FINALIZED if a in self._local:
                self._ranks.finalized(a)
            case Type.ABORT if a in self._local:
                self._ranks.aborted(a, b, data.removeprefix(b"N/A"))  # Open MPI 4, with nothing to say
            case Type.FENCE if not self._fencing:
                self._fencing = True
                self._exchange.fence(Fence.PMIX, data, lambda everyones: self._released(tag, everyones))
            case Type.ASK if 0 <= a < self._layout.size:
                self._exchange.ask(a, self._layout.here, tag)
            case Type.ANSWER if 0 <= b < len(self._layout.nodes):
                self._exchange.answer(a, b, tag, data)
            case Type.REQUEST:
                self._exchange.request(data, partial(self._replied, tag))
            case Type.LOG:  # if it is refused, the library prints the words itself
                self.answer(Answer.DONE if self._ranks.logged(a, data) else NOT_SUPPORTED, tag, b"")
            case Type.SPAWN if a in self._local:
                if self._ranks.tried_to_spawn(a, data):
                    self.answer(NOT_SUPPORTED, tag, b"")
            case _:
                raise Violation(f"sent a message of type {type} that is out of place")

    def _replied(self, tag: int, status: int, data: bytes) -> None:
        self.answer(status, tag, data)

    def _released(self, tag: int, data: bytes) -> None:
        self._fencing = False
        self.answer(0, tag, data)

    def _lost(self, violation: Violation | None) -> None:
        if violation:  # otherwise its exit will say more
            self._fail(f"its server {violation}")

    def _died(self, ended: asyncio.Future[Outcome]) -> None:
        self.catch_up()
        self._fail(f"its server ended: {ended.result()}")

    def _fail(self, why: str) -> None:
        if not self.unavailable.done():
            self._environments.clear()
            self.unavailable.set_result(why)
        elif not self.unavailable.result():
            self._ranks.broken(f"PMIx failed on {self._layout.host}: {why}")
