"""The tasks of an MPI step. Every rank is offered both PMIx and PMI: with the wrong one alone, a library
silently starts each rank as a job of its own.
"""

import asyncio
import json
import os
import signal
from collections.abc import Mapping
from contextlib import AsyncExitStack

from cgroup import CgroupError

from ..engine.context import Context
from ..engine.kinds import RunningTask, TaskKind
from ..engine.owed import Scratch, owe
from ..procs.ending import EndRequest
from ..procs.launch import Launch
from ..procs.scopes import Scope
from ..procs.waiting import first, race
from ..rules.outcome import Code, Ending, Refusal, Result, Status, failure
from ..rules.spec import StepSpec
from ..rules.text import message
from . import settings, tree
from .exchange import Exchange, Fence
from .layout import Layout
from .pmi import Pmi
from .pmix import Pmix
from .remarks import Remarks
from .roster import Roster

PMI_FD = 20  # above those that scripts use, and those that a shell takes for itself
ROOT_SECONDS = 5  # for the root node to say why the step ends, before we go by our own reason
NO_SPAWN = "MPI_Comm_spawn is not supported: start every rank as a task, or use mpirun in a batch script"
NO_POOL = "cannot spawn MPIPoolExecutor's workers: start several tasks of `python -m mpi4py.futures SCRIPT`"


class Mpi(TaskKind):
    def __init__(self, option: str, layout: Layout, relay: tree.Relay | None = None) -> None:
        """`option` is the value of `--mpi`. Several nodes need a relay."""
        self._option, self._layout, self._relay = option, layout, relay
        self._present: set[int] = set()  # ranks that have not ended
        self._failing = False

    async def prepare(
        self, stack: AsyncExitStack, context: Context, spec: StepSpec, user: Scope, request: EndRequest
    ) -> None:
        layout, name = self._layout, f"csupervisor.{spec.job.id}.{spec.id}"
        settings.check(self._option, spec.env)
        seconds = settings.join_seconds(spec.env)
        if not layout.fits(spec.tasks):
            raise Refusal(failure(Code.MPI, "the step's tasks do not match its node list"))
        self._request, self._roster = request, Roster(layout)
        self._remarks = Remarks(context.reaper)
        self._exchange = Exchange(layout, self)
        self._pmix = Pmix(name, layout, self._exchange, self)
        try:
            (scope := user.child("pmix")).create(leaf=True)
            await self._pmix.start(stack, context, spec, scope)
        except (CgroupError, OSError) as error:
            raise Refusal(failure(Code.MPI, f"cannot start the PMIx server: {error}")) from error
        stack.push_async_callback(self._exchange.close)
        request.ending.add_done_callback(self._announce)

        # MPICH 5 names its shared memory after this, and cannot start if another has left or taken that name.
        self._salt = b"" if layout.here else os.urandom(8)
        if self._relay and len(layout.nodes) > 1:
            await self._join(self._relay, seconds)
        self._pmi = Pmi(f"{name}.{self._salt.hex()}", layout, self._exchange, self)
        stack.callback(self._pmi.close)
        await stack.enter_async_context(
            owe(context, Scratch(settings.mpich_memory(self._pmi.name, layout), spec.job.user))
        )
        await first(self._pmix.unavailable, request.ending)
        if not request.ending.done():
            self._present = set(spec.tasks)
            stack.push_async_exit(self._wait_for_other_nodes)
        elif result := request.ending.result().result:
            raise Refusal(result)

    async def _join(self, relay: tree.Relay, seconds: float) -> None:
        """No rank starts anywhere until all nodes are connected."""

        async def join() -> None:
            try:
                await tree.join(self._layout, relay, seconds, self._exchange.attach)
            except tree.JoinError as error:
                self.broken(str(error))
                await first(self._request.ending)
            else:
                await first(joined := self._exchange.barrier(Fence.JOINED, self._salt))
                self._salt = joined.result()

        await race(join(), self._request.ending)

    async def _wait_for_other_nodes(self, error: object, *_: object) -> None:
        """They may yet need our ranks' data, or our place in the tree."""
        if not (error or self._request.ending.done()):
            await first(self._exchange.barrier(Fence.DONE), self._request.ending)

    def environment(self, task_id: int) -> Mapping[str, str]:
        pmi = {"PMI_FD": str(PMI_FD), "PMI_RANK": str(task_id), "PMI_SIZE": str(self._layout.size)}
        return self._pmix.environment(task_id) | pmi

    async def start(self, context: Context, task_id: int, launch: Launch, scope: Scope) -> RunningTask:
        why, host = self._pmix.unavailable.result(), self._layout.host
        if why and task_id == self._layout.local_ranks()[0]:
            line = f"no PMIx on {host} ({why}): MPICH works, but Open MPI needs libpmix 3 or newer"
            launch = launch._replace(preamble=[*launch.preamble, (2, message(line))])
        self._remarks.open(task_id, launch)
        with self._pmi.connect(task_id) as theirs:
            launch = launch._replace(pass_fds={PMI_FD: theirs.fileno()})
            return await super().start(context, task_id, launch, scope)

    async def task_ended(self, task_id: int, own: Result) -> None:
        """A rank that fails the step waits here to be given the step's result, like all the others."""
        if task_id not in self._present:
            return
        self._pmi.disconnect(task_id)
        self._pmix.catch_up()
        self._fail(self._roster.exited(task_id, own))
        self._present.remove(task_id)
        await self._remarks.close(task_id)
        if self._failing:
            await first(self._request.ending)
        else:
            self._exchange.leave(task_id, self._roster.inits[task_id])

    # From the PMI and PMIx servers

    def initialized(self, rank: int) -> None:
        self._fail(self._roster.initialized(rank))

    def finalized(self, rank: int) -> None:
        self._roster.finalized(rank)

    def aborted(self, rank: int, code: int, words: bytes) -> None:
        self._fail(self._roster.aborted(rank, code, words))

    def tried_to_spawn(self, rank: int, command: bytes) -> bool:
        # An error would end one thread of the pool, and leave the others waiting for ever.
        if b"mpi4py.futures.server" in command:
            self.misbehaved(rank, NO_POOL)
            return False
        self._remarks.say(rank, message(NO_SPAWN))
        return True

    def logged(self, rank: int, words: bytes) -> bool:
        return self._remarks.say(rank, words)

    def misbehaved(self, rank: int, what: str) -> None:
        self._fail(self._roster.misbehaved(rank, what))

    # From the exchange

    def broken(self, reason: str) -> None:
        self._fail(failure(Code.MPI, reason))

    def left(self, rank: int, inits: int) -> None:
        self._fail(self._roster.left(rank, inits))

    def asked(self, rank: int, node: int, tag: int) -> None:
        self._pmix.ask(rank, node, tag)

    def answered(self, status: int, tag: int, data: bytes) -> None:
        self._pmix.answer(status, tag, data)

    def ended(self, ending: bytes) -> None:
        if not self._request.ending.done():  # a second one would cut the grace of the first short
            self._request.end(_decode(ending, self._layout.here))

    # Ending the step on all nodes

    def _fail(self, result: Result | None) -> None:
        if not result or self._failing or self._request.ending.done():
            return
        self._failing = True
        # With no grace: MPICH may return from MPI_Abort and run on.
        ending = Ending(result.status, signal.SIGKILL, 0, result.reason, result=result)
        proposal = _encode(ending, self._layout.here if self._present else None)
        self._exchange.propose(proposal)
        asyncio.get_running_loop().call_later(ROOT_SECONDS, self._exchange.end, proposal)

    def _announce(self, ending: asyncio.Future[Ending]) -> None:
        """Our cancel or time limit is the others' too, or they would take the loss of our ranks for a failure."""
        self._exchange.end(_encode(ending.result(), None))


def _encode(ending: Ending, teller: int | None) -> bytes:
    """`teller` is the one node that is to tell the user, if it is not for each to do."""
    return json.dumps([teller, ending]).encode()


def _decode(data: bytes, here: int) -> Ending:
    teller, fields = json.loads(data)
    ending = Ending(*fields)
    return ending._replace(
        status=ending.status and Status(ending.status),
        result=ending.result and Result(Status(ending.result[0]), *ending.result[1:]),
        told_elsewhere=teller not in (None, here),
    )
