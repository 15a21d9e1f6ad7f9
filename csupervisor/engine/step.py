"""One step on this node: its tasks, side by side, and its clock."""

import asyncio
import math
import os
import time
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from signal import SIGKILL

from cgroup import CgroupError, Usage

from ..procs.ending import EndRequest, send
from ..procs.launch import Launch
from ..procs.scopes import Scope
from ..procs.spool import Spool
from ..procs.waiting import first
from ..rules.outcome import Code, Ending, Refusal, Result, Status, combine, failure
from ..rules.spec import TIME_LIMIT_GRACE_SECONDS, StepSpec, Warn
from ..rules.text import duration
from ..rules.usage import StepPeak
from ..store.ledger import HookList, step_key
from .context import Context
from .hooks import Runner
from .kinds import Kind
from .streams import Streams
from .task import Shared, Task

NEVER_SECONDS = 100 * 365 * 86400
SUSPENDED_SECONDS = 1  # between looks at a suspended step whose time is up


def time_limit_reached(first_signal: int, seconds: float) -> Ending:
    reason, figure = "time limit reached", duration(max(0, seconds))
    return Ending(Status.ExceedTimeLimit, first_signal, TIME_LIMIT_GRACE_SECONDS, reason, figure)


def owed_by(context: Context, spec: StepSpec, step: Scope) -> HookList:
    """The step's task epilogs, for its ledger."""
    group = step.child("user").group
    paths, umask = group.paths if group else None, context.inherited.umask
    return HookList(spec.epilogs, spec.env, spec.job.user, spec.cwd, umask, paths, step_id=spec.id)


class Step:
    def __init__(self, context: Context, spec: StepSpec, scope: Scope, request: EndRequest) -> None:
        """`scope` is the step's own, which exists. `spec` may be replaced until `run`."""
        self._context, self.spec, self._request = context, spec, request
        self._scope, self._user = scope, scope.child("user")
        self._leaves: dict[int, Scope | CgroupError] = {}
        self._running: set[Task] = set()
        self._timers: list[asyncio.TimerHandle] = []
        self._results: list[Result] = []
        self.usage = Usage()
        self.peak: StepPeak | None = None

    def leaf(self, task_id: int) -> Scope | CgroupError:
        """A door that waits before the launch can ask for the first, so that its task starts sooner."""
        try:
            if not self._leaves:
                self._user.create(self.spec.limits, shared=True)
                self._user.claim_strays()
            if task_id not in self._leaves:
                (leaf := self._user.child(f"task_{task_id}")).create(self.spec.tasks[task_id], leaf=True)
                self._leaves[task_id] = leaf
        except CgroupError as error:
            self._leaves[task_id] = error
        return self._leaves[task_id]

    def set_clock(self, start: float, limit: float | None, deadline: float | None) -> None:
        """End the step `limit` seconds after `start`, or at the deadline, which wins a tie."""
        while self._timers:
            self._timers.pop().cancel()
        spec, end = self.spec, math.inf if limit is None else start + limit
        ending = time_limit_reached(spec.stop_signal, limit or 0)
        if deadline is not None and deadline <= end:
            end, when = deadline, time.strftime("%F %T", time.localtime(max(0, min(deadline, 2**37))))
            ending = ending._replace(status=Status.Deadline, reason="deadline reached", figure=when)
        if (left := end - time.time()) < NEVER_SECONDS:
            later = asyncio.get_running_loop().call_later
            self._timers = [later(left - w.seconds, self.warn, w) for w in spec.warnings if w.seconds < left]
            self._timers.append(later(left, self._time_is_up, ending))

    def _time_is_up(self, ending: Ending) -> None:
        if self.spec.suspendable and self._scope.frozen:
            self._timers[-1] = asyncio.get_running_loop().call_later(
                SUSPENDED_SECONDS, self._time_is_up, ending
            )
        else:
            self._request.end(ending)

    def warn(self, warning: Warn) -> None:
        for task in self._running:
            task.signal(warning.number, root_only=warning.root_only)

    async def run(self, streams: Streams, kind: Kind | None = None) -> Result:
        """Returns when every task's epilogs have run and nothing of the step is left."""
        context, spec, request, kind = self._context, self.spec, self._request, kind or Kind()
        began = time.monotonic()
        # The clock runs on afterwards: the door may still be waiting to deliver output.
        self.set_clock(time.time(), spec.time_limit, spec.deadline)
        request.ending.add_done_callback(lambda _: self._scope.thaw())
        if not spec.argv and not spec.refusal:
            await first(request.ending)
        async with AsyncExitStack() as stack:
            stack.callback(context.ledger.drop, step_key(spec.id))
            stack.push_async_callback(self.destroy)
            await self._truncate_shared_files(streams)
            refusal = spec.refusal or await self._prepare(stack, kind)
            shared = Shared(context, spec, streams, Runner(context), request, kind, Spool(), set())
            stack.enter_context(closing(shared.spool))
            async with asyncio.TaskGroup() as tasks:
                for task_id in sorted(spec.tasks):
                    tasks.create_task(self._run_task(shared, task_id, refusal))
                    await context.reaper.turn()
            self.usage = self._user.usage()
            self.peak = StepPeak(began, time.monotonic(), self.usage.peak_memory or 0)
        return combine(self._results)

    async def destroy(self) -> None:
        self._context.left_behind(await self._user.destroy())

    async def _prepare(self, stack: AsyncExitStack, kind: Kind) -> Result | None:
        if isinstance(error := self.leaf(min(self.spec.tasks)), CgroupError):
            return failure(Code.CGROUP, str(error))
        try:
            await kind.prepare(stack, self._context, self.spec, self._user, self._request)
        except Refusal as refusal:
            return refusal.result
        return None

    async def _truncate_shared_files(self, streams: Streams) -> None:
        if paths := [file.path for file in streams.to_truncate]:
            child = self._context.reaper.spawn(
                Launch(user=self.spec.job.user, action=partial(_truncate, paths))
            )
            await first(child.ended, self._request.ending)
            send(child.live, SIGKILL)

    async def _run_task(self, shared: Shared, task_id: int, refusal: Result | None) -> None:
        scope = self._user if refusal else self.leaf(task_id)
        if isinstance(scope, CgroupError):
            refusal, scope = failure(Code.CGROUP, str(scope)), self._user
        self._running.add(task := Task(shared, task_id, scope))
        try:
            result = await (task.refuse(refusal) if refusal else task.run())
        except Exception as error:  # one task's misfortune must not cost the others their results
            result = failure(Code.SPAWN, f"task {task_id}: internal error: {error!r}")
            self._context.observer.notice(result.reason)
        await shared.kind.task_ended(task_id, result)
        self._running.remove(task)
        self._results.append(result)
        shared.streams.finished(task_id, result)


def _truncate(paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):  # absent, a device, or forbidden: opening it will say what matters
            os.truncate(path, 0)
