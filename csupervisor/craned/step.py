"""The supervisor of a batch script, a crun step or calloc's placeholder.

It sends two reports: `Starting` once it has passed the gate, and `Completing` with the result.
"""

import asyncio
import os
import resource
import signal
from contextlib import AsyncExitStack, suppress
from typing import Any

from ..engine.context import Context
from ..engine.step import Step, owed_by
from ..engine.streams import Stdio, Streams, input_file, output_file
from ..mpi.kind import Mpi
from ..procs.ending import EndRequest
from ..procs.launch import write_all
from ..procs.scopes import Scope
from ..procs.waiting import first, resolve
from ..rules.errors import Problem
from ..rules.outcome import Code, Ending, Refusal, Result, Status, failure
from ..rules.patterns import expand
from ..rules.spec import TIME_LIMIT_GRACE_SECONDS, StepSpec
from ..store.ledger import HEAD, Ledger, leftover, step_key
from ..store.records import NOT_SEEN
from . import admission, containers, endings, files
from .crun import Crun
from .endings import FROM_PEERS, Source
from .parts import Node, Parts, assemble
from .peers import STEPS_SECONDS, Peers
from .step_ids import PRIMARY
from .supervisor import ErrCode, Reply, Start, Supervisor
from .wire.frame import BATCH_OUTPUT, Io, Kind
from .wire.relay import CranedRelay
from .wire.reporter import Reporter

TELL_SECONDS = 5
NEVER_STARTED = Result(Status.Cancelled, 0, 128 + signal.SIGKILL, "cancelled before it started")
LOST = Ending(Status.Failed, signal.SIGKILL, 0, "its supervisor was killed, or craned gave it up")


class StepSupervisor(Supervisor):
    def __init__(self, start: Start, node: Node, reporter: Reporter) -> None:
        super().__init__(start, node, reporter)
        loop = asyncio.get_running_loop()
        self._request = EndRequest()
        self._executed: asyncio.Future[None] = loop.create_future()
        self._dismissed: asyncio.Future[None] = loop.create_future()  # no ExecuteStep will come after this
        self._clock = (self.frame.spec.time_limit, self.frame.spec.deadline)
        self._running: Step | None = None
        self._crun: Crun | None = None
        self._relay: CranedRelay | None = None
        self._first_source: int | None = None
        self.lost.add_done_callback(lambda _: self._dismiss(LOST))

    async def work(self) -> None:
        unwritten, script = self._write_script(), files.Own(self.frame.script_path)
        own = leftover(self.socket.path) + leftover(script.path, touchable=True)
        parts = await assemble(self.node, self.frame, own, self._request.ending)
        self.frame, context = parts.frame, parts.context
        self.watch(parts.step)
        step = Step(context, self.frame.spec, parts.step or Scope(context.reaper), self._request)
        _refuse(step, self.deaf or unwritten or parts.no_cgroup)
        if self.deaf:  # no ExecuteStep can come, and the user is to be told why
            resolve(self._executed)
        peers = Peers(self.node, self.frame, parts.job)
        grace = asyncio.create_task(self._share_the_grace(peers))
        try:
            result = await self._run(parts, step, peers)
        except Exception as error:  # craned must hear of the end all the same
            result = failure(Code.SPAWN, f"internal error: {error!r}")

        script.remove()
        await self._record(parts, step, result)
        await self.node.ctld.settled()  # a drain comes before the release
        # A step that ends by itself on one of several nodes may run on elsewhere, and its job with it.
        if step.spec.id == PRIMARY and (len(self.frame.nodes) <= 1 or self._request.ending.done()):
            await self._see_other_steps_out(peers, grace)
        grace.cancel()
        # After NORMAL_COMPLETION of a step that never started, craned is clearing up and expects nothing.
        silent = result is NEVER_STARTED and self._first_source == Source.NORMAL_COMPLETION
        await self.report(None if silent else result)
        if self._crun:
            await self._crun.link.leave_late()
        self.leave()
        parts.recorder.prune()

    async def _run(self, parts: Parts, step: Step, peers: Peers) -> Result:
        context, ending = parts.context, self._request.ending
        async with AsyncExitStack() as stack:
            if self.frame.kind is Kind.CRUN:
                self._crun = Crun(stack, context, self.frame, self._request)
            refusal = await self._pass_the_gate(context, step, peers)
            self.status = Status.Running if self._executed.done() else Status.Starting
            self.reporter.send(Status.Starting)
            if step.spec.argv and not step.spec.refusal:
                step.leaf(min(step.spec.tasks))
            await first(self._executed, self._dismissed)
            if not self._executed.done():
                await step.destroy()
                return ending.result().result or NEVER_STARTED
            if self.frame.kind is Kind.CONTAINER:
                streams, kind = await containers.attach(stack, self.node, parts, step)
            else:
                kind = self._mpi(step)
                streams = await self._streams(step)
            if step.spec.epilogs and parts.step:
                context.ledger.try_put(step_key(step.spec.id), owed_by(context, step.spec, parts.step))
            step.spec = step.spec._replace(time_limit=self._clock[0], deadline=self._clock[1])
            self._running = step
            result = await step.run(streams, kind)
        if refusal:  # only now, when the step's crun has had the reason
            await peers.refuse_job()
        if self._crun and self._crun.link.given_up and result.status is Status.Completed:
            # Its tasks succeeded, but their output was never delivered.
            result = ending.result()._replace(status=ending.result().status or Status.Failed).judge(result)
        return result

    async def _pass_the_gate(self, context: Context, step: Step, peers: Peers) -> Result | None:
        """Wait for the job to admit the step, and for cfored to know of it. Returns the job's refusal, if any.

        cranectld executes a step once all its nodes have said Starting. So no task starts before every
        Prolog has ended, and no node leaves cfored before another has come, which would crash it.
        """
        ending = self._request.ending
        async with asyncio.TaskGroup() as tasks:
            await first(asking := tasks.create_task(admission.ask(context.job_id)), ending)
            answer = None if asking.cancel() else asking.result()
        if self._crun:
            await self._crun.link.wait_for_registration(self._dismissed)
        if not answer:
            _refuse(step, ending.result().judge(None))
            return None
        step.spec, peers.job_nodes = _admitted(context.ledger, step.spec, answer), answer.nodes
        for order in answer.orders:
            if order.covers(step.spec.id):
                self._end(order.source)
        if answer.refusal:
            await peers.refuse_step()
        return answer.refusal

    async def _record(self, parts: Parts, step: Step, result: Result) -> None:
        """Store the result, tell the extern step of it, and close the ledger."""
        usage = step.usage
        if usage.cpu_seconds is None:  # craned makes no cpuacct cgroup where that is mounted apart from cpu
            reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
            usage = usage._replace(cpu_seconds=reaped.ru_utime + reaped.ru_stime)
        only_a_part = (
            step.spec.id == PRIMARY and len(self.frame.nodes) > 1 and result.status is Status.Completed
        )
        parts.recorder.finish(result._replace(reason=NOT_SEEN) if only_a_part else result, usage)
        message = admission.Message(step.spec.id, result, usage.cpu_seconds, step.peak)
        with suppress(TimeoutError):
            await asyncio.wait_for(admission.send(parts.context.job_id, message), TELL_SECONDS)
        parts.context.ledger.close()

    def _is_out_of_time(self) -> bool:
        ending = self._request.ending
        return ending.done() and ending.result().status in (Status.ExceedTimeLimit, Status.Deadline)

    async def _share_the_grace(self, peers: Peers) -> None:
        """When the primary step's time is up, so is the job's. Returns when its other steps have had their grace."""
        await first(self._request.ending)
        if self.frame.spec.id == PRIMARY and self._is_out_of_time():
            with suppress(TimeoutError):
                async with asyncio.timeout(TIME_LIMIT_GRACE_SECONDS):
                    await peers.end_other_steps(Source.JOB_OUT_OF_TIME)

    async def _see_other_steps_out(self, peers: Peers, grace: asyncio.Task[None]) -> None:
        """The cluster hears of the job's end last."""
        if self._is_out_of_time():
            await first(grace, self._request.hurry, self.lost)
        if not self.lost.done():
            ending = asyncio.create_task(peers.end_other_steps(Source.JOB_OVER))
            await first(ending, self.lost, timeout=STEPS_SECONDS)
            ending.cancel()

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

    async def _streams(self, step: Step) -> Streams:
        frame = self.frame
        if self._crun:
            _refuse(step, self._crun.refusal)
            try:
                step.spec = step.spec._replace(
                    env={**step.spec.env, **await self._crun.set_up_x11(step.spec)}
                )
            except Refusal as refusal:
                _refuse(step, refusal.result)
            return self._crun.streams
        if frame.kind is Kind.CALLOC:
            return Streams({})
        try:
            return _batch_streams(step.spec, frame.io)
        except Problem as problem:
            _refuse(step, failure(Code.PREPARATION, str(problem)))
            return _batch_streams(step.spec, frame.io._replace(input="", output="", error="", append=True))

    def execute(self, _: Any) -> Reply:
        """Always a success, since craned would requeue the job for anything else. Failures are results."""
        if not self._dismissed.done():
            resolve(self._executed)
            if self.status is Status.Starting:
                self.status = Status.Running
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
        ending = endings.for_source(source, self.frame)
        if source in FROM_PEERS:  # cranectld knows nothing of it, and will still execute the step
            self._request.end(ending)
        else:
            self._first_source = source if self._first_source is None else self._first_source
            self._dismiss(ending)

    def _dismiss(self, ending: Ending) -> None:
        self._request.end(ending)
        resolve(self._dismissed)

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
