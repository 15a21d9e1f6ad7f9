"""The supervisor of a batch script, a crun step or calloc's placeholder.

It sends two reports: `Starting`, then `Completing` with the result.
"""

import asyncio
import os
import resource
import signal
from contextlib import AsyncExitStack
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from ..engine.quarters import Quarters
from ..engine.step import Step
from ..engine.stop import Stop
from ..engine.streams import Stdio, Streams, input_file, output_file
from ..procs.containment import Container
from ..procs.launch import write_all
from ..procs.offload import first
from ..rules.errors import Problem
from ..rules.hooks import GRACE_SECONDS
from ..rules.outcome import Code, Ending, Result, Status, failure
from ..rules.patterns import expand
from ..rules.spec import StepSpec
from . import files
from .gate import has_ended, is_barred
from .handshake import Start
from .supervisor import ErrCode, Reply, Supervisor
from .wire.frame import Io, Kind
from .wire.settings import CFORED_LOST

if TYPE_CHECKING:
    from .crun.link import Link


class Source(IntEnum):
    USER_CANCEL = 0
    NORMAL_COMPLETION = 1
    FRONTEND_DISCONNECT = 2
    PREEMPT = 3


class StepSupervisor(Supervisor):
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._spec = self.frame.spec._replace(job=self.job)
        self._stop = Stop()
        self._executed = asyncio.get_running_loop().create_future()
        self._step: Step | None = None
        self._link: Link | None = None
        self._first_source: int | None = None

    async def work(self) -> Result | None:
        self._write_script()
        self.status = Status.Starting
        reported = self.reporter.send(Status.Starting)
        if not self.start.listener:
            return failure(Code.SPAWN, f"cannot listen on {self.start.socket_path}")
        quarters = Quarters(self._spec, self.container or Container(self.context.reaper))
        await first(reported, self._executed, self._stop.ending)
        if self.container and self._spec.argv and not self._spec.refusal:
            quarters.make_ahead()
        await first(self._executed, self._stop.ending)
        if not self._executed.done():
            await quarters.user.destroy()
            if self._first_source == Source.NORMAL_COMPLETION:  # craned is clearing up, and expects nothing
                return None
            return Result(Status.Cancelled, 0, 128 + signal.SIGKILL, "cancelled before it started")

        if await is_barred(self.context.reaper, self.job.id, self._stop.ending):
            self._spec = self._spec._replace(
                refusal=failure(Code.PROLOG, "the job's Prolog failed on this node")
            )
        if not self.container:
            self._refuse(self.no_cgroup)
        elif has_ended(self.container.group.parent):
            self._refuse(
                failure(Code.PROLOG, "the job has ended on this node: its extern supervisor was killed")
            )
        async with AsyncExitStack() as stack:
            streams = await self._streams(stack)
            self._step = Step(self.context, self._spec, streams, quarters, self._stop)
            result = await self._step.run()
        if self._link and self._link.given_up and result.status is Status.Completed:
            # Its tasks succeeded, but their output was never delivered.
            ending = self._stop.ending.result()
            result = ending._replace(status=ending.status or Status.Failed).judge(result)
        self.usage = self._step.usage
        if (
            self.usage.cpu_seconds is None
        ):  # craned makes no cpuacct cgroup where that is mounted apart from cpu
            reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
            self.usage = self.usage._replace(cpu_seconds=reaped.ru_utime + reaped.ru_stime)
        await self.ctld.settled()  # a drain comes before the release
        return result

    async def after_report(self) -> None:
        if self._link:
            await self._link.leave_late()

    def _refuse(self, refusal: Result) -> None:
        self._spec = self._spec._replace(refusal=self._spec.refusal or refusal)

    def _write_script(self) -> None:
        path, user = self.frame.script_path, self.job.user
        if not self._spec.argv or self._spec.refusal:
            self.own()
            return
        try:
            files.own_directory(os.path.dirname(path))
            fd = files.create(path, 0o700)
            try:
                write_all(fd, self.frame.script)
                os.fchown(fd, user.uid, user.gid)
            finally:
                os.close(fd)
        except (OSError, ValueError) as error:
            self._refuse(failure(Code.PREPARATION, f"cannot write the script {path}: {error}"))
        self.own(path)

    async def _streams(self, stack: AsyncExitStack) -> Streams:
        frame = self.frame
        if frame.kind is Kind.CALLOC:
            return Streams({})
        if frame.kind is Kind.BATCH:
            try:
                return _batch_streams(self._spec, frame.io)
            except Problem as problem:
                self._refuse(failure(Code.PREPARATION, str(problem)))
                return _batch_streams(
                    self._spec, frame.io._replace(input="", output="", error="", append=True)
                )

        from .crun import attach

        self._link, streams, env, refusal = await attach(
            stack, self.context, self._spec, frame.io, frame.node, self._stop
        )
        self._spec = self._spec._replace(env={**self._spec.env, **env})
        if refusal:
            self._refuse(refusal)
        return streams

    def execute(self, _: Any) -> Reply:
        """Always a success, since craned would requeue the job for anything else. Failures are results."""
        if self.status is not Status.Completing and not (self._executed.done() or self._stop.ending.done()):
            self.status = Status.Running
            self._executed.set_result(None)
        return {"code": ErrCode.SUCCESS}

    def terminate(self, request: Any) -> Reply:
        self.log.write("info", f"asked to terminate, source {request.source}")
        self._end(request.source)
        return {"ok": True}

    def shut_down(self, _: Any) -> Reply:
        """Not meant for us; but craned will kill us soon, so take the tasks with us."""
        self._end(Source.USER_CANCEL)
        return {}

    def _end(self, source: int) -> None:
        gentle = self._spec.stop_signal
        if self._first_source is None:
            self._first_source = source
        if source == Source.NORMAL_COMPLETION:
            status = Status.Completed if self.frame.kind is Kind.CALLOC else None
            self._stop.end(Ending(status, gentle, GRACE_SECONDS, "ended by its job or front end"))
        elif source == Source.FRONTEND_DISCONNECT:
            self._stop.end(Ending(Status.Failed, gentle, GRACE_SECONDS, CFORED_LOST))
        else:
            reason = "preempted" if source == Source.PREEMPT else "cancelled"
            self._stop.end(Ending(Status.Cancelled, signal.SIGKILL, 0, reason))

    def change_time(self, request: Any) -> Reply:
        spec = self._spec
        if request.HasField("time_limit_seconds"):
            spec = spec._replace(time_limit=request.time_limit_seconds)
        if request.HasField("deadline_time"):
            spec = spec._replace(deadline=request.deadline_time or None)
        self._spec = spec
        self.log.write("info", f"time limit {spec.time_limit} s, deadline {spec.deadline}")
        if self._step:
            end = None if spec.time_limit is None else self.frame.start_time + spec.time_limit
            self._step.set_clock(end, spec.deadline)
        return {"ok": True}


def _batch_streams(spec: StepSpec, io: Io) -> Streams:
    def stdio(task_id: int) -> Stdio:
        stdout = output_file(expand(io.output or "Crane-%j.out", spec, task_id), append=io.append)
        stderr = output_file(expand(io.error, spec, task_id), append=io.append) if io.error else stdout
        return input_file(expand(io.input, spec, task_id)) if io.input else None, stdout, stderr

    return Streams({task_id: stdio(task_id) for task_id in spec.tasks})
