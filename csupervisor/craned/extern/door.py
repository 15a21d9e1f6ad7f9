"""What a job under craned needs of the node: earlier jobs cleared, its steps awaited, its logins ended."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cgroup import CgroupError, Usage

from ...containers.claims import Claims
from ...engine.job import Door
from ...engine.locks import wait_for_epilogs, wait_for_owner, wait_for_steps
from ...engine.recovery import Recovery
from ...procs.waiting import Backoff, first
from ...rules.errors import Problem
from ...rules.events import Observer
from ...rules.hooks import Hook
from ...rules.outcome import Code, Refusal, Result, failure
from ...store.drains import BY_EPILOGS, Drain, Drains
from ...store.ledger import Head, HookList, others
from ..containers import pod_of
from ..parts import Node, Parts
from ..peers import STEPS_SECONDS, end_lost_steps, extern_front, supervised_steps
from ..recover import remove_sockets
from ..step_ids import EXTERN
from .companions import Companions


class ExternDoor(Door):
    def __init__(
        self, node: Node, parts: Parts, front: int, refusal: Result | None, companions: Companions
    ) -> None:
        self._companions = companions
        self._node, self._parts, self._context, self._refusal = node, parts, parts.context, refusal
        self.system = parts.step and parts.step.child("system")  # RunInJob's hooks, beside the front
        self.logins = parts.step and parts.step.child("user")
        self._epilog_drains = Drains(node.state, BY_EPILOGS, node.log)
        self.pod = pod_of(node, parts)
        self.given_up = False  # by a restarted craned
        self.steps_cpu_seconds: dict[int, float] = {}
        if self.system:
            self.system.spared = {front}

    def owe(self, hook: Hook, hooks: HookList) -> None:
        self._context.ledger.try_put(hook, hooks, durable=True)

    async def prepare(self, cancel: asyncio.Future[Any]) -> None:
        drained_before = self._epilog_drains.pending()
        await self._wait_for_epilogs(cancel)
        await self._see_earlier_run_out(cancel)
        await self._recover(None)
        await self._wait_for_epilogs(cancel)  # those that another new job is recovering
        self._node.ctld.deliver()
        if self._refusal:
            raise Refusal(self._refusal)
        await self._refuse_a_drained_node(drained_before)
        if self.pod:
            await self.pod.start(cancel)

    async def _see_earlier_run_out(self, cancel: asyncio.Future[Any]) -> None:
        """If craned gave up an extern step that was slow to answer, its job can be requeued onto its remains."""
        node, job_id = self._node, self._context.job_id
        if not (state := node.state):
            return
        try:
            for ledger in others(state, node.log, job_id):
                if (head := ledger.head()) and head.under_craned and head.step == EXTERN and ledger.is_live():
                    node.log.notice("waiting for the end of this job's earlier run")
                    await end_lost_steps(job_id)
                    ended = asyncio.create_task(wait_for_owner(node.reaper, state, ledger))
                    await first(ended, cancel)
                    ended.cancel()
        except (Problem, OSError) as problem:
            node.log.notice(f"cannot look for an earlier run of this job: {problem}")

    async def _refuse_a_drained_node(self, drained_before: Mapping[str, Drain]) -> None:
        """cranectld may have placed this job before it heard that an earlier job's Epilog drained the node."""
        if not (drains := self._epilog_drains.pending()):
            return
        drained = await self._node.ctld.has_drained_us()
        if drained or (drained is None and drains.keys() - drained_before.keys()):
            node, cause = self._node.ctld.node, drains[min(drains)].reason
            reason = f"node {node} was drained before the job could start: {cause}"
            raise Refusal(failure(Code.REQUEUE, reason))
        if drained is False:  # it has been resumed
            for name in drains:
                self._epilog_drains.strike(name)

    async def _wait_for_epilogs(self, cancel: asyncio.Future[Any]) -> None:
        try:
            if state := self._node.state:
                await wait_for_epilogs(self._context, state, cancel)
        except (Problem, OSError) as problem:
            self._node.log.notice(f"cannot wait for earlier Epilogs: {problem}")

    async def _recover(self, only_job: int | None) -> None:
        """Our job's dead steps, or else all that is dead of jobs that are over. A requeued one had our id."""
        node, job_id = self._node, self._context.job_id
        if not node.state:
            return
        recovery = Recovery(node.reaper, node.state, node.inherited, node.log, self._context.outside.home)

        def node_of(head: Head) -> Observer | None:
            over = head.job.id == job_id or not recovery.is_live(head.job.id)
            return node.ctld if head.under_craned and over else None

        with suppress(Problem, OSError):  # the state directory, of which the log has been told
            await Claims(node.state, node.reaper, node.log).sweep(only_job, retry=bool(self.pod))
            await recovery.run(node_of, only_job)

    async def wait_for_steps(self) -> None:
        await self._wait_for_ledgers()
        async for _ in Backoff(shortest=0.01, longest=5):  # upstream's steps have no ledger
            if not supervised_steps(self._parts.job):
                break
        await self._wait_for_ledgers()  # a dead worker's front has just set its recovery going

    async def _wait_for_ledgers(self) -> None:
        with suppress(Problem, OSError):
            if self._node.state:
                await wait_for_steps(
                    self._node.reaper, self._node.state, self._context.job_id, self._node.log
                )

    async def end_steps(self) -> None:
        """cranectld ends the extern step when the primary one is over, without waiting for the rest."""
        if self.logins:
            self._context.left_behind(await self.logins.destroy())
        deadline = asyncio.get_running_loop().time() + STEPS_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self.wait_for_steps()
        await self._recover(self._context.job_id)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._wait_for_ledgers()  # a dead step's own recovery may have got there first
        if self.pod:
            await self.pod.remove()

    async def wait_for_epilog_call(self) -> None:
        if not self.given_up:
            await self._companions.wait_for_epilog_call(self._parts.job)

    async def clean_up(self) -> None:
        if self.system:
            # craned gives the same cgroup to the next run of a job that it has given up.
            if self.given_up and (front := await extern_front(self._context.job_id)):
                self.system.spared.add(front)
            self._context.left_behind(await self.system.empty())
        remove_sockets(None, self._context.job_id, os.path.dirname(self._parts.frame.script_path))

    def usage(self) -> Usage:
        usage = Usage()
        with suppress(CgroupError):
            usage = self._parts.job.usage() if self._parts.job else usage
        if usage.cpu_seconds is None and self.steps_cpu_seconds:
            return usage._replace(cpu_seconds=sum(self.steps_cpu_seconds.values()))
        return usage
