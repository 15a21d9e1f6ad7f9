"""One step on this node: its tasks, side by side, and its clock."""

import asyncio
import math
import os
import resource
import signal
import time
from contextlib import AsyncExitStack, closing, suppress
from functools import cache, partial

from cgroup import CgroupError, Usage

from ..procs.ending import EndRequest
from ..procs.launch import Launch
from ..procs.reaper import if_measurable
from ..procs.scopes import Scope
from ..procs.waiting import first
from ..rules.errors import Problem
from ..rules.hooks import GRACE_SECONDS
from ..rules.outcome import Code, Ending, Refusal, Result, Status, combine, failure
from ..rules.spec import TIME_LIMIT_GRACE_SECONDS, StepSpec, Warn
from ..rules.text import duration
from ..rules.usage import StepPeak
from .context import Context
from .epilogs import StepEpilogs
from .hooks import Runner
from .kinds import TaskKind
from .owed import settle
from .own_files import let_files_through
from .streams import Streams
from .survivors import Survivor, excused
from .task import StepResources, Task
from .watch import StepSight, step_sight

NEVER_SECONDS = 100 * 365 * 86400
SUSPENDED_SECONDS = 1  # between looks at a suspended step whose time is up


def time_limit_reached(first_signal: int, seconds: float) -> Ending:
    reason, figure = "time limit reached", duration(max(0, seconds))
    return Ending(Status.ExceedTimeLimit, first_signal, TIME_LIMIT_GRACE_SECONDS, reason, figure)


def after_bad_exit(result: Result, kill_wait: float | None) -> Ending:
    """Returns the ending of a step whose task has failed under CRANE_KILL_ON_BAD_EXIT."""
    ending = Ending(result.status, signal.SIGTERM, GRACE_SECONDS, result.reason, result=result)
    return ending.after(kill_wait)


def cpu_seconds_of_children() -> float:
    """Returns that of the processes which we have reaped."""
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    return reaped.ru_utime + reaped.ru_stime


class Step:
    def __init__(
        self, context: Context, spec: StepSpec, scope: Scope, job: Scope, request: EndRequest
    ) -> None:
        """`scope` is the step's own, which exists. The door writes `epilogs` down, and sets the clock."""
        self._context, self.spec, self._request = context, spec, request
        self._job, self._scope, self._user = job, scope, scope.child("user")
        self.epilogs = StepEpilogs.of(context, spec, scope)
        self._scope_of = cache(lambda task_id: self._user.child(f"task_{task_id}"))
        self._made: dict[int, Result | None] = {}  # by task, with why its cgroup could not be
        self._running: set[Task] = set()
        self._timers: list[asyncio.TimerHandle] = []
        self._results: list[Result] = []
        self.usage, self.cpu_seconds_elsewhere = Usage(), 0.0
        self.peak: StepPeak | None = None
        self.began = 0.0  # its launch, by the monotonic clock
        self.bad_exit: Result | None = None  # of the task here that has ended the step
        self.survivors: tuple[Survivor, ...] = ()  # that the door is to judge at the job's end

    def make_cgroups(self, task_id: int) -> Result | None:
        """Returns why a task cannot have its cgroup. A door that waits before the launch can make the first's."""
        try:
            if not self._made:
                self._user.create(self.spec.limits, shared=True)
                self._user.adopt_strays()
            if task_id not in self._made:
                self._scope_of(task_id).create(self.spec.tasks[task_id], leaf=True)
                self._made[task_id] = None
        except CgroupError as error:
            self._made[task_id] = failure(Code.CGROUP, str(error))
        return self._made[task_id]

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
            loop = asyncio.get_running_loop()
            self._timers[-1] = loop.call_later(SUSPENDED_SECONDS, self._time_is_up, ending)
        else:
            self._request.end(ending.after(self.spec.kill_wait))

    def sight(self) -> StepSight:
        state = "ending" if self._request.ending.done() else "running" if self._running else "starting"
        return step_sight(self.spec, state)

    def warn(self, warning: Warn) -> None:
        for task in self._running:
            task.signal(warning.number, root_only=warning.root_only)

    async def run(self, streams: Streams, kind: TaskKind) -> Result:
        """Returns when every task's epilogs have run and nothing of the step is left."""
        context, spec, request = self._context, self.spec, self._request
        began = self.began = time.monotonic()
        request.ending.add_done_callback(lambda _: self._scope.thaw())
        if not spec.argv and not spec.refusal:
            await first(request.ending)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._strike_epilogs_out)
            stack.push_async_callback(self.destroy)
            shut_out, notice = await let_files_through(context, spec, streams, request.ending)
            await self._truncate_shared_files(streams)
            refusal = spec.refusal or shut_out or await self._prepare(stack, kind)
            stack.enter_context(closing(self.epilogs.spool))
            kind = TaskKind() if refusal else kind  # it may not have been prepared
            resources = StepResources(
                Runner(context), spec, streams, request, kind, self.epilogs, set(), self._task_failed
            )
            tasks: list[Task] = []
            for task_id in sorted(spec.tasks):
                tasks.append(
                    task := Task(resources, task_id, self._scope_of(task_id), b"" if tasks else notice)
                )
                if spec.epilogs and not refusal:
                    with context.ledger.if_possible():
                        context.ledger.put(task.epilogs)
                    await context.reaper.turn()
            if spec.epilogs and not refusal:
                with context.ledger.if_possible():
                    context.ledger.sync()  # once for them all
            async with asyncio.TaskGroup() as group:
                for task in tasks:
                    group.create_task(self._run_task(resources, task, refusal))
                    await context.reaper.turn()
            self.usage, self.cpu_seconds_elsewhere = self._user.usage(), kind.cpu_seconds_elsewhere()
            largest = if_measurable(max(task.largest_process for task in tasks))
            self.peak = StepPeak(began, time.monotonic(), self.usage.peak_memory or 0, largest)
        return combine(self._results)

    async def _strike_epilogs_out(self) -> None:
        with suppress(Problem):  # a task's are still owed, and its result has said why
            await settle(self._context, self.epilogs)

    async def destroy(self) -> None:
        """Only now do survivors count against the node: a process of one task can be stuck on another's."""
        if not (left := await self._user.destroy()):
            return
        self.survivors = await excused(self._context.reaper, self._user, self._job)
        if self.survivors:
            line = f"step {self._context.job_id}.{self.spec.id} left behind: {left}"
            self._context.observer.notice(f"{line}; the job's own FUSE mount may be the cause")
        else:
            self._context.left_behind(left)

    async def _prepare(self, stack: AsyncExitStack, kind: TaskKind) -> Result | None:
        if no_cgroup := self.make_cgroups(min(self.spec.tasks)):
            return no_cgroup
        try:
            await kind.prepare(stack, self._context, self.spec, self._user, self._request)
        except Refusal as refusal:
            return refusal.result
        return None

    def _task_failed(self, task_id: int, result: Result) -> None:
        if (
            self.spec.env.get("CRANE_KILL_ON_BAD_EXIT") == "1"
            and self.spec.argv
            and not self._request.ending.done()
        ):
            self.bad_exit = result._replace(reason=f"task {task_id} failed: {result.reason}")
            self._request.end(after_bad_exit(self.bad_exit, self.spec.kill_wait))

    async def _truncate_shared_files(self, streams: Streams) -> None:
        if paths := [file.path for file in streams.to_truncate]:
            launch = Launch(user=self.spec.job.user, action=partial(_truncate, paths))
            await self._context.reaper.spawn(launch).end_within(None, self._request.ending)

    async def _run_task(self, resources: StepResources, task: Task, refusal: Result | None) -> None:
        self._running.add(task)
        try:
            refusal = refusal or self.make_cgroups(task.id)
            result = await (task.refuse(refusal) if refusal else task.run())
        except Exception as error:  # one task's misfortune must not cost the others their results
            result = failure(Code.SPAWN, f"task {task.id}: internal error: {error!r}")
            self._context.observer.notice(result.reason)
        self._context.ledger.drop(task.epilogs)  # if it was refused
        await resources.kind.task_ended(task.id, result)
        self._running.remove(task)
        self._results.append(result)
        resources.streams.finished(task.id, result)


def _truncate(paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):  # absent, a device, or forbidden: opening it will say what matters
            os.truncate(path, 0)
