"""The supervisor of a batch script, a crun step or calloc's placeholder.

It sends two reports: `Starting` once it has passed the gate, and `Completing` with the result.
"""

import asyncio
import signal
import time
from contextlib import AsyncExitStack
from typing import Any

from cgroup import Usage

from ..engine.context import Context
from ..engine.step import Step, cpu_seconds_of_children
from ..engine.survivors import outlasting
from ..engine.watch import Sight, step_sight
from ..procs.ending import EndRequest
from ..procs.scopes import Scope
from ..procs.waiting import first, owned_tasks, race, resolve
from ..rules.lifecycle import STEP_TRANSITIONS, StepEvent, StepPhase
from ..rules.outcome import Code, Ending, Result, Status, failure
from ..rules.spec import PRIMARY, Warn
from ..store.records import NOT_SEEN, Recorder
from . import admission, endings, unreported
from .crun import Crun
from .endings import Source, is_from_peer
from .peers import STEPS_SECONDS, Peers, supervised_steps
from .preparation import Preparation
from .report import write_report
from .setup import Worker, look_user_up, take_what_the_job_gives
from .supervisor import ErrCode, Handshake, Reply, Supervisor
from .warning import JobWarnings
from .wire.frame import StepKind
from .wire.relay import CranedRelay

TELL_SECONDS = 5
CALM_SECONDS = 1  # in which the calls that end a job's several steps have all come
NEVER_STARTED = Result(Status.Cancelled, 0, 128 + signal.SIGKILL, "cancelled before it started")
LOST = Ending(Status.Failed, signal.SIGKILL, 0, "its supervisor was killed, or craned gave it up")


class StepSupervisor(Supervisor):
    def __init__(self, handshake: Handshake, worker: Worker) -> None:
        super().__init__(handshake, worker)
        loop = asyncio.get_running_loop()
        self._phase, self._request = StepPhase.AT_GATE, EndRequest()
        self._decided: asyncio.Future[None] = loop.create_future()  # the phase is RUNNING or DISMISSED
        self._dismissed: asyncio.Future[None] = loop.create_future()
        self._clock = (self.frame.spec.time_limit, self.frame.spec.deadline)
        self._peers = Peers(worker, self.frame, self.cgroups.job)
        self._warnings = JobWarnings(self.frame.job_warnings, self._peers, worker.tasks)
        self._step: Step | None = None
        self._crun: Crun | None = None
        self._relay: CranedRelay | None = None
        self._first_source: int | None = None
        self._is_recorded = False  # the extern step then has its usage
        self._given = admission.Answer()  # by the job, at the gate
        self.lost.add_done_callback(lambda _: self._dismiss(LOST))
        self._calm_at = 0.0  # by the monotonic clock
        self._request.ending.add_done_callback(lambda _: self._expect_more_calls())
        if self.cgroups.step:
            self.cgroups.step.removals_wait = lambda: self._calm_at - time.monotonic()

    def _expect_more_calls(self) -> None:
        """craned walks the job's cgroups before it terminates any step, and aborts if one goes as it looks."""
        if not self.lost.done() and supervised_steps(self.cgroups.job) - {self.frame.spec.id}:
            self._calm_at = time.monotonic() + CALM_SECONDS

    @property
    def status(self) -> Status:
        return self._phase.value[1]

    def sight(self) -> Sight:
        step = self._step.sight() if self._step else step_sight(self.frame.spec, "starting")
        ended = 0.0 if self._is_recorded else cpu_seconds_of_children()
        return super().sight()._replace(steps=(step,), ended_cpu_seconds=ended)

    def _tell(self, event: StepEvent) -> None:
        self._phase = STEP_TRANSITIONS.get((self._phase, event), self._phase)
        if self._phase in (StepPhase.RUNNING, StepPhase.DISMISSED):
            resolve(self._decided)

    async def work(self) -> None:
        async with owned_tasks() as tasks:
            grace = tasks.create_task(self._share_the_ending())
            if self.frame.kind is StepKind.CRUN:
                self._crun = Crun(self.worker, self.frame, self._request)
            job_refusal = await self._pass_the_gate()
            # Only now, since the Prolog may have changed the user's groups.
            self.frame, _, unknown = await look_user_up(self.worker, self.frame, self._dismissed)
            self.frame, self.cgroups = await take_what_the_job_gives(
                self.worker, self.frame, self.cgroups, self._given
            )
            own_refusal = self.frame.spec.refusal or unknown or self.no_socket or self.cgroups.refusal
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
            await self._record(context, recorder, result)
            self.cgroups.remove_own()
            context.ledger.close()
            await self.worker.ctld.settled()  # a drain comes before the release
            # A step that ends by itself on one of several nodes may run on elsewhere, and its job with it.
            if self.frame.spec.id == PRIMARY and (len(self.frame.nodes) <= 1 or self._request.ending.done()):
                await self._see_other_steps_out(grace)
            if self._given.provision.settings.job_report and self._step:
                time_limit, nodes = self._clock[0], self._peers.job_nodes
                await write_report(context, self.frame, self._step, result, time_limit, nodes)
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

    async def _run(self, context: Context, refusal: Result | None) -> Result:
        ending = self._request.ending
        async with AsyncExitStack() as stack:
            if self._crun:
                stack.push_async_callback(self._crun.close)
            preparation = Preparation(
                self.frame, self._given.provision.settings, self._crun, self.drain_if_sick
            )
            spec, streams, kind = await preparation.prepare(stack, context, refusal)
            self._relay = preparation.relay
            tree = Scope(context.reaper)
            step = Step(context, spec, self.cgroups.step or tree, self.cgroups.job or tree, self._request)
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
            stack.callback(self._warnings.stop)
            self._set_clock(step, time.time())
            result = await step.run(streams, kind)
        if self._crun and self._crun.link.given_up and result.status is Status.Completed:
            # Its tasks succeeded, but their output was never delivered.
            result = ending.result()._replace(status=ending.result().status or Status.Failed).judge(result)
        return result

    async def _record(self, context: Context, recorder: Recorder, result: Result) -> None:
        """Store the result, and tell the extern step of it."""
        spec = self.frame.spec
        usage, peak = (self._step.usage, self._step.peak) if self._step else (Usage(), None)
        cpu, elsewhere = usage.cpu_seconds, self._step.cpu_seconds_elsewhere if self._step else 0.0
        if cpu is None:  # craned makes no cpuacct cgroup where that is mounted apart from cpu
            cpu = cpu_seconds_of_children()
        usage = usage._replace(cpu_seconds=cpu + elsewhere)
        only_a_part = spec.id == PRIMARY and len(self.frame.nodes) > 1 and result.status is Status.Completed
        result = result._replace(reason=NOT_SEEN) if only_a_part else result
        recorder.finish(result, usage)
        self._is_recorded = True
        message = admission.Message(spec.id, result, usage.cpu_seconds, peak, cpu_seconds_elsewhere=elsewhere)
        message = message._replace(survivors=self._step.survivors if self._step else ())
        answer = await race(admission.send(spec.job.id, message), timeout=TELL_SECONDS)
        if message.survivors and not (answer and answer.takes_survivors):
            context.left_behind(await outlasting(message.survivors))

    def _grace_for_all(self) -> Ending | None:
        """Returns the step's ending if that is its whole job's, and the job's other steps have its grace too."""
        ending = self._request.ending.result() if self._request.ending.done() else None
        return ending if ending and self.frame.spec.id == PRIMARY and ending.takes_the_job else None

    async def _share_the_ending(self) -> None:
        """Pass a cancel or a time limit on to the job's other steps at once. Returns when they have had their grace."""
        await first(self._request.ending)
        if ending := self._grace_for_all():
            source = Source.JOB_OUT_OF_TIME if ending.is_time_limit else Source.JOB_CANCELLED
            await race(self._peers.end_other_steps(source), timeout=ending.grace)
        elif self.frame.spec.id == PRIMARY and self._request.ending.result().status is Status.Cancelled:
            # Before they hear only that their cruns have gone.
            await self._peers.end_other_steps(Source.JOB_OVER)

    async def _pass_a_bad_exit_on(self) -> None:
        await first(self._request.ending)
        if self._step and self._step.bad_exit:
            await self._peers.end_step(endings.source_for_bad_exit(self._step.bad_exit))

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
        spec, may_be_a_cancel = self.frame.spec, request.source == Source.NORMAL_COMPLETION
        if may_be_a_cancel and spec.kill_wait and spec.id != PRIMARY and self._phase is StepPhase.RUNNING:
            # Its crun has gone. If that was for a cancel of the job, we are about to hear so, and that decides.
            asyncio.get_running_loop().call_later(CALM_SECONDS, self._end, request.source)
        else:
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
            self._set_clock(self._step, self.frame.start_time)
        return {"ok": True}

    def _set_clock(self, step: Step, start: float) -> None:
        step.set_clock(start, *self._clock)
        self._warnings.set_clock(start, *self._clock)

    def warn(self, request: Any) -> Reply:
        if step := self._step if 0 < request.number < signal.NSIG else None:
            step.warn(Warn(request.number, 0, root_only=False))
        return {"ok": bool(step)}
