"""What a job under craned needs of the node: earlier jobs cleared, its steps awaited, its logins ended."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from cgroup import CgroupError, Usage

from ...containers.pod import Pod
from ...engine.context import Context
from ...engine.epilogs import Epilog
from ...engine.job import Door
from ...engine.locks import wait_for_epilogs, wait_for_owner, wait_for_steps
from ...engine.owed import settle
from ...engine.recovery import Recovery
from ...engine.survivors import Survivor, outlasting
from ...procs.waiting import Backoff, race
from ...rules.errors import Problem
from ...rules.outcome import Code, Refusal, failure
from ...rules.spec import EXTERN
from ...store.drains import BY_EPILOGS, Drain, Drains
from ...store.ledger import Head, others
from ...store.state import State
from .. import sockets
from ..peers import STEPS_SECONDS, end_lost_steps, extern_front, supervised_steps
from ..process_limit import PidsCgroup, limit_processes
from ..recover import recover
from ..setup import Cgroups, Worker
from ..wire.frame import Frame
from .companions import Companions


class ExternDoor(Door):
    def __init__(
        self,
        worker: Worker,
        frame: Frame,
        cgroups: Cgroups,
        context: Context,
        companions: Companions,
        most_processes: int,
        drain_if_sick: Callable[[str, Exception], None],
    ) -> None:
        self.state, self._drain_if_sick = worker.state, drain_if_sick
        self._worker, self._frame, self._job, self._context = worker, frame, cgroups.job, context
        self._companions, self._epilog_drains = companions, Drains(worker.state, BY_EPILOGS, worker.log)
        self.system = cgroups.step and cgroups.step.child("system")  # RunInJob's hooks, beside the front
        self.logins = cgroups.step and cgroups.step.child("user")
        self.pod = None  # if a job can have none, its container steps say why
        if (wanted := frame.containers) and wanted.site and context.ledger.state and cgroups.job:
            self.pod = Pod(context, wanted.site, frame.spec, wanted.pod, cgroups.job.group, most_processes)
        self.pids: PidsCgroup | None = None
        self.given_up = False  # by a restarted craned
        self.steps_cpu_seconds: dict[int, float] = {}
        self.cpu_seconds_elsewhere = 0.0  # of containers outside the job's cgroup
        self._survivors: list[Survivor] | None = []  # of its steps; None once they have been judged

    def take_survivors(self, survivors: Iterable[Survivor]) -> bool:
        """Returns False if it is too late."""
        if self._survivors is not None:
            self._survivors += survivors
        return self._survivors is not None

    @contextmanager
    def _using_the_state(self, doing: str) -> Iterator[None]:
        """A state directory that cannot be used stops no job."""
        try:
            yield
        except (Problem, OSError) as problem:
            self._worker.log.notice(f"cannot {doing}: {problem}")

    async def prepare(self, cancel: asyncio.Future[Any]) -> None:
        if self._context.ledger.is_lost(Epilog):
            self._companions.leave_epilog_to_companion_if_we_die()
        drained_before = self._epilog_drains.pending()
        if state := self._worker.state:
            await wait_for_epilogs(self._context, state, cancel)
            with self._using_the_state("see earlier jobs out"):
                await self._see_earlier_run_out(state, cancel)
                await self._recover(state, only=False)
            await wait_for_epilogs(self._context, state, cancel)  # those that another new job is recovering
        self._worker.ctld.deliver()
        if self._frame.spec.refusal:
            raise Refusal(self._frame.spec.refusal)
        await self._refuse_a_drained_node(drained_before)
        if self.pod:
            await self.pod.start(self._worker.tasks, cancel)

    async def limit_processes(self, most: int) -> None:
        if not (self._job and self.logins):
            return await super().limit_processes(most)
        if made := limit_processes(self._context, self._job.group, most):
            self.pids = made
            self.logins.also_join({"pids": made.path})

    def cannot_honour(self, reason: str, error: Exception) -> None:
        self._drain_if_sick(reason, error)

    async def _see_earlier_run_out(self, state: State, cancel: asyncio.Future[Any]) -> None:
        """If craned gave up an extern step that was slow or dead, its job can be requeued onto its remains."""
        for ledger in others(state, self._context.job_id):
            if (head := ledger.get(Head)) and head.under_craned and head.step == EXTERN:
                self._worker.log.notice("waiting for the end of this job's earlier run")
                await end_lost_steps(ledger.job_id)
                with self._context.observer.waiting_for("the end of its earlier run"):
                    await race(wait_for_owner(self._worker.reaper, state, ledger), cancel)

    async def _refuse_a_drained_node(self, drained_before: Mapping[str, Drain]) -> None:
        """cranectld may have placed this job before it heard that an earlier job's Epilog drained the node."""
        if not (drains := self._epilog_drains.pending()):
            return
        drained = await self._worker.ctld.has_drained_us()
        if drained or (drained is None and drains.keys() - drained_before.keys()):
            node, cause = self._worker.ctld.node, drains[min(drains)].reason
            reason = f"node {node} was drained before the job could start: {cause}"
            raise Refusal(failure(Code.REQUEUE, reason))
        if drained is False:  # it has been resumed
            for name in drains:
                self._epilog_drains.strike(name)

    async def _recover(self, state: State, *, only: bool) -> None:
        worker = self._worker
        recovery = Recovery(worker.reaper, state, worker.inherited, worker.log, self._context.outside.home)
        await recover(recovery, worker.ctld, self._context.job_id, only=only)

    async def wait_for_steps(self) -> None:
        await self._wait_for_ledgers()
        # Upstream's steps have no ledger, nor any at the gate.
        async for _ in Backoff(shortest=0.01, longest=5):
            if not supervised_steps(self._job):
                break
        await self._wait_for_ledgers()  # a dead worker's front has just set its recovery going

    async def _wait_for_ledgers(self) -> None:
        with self._using_the_state("wait for the job's steps"):
            if state := self._worker.state:
                await wait_for_steps(self._worker.reaper, state, self._context.job_id, self._worker.ctld.node)

    async def end_steps(self) -> None:
        """cranectld ends the extern step when the primary one is over, without waiting for the rest."""
        if self.logins:
            self._context.left_behind(await self.logins.destroy())
        patience = Backoff(STEPS_SECONDS)
        await race(self.wait_for_steps(), timeout=patience.left)
        with self._using_the_state("recover the job's dead steps"):
            if self._worker.state:
                await self._recover(self._worker.state, only=True)
        # A step's own recovery may have been first.
        await race(self._wait_for_ledgers(), timeout=patience.left)
        if self.pod:
            await self.pod.remove()
        survivors, self._survivors = self._survivors, None
        if survivors:
            self._context.left_behind(await outlasting(survivors))

    async def wait_for_epilog_call(self) -> None:
        if not self.given_up:
            await self._companions.wait_for_epilog_call(self._job)

    async def make_drains_known(self) -> None:
        if self._worker.ctld.has_unstored_drains:  # so only cranectld can tell of them
            await self._worker.ctld.settled()

    async def clean_up(self) -> None:
        if self.system:
            # craned gives the same cgroup to the next run of a job that it has given up.
            if self.given_up and (front := await extern_front(self._context.job_id)):
                self.system.spared.add(front)
            self._context.left_behind(await self.system.empty())
        sockets.remove_dead(None, self._context.job_id, os.path.dirname(self._frame.script_path))
        if self.pids:
            await settle(self._context, self.pids)

    def usage(self) -> Usage:
        usage = Usage()
        with suppress(CgroupError):
            usage = self._job.usage() if self._job else usage
        if usage.cpu_seconds is not None:
            return usage._replace(cpu_seconds=usage.cpu_seconds + self.cpu_seconds_elsewhere)
        if self.steps_cpu_seconds:
            return usage._replace(cpu_seconds=sum(self.steps_cpu_seconds.values()))
        return usage
