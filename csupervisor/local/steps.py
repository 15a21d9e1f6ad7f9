"""One step of a local job: what crun does around it."""

import time

from cgroup import CgroupError

from ..engine.debts import pay, setting_for
from ..engine.hooks import Runner
from ..engine.quarters import Quarters
from ..engine.step import Step
from ..engine.stop import Stop
from ..procs.offload import first
from ..rules.events import Observer
from ..rules.hooks import GRACE_SECONDS, Hook
from ..rules.outcome import Code, Ending, Result, Signalled, Status, failure
from ..store.ledger import Debt
from . import plan
from .job import LocalJob
from .request import Request

ECHO_SECONDS = 0.2  # one cancel can arrive twice: timeout(1) signals its child and then the group


class Cancellation(Stop):
    """The cancel of a job or step. The first signal asks; another kills without waiting."""

    def __init__(self, stop_signal: int) -> None:
        super().__init__()
        self._stop_signal = stop_signal
        self._cause = 0
        self._signalled_at = 0.0

    def cancel(self, reason: str) -> None:
        self.end(Ending(Status.Cancelled, self._stop_signal, GRACE_SECONDS, reason))

    def on_signal(self, number: int) -> None:
        if not self.ending.done():
            self._cause, self._signalled_at = number, time.monotonic()
            self.cancel(str(Signalled(number)).replace("killed", "cancelled"))
        elif time.monotonic() - self._signalled_at > ECHO_SECONDS:
            self.hasten()

    def judge(self, result: Result | None) -> Result:
        """With None, the result of having been ended before there was a task."""
        result = result or self.ending.result().judge(None)
        if self._cause and result.status is Status.Cancelled:
            return result._replace(exit_status=128 + self._cause)
        return result


async def play_step(
    job: LocalJob,
    request: Request,
    caller: plan.Caller,
    console: Observer,
    stop: Cancellation,
    job_time: int | None,
) -> Result:
    context = job.context_for(console)
    spec = plan.step(job.spec, next(job.step_ids), request, job.config, caller, job_time)
    streams = plan.streams(spec, request, caller)
    epilogs = plan.crun_scripts(Hook.CRUN_EPILOG, request, job.config)
    debt = Debt(epilogs, request.env, job.spec.user, request.cwd, request.umask, step_id=spec.id)
    prologs = plan.crun_scripts(Hook.CRUN_PROLOG, request, job.config)
    failed = await Runner(context).run(
        prologs, setting_for(debt, None), lambda _: request.env, cancel=stop.ending
    )
    if failed:
        return failed.result(job.spec.id)
    if stop.ending.done():
        return stop.judge(None)

    key = f"crun-{spec.id}"
    if epilogs:
        context.ledger.try_put(key, debt)
    try:
        await first(ready := job.prepare_node(), stop.ending)
        if ready.done() or job.ending.done():  # a job's Prolog is stopped before any epilog starts
            await ready
        if job.failure or stop.ending.done():
            result = job.failure or stop.judge(None)
        else:
            container = job.container.child(f"step_{spec.id}")
            try:
                container.create()
            except CgroupError as error:
                spec = spec._replace(refusal=failure(Code.CGROUP, str(error)))
            result = stop.judge(await Step(context, spec, streams, Quarters(spec, container), stop).run())
            context.left_behind(await container.destroy())
            if result.status is Status.ExceedTimeLimit:
                console.notice(f"step {job.spec.id}.{spec.id}: {stop.ending.result().reason}")
    finally:
        failed = await pay(context, job.state, key, debt, None)
    if failed and result.status is Status.Completed:
        return failed.result(job.spec.id)
    return result
