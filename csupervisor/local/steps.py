"""One step of a local job: what crun does around it."""

import time
from collections.abc import Callable

from cgroup import CgroupError

from ..engine.context import Context
from ..engine.hooks import Runner, Setting
from ..engine.kinds import Kind
from ..engine.step import Step, owed_by
from ..engine.streams import Streams
from ..procs.ending import EndRequest
from ..procs.scopes import Scope
from ..procs.signals import PASSED_ON
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.hooks import GRACE_SECONDS, Hook
from ..rules.outcome import Code, Ending, Result, Status, failure, signal_name
from ..rules.spec import StepSpec, Warn
from ..store.ledger import HookList, crun_key, step_key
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
        """With None, the result of having been ended before there was a task."""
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
    streams, runner = plan.streams(spec, request, caller), Runner(context)
    epilogs = plan.crun_scripts(Hook.CRUN_EPILOG, request, local.config)
    owed = HookList(
        epilogs, request.env, spec.job.user, request.cwd, request.inherited.umask, step_id=spec.id
    )
    if spec.epilogs and (
        refusal := _owe(context, step_key(spec.id), owed_by(context, spec, _scope(local, spec)))
    ):
        return refusal
    prologs = plan.crun_scripts(Hook.CRUN_PROLOG, request, local.config)
    if failed := await runner.run(prologs, Setting.of(owed, None), cancellation):
        return failed.result(context.job_id)
    if cancellation.ending.done():
        return cancellation.judge(None)
    try:
        refusal = _owe(context, crun_key(spec.id), owed) if epilogs else None
        result = refusal or await _run(local, context, spec, streams, plan.kind(spec, request), cancellation)
    finally:
        failed = await runner.run(epilogs, Setting.of(owed, None))
        context.ledger.drop(crun_key(spec.id))
    return failed.result(context.job_id) if failed and result.status is Status.Completed else result


def _scope(local: LocalJob, spec: StepSpec) -> Scope:
    return local.scope.child(f"step_{spec.id}")


def _owe(context: Context, key: str, hooks: HookList) -> Result | None:
    """A step whose epilogs cannot be written down is refused."""
    try:
        context.ledger.put(key, hooks)
    except Problem as problem:
        context.observer.notice(str(problem))
        return failure(Code.PREPARATION, str(problem))
    return None


async def _run(
    local: LocalJob,
    context: Context,
    spec: StepSpec,
    streams: Streams,
    kind: Kind,
    cancellation: Cancellation,
) -> Result:
    refusal, scope = await local.job.admit(cancellation.ending), _scope(local, spec)
    if cancellation.ending.done() and not local.job.failure:
        return cancellation.judge(None)
    if refusal:
        return refusal
    spec = spec.provided(local.job.provision)
    if spec.epilogs and local.job.provision.changes:
        context.ledger.try_put(step_key(spec.id), owed_by(context, spec, scope))
    try:
        scope.create()
    except CgroupError as error:
        spec = spec._replace(refusal=failure(Code.CGROUP, str(error)))
    step = Step(context, spec, scope, cancellation)
    cancellation.pass_on = lambda number: step.warn(Warn(number, 0, root_only=True))
    result = cancellation.judge(await step.run(streams, kind))
    if step.peak:
        local.job.step_peaks.append(step.peak)
    context.left_behind(await scope.destroy())
    return result
