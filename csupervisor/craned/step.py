"""The supervisor of a batch script, a crun step or calloc's placeholder.

It sends two reports: `Starting`, then `Completing` with the result.
"""

import asyncio
import os
import resource
import signal
from contextlib import AsyncExitStack, suppress
from enum import IntEnum
from typing import Any

from ..engine.step import Step, owed_by
from ..engine.streams import Stdio, Streams, input_file, output_file
from ..mpi.kind import Mpi
from ..procs.ending import EndRequest
from ..procs.launch import write_all
from ..procs.scopes import Scope
from ..procs.waiting import first, resolve
from ..rules.errors import Problem
from ..rules.hooks import GRACE_SECONDS
from ..rules.outcome import Code, Ending, Result, Status, failure
from ..rules.patterns import expand
from ..rules.spec import StepSpec
from ..store.ledger import HEAD, Ledger, leftover, step_key
from . import admission, containers, files
from .crun import attach
from .crun.link import Link
from .parts import Node, Parts, assemble
from .supervisor import ErrCode, Reply, Start, Supervisor
from .wire.frame import BATCH_OUTPUT, Io, Kind
from .wire.relay import CranedRelay
from .wire.reporter import Reporter
from .wire.settings import CFORED_LOST

TELL_SECONDS = 5
NEVER_STARTED = Result(Status.Cancelled, 0, 128 + signal.SIGKILL, "cancelled before it started")
LOST = Ending(Status.Failed, signal.SIGKILL, 0, "its supervisor was killed, or craned gave it up")


class Source(IntEnum):
    USER_CANCEL = 0
    NORMAL_COMPLETION = 1
    FRONTEND_DISCONNECT = 2
    PREEMPT = 3


class StepSupervisor(Supervisor):
    def __init__(self, start: Start, node: Node, reporter: Reporter) -> None:
        super().__init__(start, node, reporter)
        self._request = EndRequest()
        self._executed = asyncio.get_running_loop().create_future()
        self._clock = (self.frame.spec.time_limit, self.frame.spec.deadline)
        self._running: Step | None = None
        self._link: Link | None = None
        self._relay: CranedRelay | None = None
        self._first_source: int | None = None
        self.lost.add_done_callback(lambda _: self._request.end(LOST))

    async def work(self) -> None:
        unwritten, script = self._write_script(), files.Own(self.frame.script_path)
        self.status = Status.Starting
        self.reporter.send(Status.Starting)
        own = leftover(self.socket.path) + leftover(script.path, touchable=True)
        parts = await assemble(self.node, self.frame, own, self._request.ending)
        self.frame, context = parts.frame, parts.context
        self.watch(parts.step)
        step = Step(context, self.frame.spec, parts.step or Scope(context.reaper), self._request)
        _refuse(step, self.deaf or unwritten or parts.no_cgroup)
        if self.deaf:  # no ExecuteStep can come, and the user is to be told why
            resolve(self._executed)
        try:
            result = await self._run(parts, step)
        except Exception as error:  # craned must hear of the end all the same
            result = failure(Code.SPAWN, f"internal error: {error!r}")

        usage = step.usage
        if usage.cpu_seconds is None:  # craned makes no cpuacct cgroup where that is mounted apart from cpu
            reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
            usage = usage._replace(cpu_seconds=reaped.ru_utime + reaped.ru_stime)
        script.remove()
        parts.recorder.finish(result, usage)
        with suppress(TimeoutError):
            async with asyncio.timeout(TELL_SECONDS):
                await admission.send(
                    context.job_id, admission.Message(step.spec.id, result, usage.cpu_seconds, step.peak)
                )
        context.ledger.close()
        await self.node.ctld.settled()  # a drain comes before the release
        # After NORMAL_COMPLETION of a step that never started, craned is clearing up and expects nothing.
        silent = result is NEVER_STARTED and self._first_source == Source.NORMAL_COMPLETION
        await self.report(None if silent else result)
        if self._link:
            await self._link.leave_late()
        self.leave()
        parts.recorder.prune()

    async def _run(self, parts: Parts, step: Step) -> Result:
        ending = self._request.ending
        if step.spec.argv and not step.spec.refusal:
            step.leaf(min(step.spec.tasks))
        await first(self._executed, ending)
        if not self._executed.done():
            await step.destroy()
            return NEVER_STARTED
        async with asyncio.TaskGroup() as tasks:
            await first(asking := tasks.create_task(admission.ask(parts.context.job_id)), ending)
            answer = admission.Answer(ending.result().judge(None)) if asking.cancel() else asking.result()
        step.spec = _admitted(parts.context.ledger, step.spec, answer)
        async with AsyncExitStack() as stack:
            if self.frame.kind is Kind.CONTAINER:
                streams, kind = await containers.attach(stack, self.node, parts, step)
            else:
                kind = self._mpi(step)
                streams = await self._streams(stack, parts, step)
            if step.spec.epilogs and parts.step:
                parts.context.ledger.try_put(
                    step_key(step.spec.id), owed_by(parts.context, step.spec, parts.step)
                )
            step.spec, self._running = (
                step.spec._replace(time_limit=self._clock[0], deadline=self._clock[1]),
                step,
            )
            result = await step.run(streams, kind)
        if self._link and self._link.given_up and result.status is Status.Completed:
            # Its tasks succeeded, but their output was never delivered.
            result = ending.result()._replace(status=ending.result().status or Status.Failed).judge(result)
        return result

    def _mpi(self, step: Step) -> Mpi | None:
        frame = self.frame
        if not frame.layout:
            return None
        if os.environ.get("CSUPERVISOR_FALLBACK"):  # MPI is then its business on every node, or no one's
            reason = "--mpi pmix is left to CSUPERVISOR_FALLBACK, which could not be run"
            _refuse(step, failure(Code.MPI, reason) if frame.mpi else None)
            return None
        self._relay = CranedRelay(self.node.reaper, frame, frame.layout)
        return Mpi(frame.mpi, frame.layout, self._relay)

    def _write_script(self) -> Result | None:
        spec, path = self.frame.spec, self.frame.script_path
        try:
            if self.frame.kind in (Kind.BATCH, Kind.CRUN) and not spec.refusal:
                files.own_directory(os.path.dirname(path))
                fd = files.create(path, 0o700)
                try:
                    write_all(fd, self.frame.script)
                    os.fchown(fd, spec.job.user.uid, spec.job.user.gid)
                finally:
                    os.close(fd)
        except (OSError, ValueError) as error:
            return failure(Code.PREPARATION, f"cannot write the script {path}: {error}")
        return None

    async def _streams(self, stack: AsyncExitStack, parts: Parts, step: Step) -> Streams:
        frame = self.frame
        if frame.kind is Kind.CALLOC:
            return Streams({})
        if frame.kind is Kind.BATCH:
            try:
                return _batch_streams(step.spec, frame.io)
            except Problem as problem:
                _refuse(step, failure(Code.PREPARATION, str(problem)))
                return _batch_streams(
                    step.spec, frame.io._replace(input="", output="", error="", append=True)
                )
        self._link, streams, env, refusal = await attach(
            stack, parts.context, step.spec, frame.io, frame.node, self._request
        )
        step.spec = step.spec._replace(env={**step.spec.env, **env})
        _refuse(step, refusal)
        return streams

    def execute(self, _: Any) -> Reply:
        """Always a success, since craned would requeue the job for anything else. Failures are results."""
        if self.status is not Status.Completing and not (
            self._executed.done() or self._request.ending.done()
        ):
            self.status = Status.Running
            self._executed.set_result(None)
        return {"code": ErrCode.SUCCESS}

    def terminate(self, request: Any) -> Reply:
        self.log.write("info", f"asked to terminate, source {request.source}")
        self._end(request.source)
        return {"ok": True}

    def receive_ports(self, request: Any) -> Reply:
        if self._relay:
            self._relay.deliver(request)
        return {"ok": bool(self._relay)}

    def shut_down(self, _: Any) -> Reply:
        """Not meant for us; but craned will kill us soon, so take the tasks with us."""
        self._end(Source.USER_CANCEL)
        return {}

    def _end(self, source: int) -> None:
        gentle = self.frame.spec.stop_signal
        if self._first_source is None:
            self._first_source = source
        if source == Source.NORMAL_COMPLETION:
            status = Status.Completed if self.frame.kind is Kind.CALLOC else None
            self._request.end(Ending(status, gentle, GRACE_SECONDS, "ended by its job or front end"))
        elif source == Source.FRONTEND_DISCONNECT:
            self._request.end(Ending(Status.Failed, gentle, GRACE_SECONDS, CFORED_LOST))
        else:
            reason = "preempted" if source == Source.PREEMPT else "cancelled"
            self._request.end(Ending(Status.Cancelled, signal.SIGKILL, 0, reason))

    def change_time(self, request: Any) -> Reply:
        limit, deadline = self._clock
        limit = request.time_limit_seconds if request.HasField("time_limit_seconds") else limit
        deadline = (request.deadline_time or None) if request.HasField("deadline_time") else deadline
        self._clock = (limit, deadline)
        self.log.write("info", f"time limit {limit} s, deadline {deadline}")
        if self._running:
            self._running.set_clock(self.frame.start_time, limit, deadline)
        return {"ok": True}


def _admitted(ledger: Ledger, spec: StepSpec, answer: admission.Answer) -> StepSpec:
    """With what only the extern step knows of the job."""
    job = spec.job._replace(
        devices=answer.devices or spec.job.devices, comment=answer.comment or spec.job.comment
    )
    if job != spec.job and spec.epilogs and (head := ledger.head()):
        ledger.try_put(HEAD, head._replace(job=job))
    return spec.provided(answer.provision)._replace(job=job, refusal=answer.refusal or spec.refusal)


def _refuse(step: Step, refusal: Result | None) -> None:
    step.spec = step.spec._replace(refusal=step.spec.refusal or refusal)


def _batch_streams(spec: StepSpec, io: Io) -> Streams:
    def stdio(task_id: int) -> Stdio:
        stdout = output_file(expand(io.output or BATCH_OUTPUT, spec, task_id), append=io.append)
        stderr = output_file(expand(io.error, spec, task_id), append=io.append) if io.error else stdout
        return input_file(expand(io.input, spec, task_id)) if io.input else None, stdout, stderr

    return Streams({task_id: stdio(task_id) for task_id in spec.tasks})
