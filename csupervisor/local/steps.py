"""One step of a local job: what crun does around it."""

import os
import time
from collections.abc import Callable

from cgroup import CgroupError

from ..engine.context import Context
from ..engine.epilogs import CrunEpilog, JobHooks, StepEpilogs
from ..engine.kinds import TaskKind
from ..engine.owed import settle
from ..engine.step import Step
from ..engine.streams import Streams
from ..procs import users
from ..procs.ending import EndRequest
from ..procs.offload import NoAnswer, compute
from ..procs.scopes import Scope
from ..procs.signals import PASSED_ON
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.hooks import GRACE_SECONDS, Hook
from ..rules.outcome import Code, Ending, Result, Status, failure, signal_name
from ..rules.spec import StepSpec, Warn
from . import plan
from .job import LocalJob
from .request import Request

ECHO_SECONDS = 0.2  # one cancel can arrive twice: timeout(1) signals its child and then the group


class Cancellation(EndRequest):
    """The cancel of a job or step. The first signal asks; another kills without waiting."""

    def __init__(self, stop_signal: int) -> None:
        super().__init__()
        self._stop_signal = stop_signal
        self._cause = 0
        self._signalled_at = 0.0
        self.pass_on: Callable[[int], None] = lambda _: None  # to the user's program, once there is one

    def cancel(self, reason: str) -> None:
        self.end(Ending(Status.Cancelled, self._stop_signal, GRACE_SECONDS, reason))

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


async def play_step(
    local: LocalJob,
    request: Request,
    caller: plan.Caller,
    console: Observer,
    cancellation: Cancellation,
    held: Request,
) -> Result:
    """`held` is the request that made the job."""
    context = local.context_for(console, request.inherited)
    spec = plan.step(local.spec, next(local.step_ids), request, local.config, caller, held)
    streams, scope = plan.streams(spec, request, caller), local.scope.child(f"step_{spec.id}")
    as_caller = request.env, spec.job.user, request.cwd, request.inherited.umask
    prologs, epilogs = (
        plan.crun_scripts(hook, request, local.config) for hook in (Hook.CRUN_PROLOG, Hook.CRUN_EPILOG)
    )
    owed = CrunEpilog(epilogs, *as_caller, step_id=spec.id)
    owed.ids = (spec.id,)
    if refusal := _write_down(context, StepEpilogs.of(context, spec, scope)):
        return refusal
    if failed := await JobHooks(prologs, *as_caller, step_id=spec.id).run(context, cancellation):
        return failed
    if cancellation.ending.done():
        return cancellation.judge(None)
    try:
        refusal, kind = _write_down(context, owed), plan.kind(spec, request)
        result = refusal or await _run(local, context, spec, scope, streams, kind, cancellation)
    finally:
        await settle(context, owed)
    return owed.failure if owed.failure and result.status is Status.Completed else result


def _write_down(context: Context, epilogs: StepEpilogs | CrunEpilog) -> Result | None:
    """A step whose epilogs cannot be written down is refused."""
    try:
        if epilogs.scripts:
            context.ledger.put(epilogs)
    except Problem as problem:
        context.observer.notice(str(problem))
        return failure(Code.PREPARATION, str(problem))
    return None


async def _run(
    local: LocalJob,
    context: Context,
    planned: StepSpec,
    scope: Scope,
    streams: Streams,
    kind: TaskKind,
    cancellation: Cancellation,
) -> Result:
    refusal = await local.job.admit(cancellation.ending)
    if cancellation.ending.done() and not local.job.failure:
        return cancellation.judge(None)
    if refusal:
        return refusal
    job, user = planned.job, planned.job.user
    try:
        if user.uid != os.geteuid():  # the Prolog may have changed their groups
            groups = await compute(
                context.reaper,
                lambda: os.getgrouplist(user.name, user.gid),
                users.SECONDS,
                cancellation.ending,
            )
            job = job._replace(user=user._replace(groups=tuple(dict.fromkeys([user.gid, *groups]))))
        scope.create()
    except NoAnswer as error:
        refusal = failure(Code.PERMISSION_DENIED, f"cannot look the groups of {user.name} up: {error}")
    except CgroupError as error:
        refusal = failure(Code.CGROUP, str(error))
    if cancellation.ending.done():
        refusal = cancellation.ending.result().judge(None)
    spec = planned.provided(local.job.provision)._replace(job=job, refusal=refusal)
    step = Step(context, spec, scope, cancellation)
    if spec.epilogs and (spec.env, job) != (planned.env, planned.job):
        with context.ledger.if_possible():
            context.ledger.put(step.epilogs)
    step.set_clock(time.time(), spec.time_limit, None)
    cancellation.pass_on = lambda number: step.warn(Warn(number, 0, root_only=True))
    result = cancellation.judge(await step.run(streams, kind))
    if step.peak:
        local.job.step_peaks.append(step.peak)
    context.left_behind(await scope.destroy())
    return result
