"""What a step does about the rest of its job: its parts on other nodes, and the job's other steps.

cranectld does not end a step because it failed on one node. And once the primary step has reported, it frees
the job without waiting for the other steps, whose grace, epilogs and results are then lost.
"""

import asyncio
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from typing import Any

from cgroup import CgroupError

from ..config.cluster import craned_port
from ..config.document import READ_SECONDS
from ..config.hosts import Host, hosts
from ..procs.channel import Channel
from ..procs.offload import compute
from ..procs.scopes import CgroupScope
from ..procs.waiting import Backoff
from ..rules.outcome import Result
from ..rules.spec import EXTERN, PRIMARY
from . import orders, sockets
from .endings import Source
from .orders import INNER_STEPS, Order
from .setup import Worker
from .wire import rpc
from .wire.dial import dial
from .wire.frame import Frame
from .wire.messages import make

CALL_SECONDS = 5
RESTART_SECONDS = 10  # for another node's craned that does not answer
ARRIVAL_SECONDS = 5  # for a new job's main node to have the job too
STEPS_SECONDS = 300  # for steps that have been told to end to finish their task epilogs
MOST_CALLS = 32  # to other nodes, at once
_STEP = re.compile("step_[0-9]+")


def supervised_steps(job: CgroupScope | None) -> set[int]:
    """Returns a job's steps, but for the extern one, that have a supervisor on this node: ours or upstream's."""
    steps = set()
    for name, group in job.group.children().items() if job and not job.lost else ():
        with suppress(CgroupError):  # craned has removed it
            if _STEP.fullmatch(name) and group.child("system").pids():
                steps.add(int(name.removeprefix("step_")))
    return steps - {EXTERN}


async def extern_front(job_id: int) -> int | None:
    """Returns the pid of the front of the extern step that now answers for this job id."""
    reply = await rpc.check_status(sockets.path_of(job_id, EXTERN))
    return int(reply.supervisor_pid) if reply else None


async def end_orphaned_steps(job_id: int) -> None:
    """End the steps of a job that has lost its extern step. craned would do so only after the Epilog, or never."""
    if not await extern_front(job_id):  # or the job has been requeued, and its next run sees to that
        await end_lost_steps(job_id)


async def end_lost_steps(job_id: int) -> None:
    await pass_on(job_id, Order(PRIMARY, Source.JOB_LOST), Order(INNER_STEPS, Source.JOB_LOST))


async def pass_on(job_id: int, *orders: Order) -> None:
    """Give orders to the steps that the job has on this node now."""
    due = [(step, order) for step in sockets.steps_of(job_id) for order in orders if order.covers(step)]
    await asyncio.gather(*(_terminate(job_id, step, order.source) for step, order in due))


async def warn_steps(job_id: int, number: int) -> None:
    """Send a signal to the tasks that the steps inside the job have on this node."""
    steps, request = sockets.steps_of(job_id) - {EXTERN, PRIMARY}, make("Warning", number=number)
    await asyncio.gather(*(_call_step(job_id, step, "Warn", request) for step in steps))


async def _terminate(job_id: int, step_id: int, source: int) -> bool:
    return await _call_step(job_id, step_id, "TerminateStep", make("Terminate", source=source))


async def _call_step(job_id: int, step_id: int, method: str, request: Any) -> bool:
    """Returns whether that step's supervisor on this node has heard."""
    with closing(Channel(path=sockets.path_of(job_id, step_id), codec=rpc.CODEC)) as channel:
        with suppress(*rpc.ERRORS):
            await rpc.call(channel, f"{rpc.SUPERVISOR}/{method}", request, CALL_SECONDS)
            return True
        return False


def _patience() -> Backoff:
    return Backoff(RESTART_SECONDS, shortest=0.25, longest=2)


class Peers:
    def __init__(self, worker: Worker, frame: Frame, job: CgroupScope | None) -> None:
        self._worker, self._frame, self._job = worker, frame, job
        self.job_nodes: Sequence[str] = ()  # from the job's main node, once the extern step has named them
        self._job_id, self._step_id = frame.spec.job.id, frame.spec.id
        self._calls, self._port = asyncio.Semaphore(MOST_CALLS), 0
        self._hosts: dict[str, Host] = {}

    async def refuse_step(self) -> None:
        """Fail this step on its other nodes, since it may not start on this one."""
        await self._order(self._frame.nodes, Order(self._step_id, Source.JOB_REFUSED))

    async def end_step(self, source: int) -> None:
        """End this step on its other nodes, since a task has failed on this one."""
        await self._order(self._frame.nodes, Order(self._step_id, source))

    async def refuse_job(self) -> None:
        """Fail the job's primary step on its main node, since the job's Prolog has failed on this one."""
        if self._step_id != PRIMARY:
            await self._order(self.job_nodes[:1], Order(PRIMARY, Source.JOB_REFUSED))

    async def hand_over(self, refusal: Result) -> bool:
        """Have the main node refuse a job that has not begun. Returns whether it will. The extern step calls this."""
        named = refusal._replace(reason=f"on {self._frame.node.craned_id}: {refusal.reason}")
        request = orders.refusal_request(self._job_id, named)
        attempts = Backoff(ARRIVAL_SECONDS, shortest=0.05, longest=1)
        return await self._tell(self._frame.nodes[0], "refuse the job", request, attempts, may_yet_come=True)

    async def warn_inner_steps(self, number: int) -> None:
        """The primary step calls this, on each node that it has."""
        request = orders.warning_request(self._job_id, number)
        calls = [
            # A craned that has just restarted answers before it has recovered its jobs.
            self._tell(name, "signal the job's steps", request, _patience(), may_yet_come=True)
            for name in set(self.job_nodes) - set(self._frame.nodes)
        ]
        await asyncio.gather(warn_steps(self._job_id, number), *calls)

    async def end_other_steps(self, source: Source) -> None:
        """Tell the job's other steps to end, and wait until they have reported. The primary step calls this."""
        await asyncio.gather(self._end_steps_here(source), self._end_steps_elsewhere(source))

    async def _end_steps_here(self, source: Source) -> None:
        told: set[int] = set()
        async for _ in Backoff(shortest=0.01, longest=0.5):
            if not (steps := supervised_steps(self._job) - {self._step_id}):
                return
            for step_id in steps - told:  # one may have come since, or not have been ready to answer
                if await _terminate(self._job_id, step_id, source):
                    told.add(step_id)

    async def _end_steps_elsewhere(self, source: Source) -> None:
        if set(self.job_nodes) <= set(self._frame.nodes):
            return  # the primary step is on every node of the job, and sees to each itself
        if await self._any_step_runs() and await self._order(self.job_nodes, Order(INNER_STEPS, source)):
            async for _ in Backoff(shortest=0.1, longest=2):
                if not await self._any_step_runs():
                    return

    async def _any_step_runs(self) -> bool:
        return bool(await self._worker.ctld.running_steps(self._job_id) - {EXTERN, self._step_id})

    async def _order(self, names: Iterable[str], order: Order) -> bool:
        """Returns whether all of those nodes, other than this one, have taken it."""
        others = set(names) - {self._frame.node.craned_id}
        return all(await asyncio.gather(*(self._send(name, order) for name in others)))

    async def _send(self, name: str, order: Order) -> bool:
        return await self._tell(name, "end the job's steps", order.request(self._job_id), _patience())

    async def _tell(
        self, name: str, what: str, request: Any, attempts: Backoff, *, may_yet_come: bool = False
    ) -> bool:
        """Returns whether that node has taken it. If the job `may_yet_come` there, a refusal is not final."""
        async for _ in attempts:
            try:
                if await self._call(name, request):
                    return True
            except rpc.ERRORS as error:
                why = rpc.explain(error)
            else:
                why = "it does not have the job, or has another supervisor"
                if not may_yet_come:
                    break
        self._worker.log.notice(f"cannot tell {name} to {what}: {why}")
        return False

    async def _call(self, name: str, request: Any) -> bool:
        def read() -> tuple[int, dict[str, Host]]:
            return craned_port(os.environ), hosts(os.environ)

        async with self._calls:
            reaper = self._worker.reaper
            if not self._port:
                self._port, self._hosts = await compute(reaper, read, READ_SECONDS)
            host = self._hosts.get(name, Host(name))
            with closing(
                await dial(reaper, host.name, self._port, self._frame.node.tls, host.address)
            ) as channel:
                return await rpc.call(channel, orders.METHOD, request, CALL_SECONDS)
