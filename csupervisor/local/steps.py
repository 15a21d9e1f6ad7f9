"""One step of a local job: what crun does around it."""

import os
import time
from collections.abc import Callable
from functools import partial

from cgroup import CgroupError

from ..config.gres import Device
from ..engine.epilogs import CrunEpilog, JobHooks, StepEpilogs
from ..engine.owed import settle
from ..engine.step import Step
from ..engine.streams import Streams
from ..procs import users
from ..procs.ending import EndRequest
from ..procs.launch import File
from ..procs.offload import NoAnswer, compute
from ..procs.scopes import Scope
from ..procs.signals import PASSED_ON
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.hooks import GRACE_SECONDS
from ..rules.outcome import Code, Ending, Result, Status, failure, signal_name
from ..rules.spec import StepSpec, Warn
from . import plan
from .job import LocalJob
from .plan import Caller
from .request import Request

ECHO_SECONDS = 0.2  # one cancel can arrive twice: timeout(1) signals its child and then the group


class Cancellation(EndRequest):
    """The cancel of a job or step. The first signal asks; another kills without waiting."""

    def __init__(self, stop_signal: int, kill_wait: float | None) -> None:
        super().__init__()
        self._stop_signal, self._kill_wait = stop_signal, kill_wait
        self._cause = 0
        self._signalled_at = 0.0
        self.pass_on: Callable[[int], None] = lambda _: None  # to the user's program, once there is one

    def cancel(self, reason: str, *, with_kill_wait: bool = True) -> None:
        ending = Ending(Status.Cancelled, self._stop_signal, GRACE_SECONDS, reason)
        self.end(ending.after(self._kill_wait) if with_kill_wait else ending)

    def on_signal(self, number: int) -> None:
        if number in PASSED_ON:
            self.pass_on(number)
        elif not self.ending.done():
            self._cause, self._signalled_at = number, time.monotonic()
            self.cancel(f"cancelled by {signal_name(number)}")
        elif time.monotonic() - self._signalled_at > ECHO_SECONDS:
            self.hasten()

    def judge(self, result: Result | None) -> Result:
        """Given None, returns the result of having been ended before there was a task."""
        result = result or self.ending.result().judge(None)
        if self._cause and result.status is Status.Cancelled:
            return result._replace(exit_status=128 + self._cause)
        return result


class LocalStep:
    def __init__(
        self, local: LocalJob, request: Request, caller: Caller, console: Observer, stop: Cancellation
    ) -> None:
        self._local, self._request, self._caller, self._stop = local, request, caller, stop
        self._context = local.context_for(console, request.inherited)

    async def play(self, held: Request) -> Result:
        """`held` is the request that made the job."""
        local, request, context, stop = self._local, self._request, self._context, self._stop
        spec = plan.step(local.spec, next(local.step_ids), request, local.config, self._caller, held)
        streams, scope = plan.streams(spec, request, self._caller), local.scope.child(f"step_{spec.id}")
        prologs, epilogs = plan.crun_scripts(request, local.config)
        as_caller = request.env, spec.job.user, request.cwd, request.inherited.umask
        if refusal := self._write_down(StepEpilogs.of(context, spec, scope)):
            return refusal
        if failed := await JobHooks(prologs, *as_caller, step_id=spec.id).run(context, stop):
            return failed
        if stop.ending.done():
            return stop.judge(None)
        owed = CrunEpilog(epilogs, *as_caller, step_id=spec.id)
        try:
            result = self._write_down(owed) or await self._run(spec, scope, streams)
        finally:
            await settle(context, owed)
        return owed.failure if owed.failure and result.status is Status.Completed else result

    def _write_down(self, epilogs: StepEpilogs | CrunEpilog) -> Result | None:
        """A step whose epilogs cannot be written down is refused."""
        try:
            if epilogs.scripts:
                self._context.ledger.put(epilogs)
        except Problem as problem:
            self._context.observer.notice(str(problem))
            return failure(Code.PREPARATION, str(problem))
        return None

    async def _run(self, planned: StepSpec, scope: Scope, streams: Streams) -> Result:
        job, stop = self._local.job, self._stop
        refusal = await job.admit(stop.ending)
        if refusal or stop.ending.done():
            return refusal if refusal and (job.failure or not stop.ending.done()) else stop.judge(None)
        async with self._local.gpus.lend(self._request.gres, stop.ending, self._context.observer) as gpus:
            spec = await self._prepare(planned, scope, gpus)
            step = Step(self._context, spec, scope, self._local.scope, stop)
            result = await self._run_tasks(step, planned, streams)
            if not step.survivors:  # or it goes with the job, whose end judges them
                self._context.left_behind(await scope.destroy())
        return result

    async def _prepare(self, planned: StepSpec, scope: Scope, gpus: list[Device]) -> StepSpec:
        """Returns the step as it is after the Prolog, which may have changed its user's groups."""
        local, context, stop, user = self._local, self._context, self._stop, planned.job.user
        spec, refusal = planned, None
        try:
            if user.uid != os.geteuid():
                user = await compute(
                    context.reaper, partial(plan.job_user, user.name), users.SECONDS, stop.ending
                )
            scope.create()
            spec, denied = local.gpus.hold_to(gpus, spec, scope.group)
            self._context = context._replace(outside=context.outside.without(denied))
        except NoAnswer as error:
            refusal = failure(Code.PERMISSION_DENIED, f"cannot look {user.name} up: {error}")
        except CgroupError as error:
            refusal = failure(Code.CGROUP, str(error))
        refusal = stop.ending.result().judge(None) if stop.ending.done() else refusal
        return spec._replace(job=spec.job._replace(user=user), refusal=refusal).provided(local.job.provision)

    async def _run_tasks(self, step: Step, planned: StepSpec, streams: Streams) -> Result:
        local, context, stop, spec = self._local, self._context, self._stop, step.spec
        if spec.epilogs and (spec.env, spec.job) != (planned.env, planned.job):
            with context.ledger.if_possible():
                context.ledger.put(step.epilogs)
        if not local.began:  # this step is the whole job
            stdout = streams.planned(0)[1]
            local.began, local.output = time.monotonic(), stdout.path if isinstance(stdout, File) else ""
        step.set_clock(time.time(), spec.time_limit, None)
        stop.pass_on = lambda number: step.warn(Warn(number, 0, root_only=True))
        local.steps.add(step)
        try:
            result = stop.judge(await step.run(streams, plan.kind(planned, self._request)))
        finally:
            local.steps.remove(step)
        if step.peak:
            local.job.step_peaks.append(step.peak)
        return result
