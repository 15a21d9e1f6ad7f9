"""Talking to cranectld as craned does, for what craned has no call for: drains, failing a new job, questions."""

import asyncio
import fcntl
import os
from asyncio import TaskGroup
from contextlib import ExitStack, closing, suppress
from typing import Any

from ...config.cluster import Controller, Tls, controller, public_controller, tls
from ...config.document import READ_SECONDS
from ...config.hosts import node_of
from ...procs.channel import Channel
from ...procs.offload import compute
from ...procs.reaper import Reaper
from ...procs.waiting import Backoff, first
from ...rules.errors import Problem
from ...rules.events import Observer
from ...rules.outcome import Result, Status
from ...rules.spec import EXTERN
from ...rules.text import printable
from ...store.directory import try_lock
from ...store.drains import OWED, Drain, Drains, note_sent
from ...store.state import State
from . import rpc
from .dial import dial
from .messages import make
from .reporter import status_change
from .settings import NodeSettings, retry_seconds

SERVICE, PUBLIC_SERVICE = "/crane.grpc.CraneCtldForInternal", "/crane.grpc.CraneCtld"
CALL_SECONDS = 5
DRAINED = 1  # a node's control state
UNDER_WAY = (Status.Configuring, Status.Starting, Status.Running, Status.Suspended)
PAUSES = {"shortest": 0.25, "longest": 5.0}


async def connect(
    reaper: Reaper, path: str, told: NodeSettings | None, read_seconds: float | None
) -> Channel:
    """Connect to the port that serves `path`. Without `told`, the certificate is found through the config."""

    def read() -> tuple[Controller, Tls | None]:
        if path.startswith(f"{PUBLIC_SERVICE}/"):
            return public_controller(os.environ)
        return controller(os.environ), told.tls if told else tls(os.environ)

    where, certificate = await compute(reaper, read, read_seconds)
    return await dial(reaper, where.name, where.port, certificate, where.address)


async def ask(reaper: Reaper, path: str, request: Any, reply: str, told: NodeSettings | None = None) -> Any:
    """Ask cranectld once, or raise one of rpc.ERRORS."""
    with closing(await connect(reaper, path, told, READ_SECONDS)) as channel:
        return await rpc.ask(channel, path, request, reply, CALL_SECONDS)


async def node_name(reaper: Reaper, host_name: str) -> str:
    """Returns the name by which cranectld knows a host, where no craned has told us."""
    with suppress(OSError):
        return await compute(reaper, lambda: node_of(host_name, os.environ), READ_SECONDS)
    return host_name


class Cranectld(Observer):
    """A drain is owed until cranectld has taken it, which it does not while the node is down."""

    def __init__(
        self, reaper: Reaper, state: State | None, log: Observer, tasks: TaskGroup, told: NodeSettings | None
    ) -> None:
        """`told` is what craned has said of the node. Without it, the certificate is found through the config."""
        self._reaper, self._state, self._log, self._tasks, self._told = reaper, state, log, tasks, told
        self.node = told.craned_id if told else ""
        self._owed = Drains(state, OWED, log)
        self._delivery: asyncio.Task[None] | None = None
        self._logged = ""

    def drain(self, reason: str) -> None:
        self._owed.add(Drain(self.node, printable(reason)))
        self.deliver()

    def deliver(self) -> None:
        """Begin to deliver all that this node owes."""
        if not self.delivering and self._owed.pending():
            self._delivery = self._tasks.create_task(self._deliver())

    @property
    def has_unstored_drains(self) -> bool:
        return bool(self._owed.unstored)

    @property
    def delivering(self) -> bool:
        return bool(self._delivery and not self._delivery.done())

    async def _deliver(self) -> None:
        """One process of the node does it for all, for as long as it takes. Others wait for the retry time."""
        patience, pauses = Backoff(retry_seconds()), Backoff(**PAUSES)
        with ExitStack() as stack:
            lock = None
            with suppress(Problem):
                if self._state:
                    stack.callback(os.close, lock := self._state.open_lock("drains.lock"))
            while pending := self._owed.pending():
                if lock is not None and not try_lock(lock, fcntl.LOCK_EX):
                    pending = self._owed.unstored
                    if not pending and patience.left <= 0:
                        return
                name, drain = next(iter(pending.items()), ("", None))
                node = drain and (
                    drain.node or self.node or await node_name(self._reaper, os.uname().nodename)
                )
                request = drain and make("Drain", craned_id=node, drain=True, reason=drain.reason)
                if request and await self._call("UpdateNodeDrainState", request):
                    self._note_sent(request.craned_id, request.reason)
                    self._owed.strike(name)
                else:
                    await pauses.pause()

    def _note_sent(self, node: str, reason: str) -> None:
        try:
            if self._state:
                note_sent(self._state, node, reason)
        except Problem as problem:
            self._log.notice(str(problem))

    async def settled(self, seconds: float | None = None) -> bool:
        """Wait that long at most, or else the retry time. Returns False if a drain is still owed."""
        if self._delivery:
            await first(self._delivery, timeout=seconds or retry_seconds())
        return not (self._delivery and self._owed.pending())

    async def delivered(self) -> None:
        """Wait until every drain has been taken, or is another process's to deliver."""
        if self._delivery:
            await self._delivery

    async def fail_job(self, job_id: int, result: Result) -> bool:
        """Report a failure in place of the extern step's `Running`. craned would not pass this on."""
        attempts = Backoff(retry_seconds(), **PAUSES)
        await self.settled()  # or the scheduler could send the next job here first
        change = status_change(job_id, EXTERN, Status.Failed, result)
        change.craned_id = self.node
        async for _ in attempts:
            # A long deadline: a slow cranectld would take a repeat for the end of the job's clean-up.
            if await self._call("StepStatusChange", change, max(CALL_SECONDS, retry_seconds())):
                return True
        return False

    async def has_drained_us(self) -> bool | None:
        """Returns True also while a drain is owed, and None if cranectld does not say."""
        if self._owed.pending():
            return True
        request = make("NodeQuery", craned_id=self.node)
        try:
            reply = await ask(self._reaper, f"{SERVICE}/QueryCranedInfo", request, "Nodes", self._told)
        except rpc.ERRORS as error:
            self._log.notice(f"cannot ask cranectld whether this node is drained: {rpc.explain(error)}")
            return None
        return bool(reply.nodes[0].control_state == DRAINED) if reply.nodes else None

    async def running_steps(self, job_id: int) -> set[int]:
        """Returns the job's steps that some node has yet to report as over, or none and a notice."""
        request = make("JobQuery", jobs=[{"job_id": job_id}])
        try:
            reply = await ask(self._reaper, f"{PUBLIC_SERVICE}/QueryJobsInfo", request, "Jobs")
        except rpc.ERRORS as error:
            self._log.notice(f"cannot ask cranectld for the job's steps on other nodes: {rpc.explain(error)}")
            return set()
        return {step.step_id for job in reply.jobs for step in job.steps if step.status in UNDER_WAY}

    async def _call(self, method: str, request: Any, timeout: float = CALL_SECONDS) -> bool:
        # A delivery goes on for ever. It waits for the config likewise, or children would pile up on a hung mount.
        seconds = None if asyncio.current_task() is self._delivery else READ_SECONDS
        path = f"{SERVICE}/{method}"
        try:
            with closing(await connect(self._reaper, path, self._told, seconds)) as channel:
                taken = await rpc.call(channel, path, request, timeout)
            line = f"cranectld has taken {method}" if taken else f"cranectld refuses {method}; trying again"
        except Exception as error:  # a bad config too: it may be mended while we try
            taken, line = False, f"cannot reach cranectld for {method}; trying again: {rpc.explain(error)}"
        if line != self._logged:
            self._log.notice(line)
        self._logged = line
        return taken
