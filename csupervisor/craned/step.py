"""The supervisor of a batch script, a crun step or calloc's placeholder.

It sends two reports: `Starting` once it has passed the gate, and `Completing` with the result.
"""

import asyncio
import os
import resource
import signal
import time
from contextlib import AsyncExitStack, suppress
from typing import Any

from cgroup import CgroupError, Usage

from ..engine.context import Context
from ..engine.kinds import TaskKind
from ..engine.owed import File, owe
from ..engine.step import Step
from ..engine.streams import Stdio, Streams, input_file, output_file
from ..engine.watch import Sight, StepSight
from ..mpi.kind import Mpi
from ..mpi.unasked import Unasked
from ..procs.ending import EndRequest
from ..procs.launch import write_all
from ..procs.offload import NoAnswer
from ..procs.scopes import Scope
from ..procs.waiting import first, owned_tasks, race, resolve
from ..rules.errors import Problem
from ..rules.lifecycle import STEP_TRANSITIONS, StepEvent, StepPhase
from ..rules.outcome import Code, Ending, Result, Status, failure
from ..rules.patterns import expand
from ..rules.spec import PRIMARY, StepSpec
from ..rules.text import printable
from ..store.records import NOT_SEEN, Recorder
from . import admission, containers, devices, endings, files, unreported
from .crun import Crun
from .endings import Source, is_from_peer
from .peers import STEPS_SECONDS, Peers
from .report import write_report
from .setup import Worker, look_user_up
from .supervisor import ErrCode, Handshake, Reply, Supervisor
from .wire.frame import BATCH_OUTPUT, Io, StepKind
from .wire.relay import CranedRelay

TELL_SECONDS = 5
NEVER_STARTED = Result(Status.Cancelled, 0, 128 + signal.SIGKILL, "cancelled before it started")
NO_FALLBACK = failure(Code.MPI, "--mpi pmix is left to CSUPERVISOR_FALLBACK, which could not be run")
LOST = Ending(Status.Failed, signal.SIGKILL, 0, "its supervisor was killed, or craned gave it up")


def _cpu_seconds_of_children() -> float:
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    return reaped.ru_utime + reaped.ru_stime


class StepSupervisor(Supervisor):
    def __init__(self, handshake: Handshake, worker: Worker) -> None:
        super().__init__(handshake, worker)
        loop = asyncio.get_running_loop()
        self._phase, self._request = StepPhase.AT_GATE, EndRequest()
        self._decided: asyncio.Future[None] = loop.create_future()  # the phase is RUNNING or DISMISSED
        self._dismissed: asyncio.Future[None] = loop.create_future()
        self._clock = (self.frame.spec.time_limit, self.frame.spec.deadline)
        self._peers = Peers(worker, self.frame, self.cgroups.job)
        self._step: Step | None = None
        self._crun: Crun | None = None
        self._relay: CranedRelay | None = None
        self._first_source: int | None = None
        self._is_recorded = False  # the extern step then has its usage
        self._given = admission.Answer()  # by the job, at the gate
        self.lost.add_done_callback(lambda _: self._dismiss(LOST))

    @property
    def status(self) -> Status:
        return self._phase.value[1]

    def sight(self) -> Sight:
        spec = self.frame.spec
        step = (
            self._step.sight()
            if self._step
            else StepSight(spec.id, printable(spec.name, 200), "starting", len(spec.tasks), spec.gpus)
        )
        ended = 0.0 if self._is_recorded else _cpu_seconds_of_children()
        return super().sight()._replace(steps=(step,), ended_cpu_seconds=ended)

    def _tell(self, event: StepEvent) -> None:
        self._phase = STEP_TRANSITIONS.get((self._phase, event), self._phase)
        if self._phase in (StepPhase.RUNNING, StepPhase.DISMISSED):
            resolve(self._decided)

    async def work(self) -> None:
        async with owned_tasks() as tasks:
            grace = tasks.create_task(self._share_the_grace())
            if self.frame.kind is StepKind.CRUN:
                self._crun = Crun(self.worker, self.frame, self._request)
            job_refusal = await self._pass_the_gate()
            # Only now, since the Prolog may have changed the user's groups.
            self.frame, _, unknown = await look_user_up(self.worker, self.frame, self._dismissed)
            no_devices = await self._take_what_the_job_gives()
            own_refusal = (
                self.frame.spec.refusal or unknown or self.no_socket or self.cgroups.refusal or no_devices
            )
            context, recorder = self.open_ledger()
            passing_on = tasks.create_task(self._pass_a_bad_exit_on())
            try:
                result = await self._run(context, job_refusal or own_refusal)
            except Exception as error:  # craned must hear of the end all the same
                result = failure(Code.SPAWN, f"internal error: {error!r}")
            # Only now, when the step's crun has had the reason.
            if job_refusal and not self._request.ending.done():
                await self._peers.refuse_job()
            if self._step and self._step.bad_exit:
                await first(passing_on, self.lost)
            await self._record(recorder, result)
            if self.cgroups.cpuset and self.cgroups.step and not self.cgroups.step.lost:
                with suppress(CgroupError):  # it then goes with the job's
                    self.cgroups.cpuset.remove()
            context.ledger.close()
            await self.worker.ctld.settled()  # a drain comes before the release
            # A step that ends by itself on one of several nodes may run on elsewhere, and its job with it.
            if self.frame.spec.id == PRIMARY and (len(self.frame.nodes) <= 1 or self._request.ending.done()):
                await self._see_other_steps_out(grace)
            if self._given.provision.settings.job_report and self._step:
                await write_report(
                    context, self.frame, self._step, result, self._clock[0], self._peers.job_nodes
                )
        # After NORMAL_COMPLETION of a step that never started, craned is clearing up and expects nothing.
        silent = result is NEVER_STARTED and self._first_source == Source.NORMAL_COMPLETION
        await self.report(None if silent else result)
        if self.only_the_front_died and not silent:
            await unreported.report_if_unwatched(self.frame.craned, self.reporter, result)
        if self._crun:
            await self._crun.link.leave_late()
        self.leave()
        self.watch.close()
        recorder.file_away()

    async def _pass_the_gate(self) -> Result | None:
        """Wait for the job to admit the step, and for cfored to know of it. Returns why it may not run, if so.

        cranectld executes a step once all its nodes have said Starting. So no task starts before every
        Prolog has ended, and no node leaves cfored before another has come, which would crash it.
        """
        ending, job = self._request.ending, self.frame.spec.job
        answer = await race(admission.ask(job.id), ending)
        if self._crun:
            await self._crun.link.wait_for_registration(self._dismissed)
        if not answer:
            return ending.result().judge(None)
        self._given, self._peers.job_nodes = answer, answer.nodes
        for order in answer.orders:
            if order.covers(self.frame.spec.id):
                self._end(order.source)
        if answer.refusal:
            await self._peers.refuse_step()
        return answer.refusal

    async def _take_what_the_job_gives(self) -> Result | None:
        """Take its Prolog's exports and the site's settings, and give up the devices of its other steps."""
        given, step, frame = self._given, self.cgroups.step, self.frame
        own, of_job = frame.spec.job.devices, given.devices or frame.spec.job.devices
        spec = frame.spec.provided(given.provision)._replace(needs=(frame.script_path,))
        self.frame = frame._replace(spec=spec).with_job(
            devices=of_job, comment=given.comment or spec.job.comment
        )
        if not step:
            return None
        if given.pids_cgroup:
            step.also_join({"pids": given.pids_cgroup})
        try:
            spec, denied = await devices.hold_to_its_own(self.worker.reaper, self.frame, own, step.group)
        except (NoAnswer, CgroupError) as error:
            return failure(Code.CGROUP, f"cannot keep the step from its job's other devices: {error}")
        self.frame, self.cgroups = (
            self.frame._replace(spec=spec),
            self.cgroups._replace(denied=self.cgroups.denied + denied),
        )
        return None

    async def _run(self, context: Context, refusal: Result | None) -> Result:
        ending = self._request.ending
        async with AsyncExitStack() as stack:
            if self._crun:
                stack.push_async_callback(self._crun.close)
            spec, streams, kind = await self._prepare(stack, context, refusal)
            step = Step(context, spec, self.cgroups.step or Scope(context.reaper), self._request)
            if self.no_socket:  # no ExecuteStep can come, and the user is to be told why
                self._tell(StepEvent.EXECUTE)
            self._tell(StepEvent.PASS)
            self.reporter.send(Status.Starting)
            if spec.argv and not spec.refusal:
                step.make_cgroups(min(spec.tasks))
            await first(self._decided)
            if self._phase is StepPhase.DISMISSED:
                await step.destroy()
                return ending.result().result or NEVER_STARTED
            if spec.epilogs and not spec.refusal:
                with context.ledger.if_possible():
                    context.ledger.put(step.epilogs)
            self._step = step
            step.set_clock(time.time(), *self._clock)
            result = await step.run(streams, kind)
        if self._crun and self._crun.link.given_up and result.status is Status.Completed:
            # Its tasks succeeded, but their output was never delivered.
            result = ending.result()._replace(status=ending.result().status or Status.Failed).judge(result)
        return result

    async def _prepare(
        self, stack: AsyncExitStack, context: Context, refusal: Result | None
    ) -> tuple[StepSpec, Streams, TaskKind]:
        """Returns what is to be run. After a fault that is a refusal, with streams on which to tell of it."""
        frame, spec, env, kind = self.frame, self.frame.spec, self.frame.spec.env, TaskKind()
        if frame.kind is StepKind.CONTAINER:
            streams, container = await containers.attach(stack, frame, context)
            if isinstance(container, TaskKind):
                return spec._replace(refusal=refusal), streams, container
            return spec._replace(refusal=refusal or container), streams, kind
        # MPI is its business on every node, or no one's.
        if frame.layout and not os.environ.get("CSUPERVISOR_FALLBACK"):
            self._relay = CranedRelay(context.reaper, frame, frame.layout)
            kind = Mpi(frame.mpi, frame.layout, self._relay)
        elif frame.mpi:
            refusal = refusal or NO_FALLBACK
        elif frame.kind is StepKind.CRUN:
            kind = Unasked(os.fsdecode(frame.script[:4096]).split(), frame.io.total_tasks)
        try:
            streams = self._streams(spec, frame.io)
        except Problem as problem:
            streams = self._streams(spec, frame.io._replace(input="", output="", error="", append=True))
            refusal = refusal or failure(Code.PREPARATION, str(problem))
        try:
            if spec.argv and not refusal:
                await stack.enter_async_context(owe(context, self._write_script()))
            if self._crun and frame.io.x11 and not refusal:
                env = {**env, **await self._crun.set_up_x11(stack, context, spec, frame.io.x11)}
        except Problem as problem:
            refusal = failure(Code.PREPARATION, str(problem))
        return spec._replace(refusal=refusal, env=env), streams, kind

    def _streams(self, spec: StepSpec, io: Io) -> Streams:
        def stdio(task_id: int) -> Stdio:
            stdout = output_file(expand(io.output or BATCH_OUTPUT, spec, task_id), append=io.append)
            stderr = output_file(expand(io.error, spec, task_id), append=io.append) if io.error else stdout
            return input_file(expand(io.input, spec, task_id)) if io.input else None, stdout, stderr

        if self._crun:
            return self._crun.streams(spec, io)
        return Streams({task_id: stdio(task_id) for task_id in spec.tasks if spec.argv})

    def _write_script(self) -> File:
        user, path = self.frame.spec.job.user, self.frame.script_path
        try:
            files.own_directory(os.path.dirname(path))
            with open(files.create(path, 0o700), "wb", buffering=0) as script:
                write_all(script.fileno(), self.frame.script)
                os.fchown(script.fileno(), user.uid, user.gid)
        except (OSError, ValueError) as error:
            files.remove(path)
            self.drain_if_sick(reason := f"cannot write the script {path}: {error}", error)
            raise Problem(reason) from error
        return File.just_made(path, touchable=True)

    async def _record(self, recorder: Recorder, result: Result) -> None:
        """Store the result, and tell the extern step of it."""
        spec = self.frame.spec
        usage, peak = (self._step.usage, self._step.peak) if self._step else (Usage(), None)
        cpu, elsewhere = usage.cpu_seconds, self._step.cpu_seconds_elsewhere if self._step else 0.0
        if cpu is None:  # craned makes no cpuacct cgroup where that is mounted apart from cpu
            cpu = _cpu_seconds_of_children()
        usage = usage._replace(cpu_seconds=cpu + elsewhere)
        only_a_part = spec.id == PRIMARY and len(self.frame.nodes) > 1 and result.status is Status.Completed
        result = result._replace(reason=NOT_SEEN) if only_a_part else result
        recorder.finish(result, usage)
        self._is_recorded = True
        message = admission.Message(spec.id, result, usage.cpu_seconds, peak, cpu_seconds_elsewhere=elsewhere)
        await race(admission.send(spec.job.id, message), timeout=TELL_SECONDS)

    def _grace_for_all(self) -> Ending | None:
        """Returns the step's ending if that is its whole job's, and the job's other steps have its grace too."""
        ending = self._request.ending.result() if self._request.ending.done() else None
        if ending and self.frame.spec.id == PRIMARY and ending.grace:
            return ending if ending.is_time_limit or ending.status is Status.Cancelled else None
        return None

    async def _share_the_grace(self) -> None:
        """Returns when the job's other steps have had it."""
        await first(self._request.ending)
        if ending := self._grace_for_all():
            source = Source.JOB_OUT_OF_TIME if ending.is_time_limit else Source.JOB_CANCELLED
            await race(self._peers.end_other_steps(source), timeout=ending.grace)

    async def _pass_a_bad_exit_on(self) -> None:
        await first(self._request.ending)
        if self._step and self._step.bad_exit:
            await self._peers.end_step(self._step.bad_exit.code)

    async def _see_other_steps_out(self, grace: asyncio.Task[None]) -> None:
        """The cluster hears of the job's end last."""
        if self._grace_for_all():
            await first(grace, self._request.hurry, self.lost)
        if not self.lost.done():
            await race(self._peers.end_other_steps(Source.JOB_OVER), self.lost, timeout=STEPS_SECONDS)

    def execute(self, _: Any) -> Reply:
        """Answer with success, since craned would requeue the job for anything else. Failures are results."""
        self._tell(StepEvent.EXECUTE)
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
        """This call is not meant for us; but craned will kill us soon, so take the tasks with us."""
        self._end(Source.USER_CANCEL)
        self._request.hasten()
        return {}

    def _end(self, source: int) -> None:
        ending = endings.for_source(source, self.frame)
        if is_from_peer(source):  # cranectld knows nothing of it, and will still execute the step
            self._request.end(ending)
        else:
            self._first_source = source if self._first_source is None else self._first_source
            self._dismiss(ending)

    def _dismiss(self, ending: Ending) -> None:
        self._request.end(ending)
        self._tell(StepEvent.DISMISS)
        resolve(self._dismissed)

    def change_time(self, request: Any) -> Reply:
        limit, deadline = self._clock
        limit = request.time_limit_seconds if request.HasField("time_limit_seconds") else limit
        deadline = (request.deadline_time or None) if request.HasField("deadline_time") else deadline
        self._clock = (limit, deadline)
        self.log.write("info", f"time limit {limit} s, deadline {deadline}")
        if self._step:
            self._step.set_clock(self.frame.start_time, limit, deadline)
        return {"ok": True}
