"""One step on this node: its tasks, side by side, and its clock."""

import asyncio
import math
import os
import time
from contextlib import suppress
from functools import partial
from signal import SIGKILL

from cgroup import CgroupError, Usage

from ..procs.launch import Launch
from ..procs.offload import first
from ..procs.reaper import send
from ..rules.outcome import Code, Ending, Result, Status, combine, failure
from ..rules.spec import TIME_LIMIT_GRACE_SECONDS, StepSpec, Warn
from ..store.ledger import Debt
from .context import Context
from .hooks import Runner
from .quarters import Quarters
from .stop import Stop
from .streams import Streams
from .task import Shared, Task

NEVER_SECONDS = 100 * 365 * 86400


def out_of_time(status: Status, first_signal: int) -> Ending:
    reason = "deadline reached" if status is Status.Deadline else "time limit reached"
    return Ending(status, first_signal, TIME_LIMIT_GRACE_SECONDS, reason)


class Step:
    def __init__(
        self, context: Context, spec: StepSpec, streams: Streams, quarters: Quarters, stop: Stop
    ) -> None:
        self._context, self._spec, self._streams, self._stop = context, spec, streams, stop
        self._quarters, self._user = quarters, quarters.user
        self._shared = Shared(context, spec, streams, Runner(context), stop.ending, stop.hurry)
        self._running: set[Task] = set()
        self._timers: list[asyncio.TimerHandle] = []
        self._results: list[Result] = []
        self.usage = Usage()
        self._debt = f"step-{spec.id}"
        if spec.epilogs:
            cgroup = self._user.group.paths if self._user.group else None
            debt = Debt(spec.epilogs, spec.env, spec.job.user, spec.cwd, spec.umask, cgroup, step_id=spec.id)
            context.ledger.try_put(self._debt, debt)

    def set_clock(self, limit_at: float | None, deadline: float | None) -> None:
        """End the step at the earlier of two times since the epoch; the deadline wins a tie."""
        self._stop_clock()
        end, status = math.inf if limit_at is None else limit_at, Status.ExceedTimeLimit
        if deadline is not None and deadline <= end:
            end, status = deadline, Status.Deadline
        left = end - time.time()
        if left < NEVER_SECONDS:
            later = asyncio.get_running_loop().call_later
            self._timers = [
                later(left - w.seconds, self._warn, w) for w in self._spec.warnings if w.seconds < left
            ]
            self._timers.append(later(left, self._stop.end, out_of_time(status, self._spec.stop_signal)))

    def _stop_clock(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _warn(self, warning: Warn) -> None:
        for task in self._running:
            task.signal(warning.number, root_only=warning.root_only)

    async def run(self) -> Result:
        """Returns when every task's epilogs have run and nothing of the step is left."""
        spec = self._spec
        self.set_clock(None if spec.time_limit is None else time.time() + spec.time_limit, spec.deadline)
        if not spec.argv and not spec.refusal:
            await first(self._stop.ending)
        try:
            await self._truncate_shared_files()
            running = []
            for task_id in sorted(spec.tasks):
                running.append(asyncio.create_task(self._run_task(task_id)))
                await asyncio.sleep(0)  # a wide step must not keep requests and signals waiting
            await asyncio.gather(*running)
            self.usage = self._user.usage()
        finally:  # the clock runs on: the door may still be waiting to deliver output
            self._context.left_behind(await self._user.destroy())
            self._context.ledger.drop(self._debt)
        return combine(self._results)

    async def _truncate_shared_files(self) -> None:
        if paths := [file.path for file in self._streams.to_truncate]:
            child = self._context.reaper.spawn(
                Launch(user=self._spec.job.user, action=partial(_truncate, paths))
            )
            await first(child.ended, self._stop.ending)
            send(child.live, SIGKILL)

    async def _run_task(self, task_id: int) -> None:
        refusal, container = self._spec.refusal, self._user
        try:
            if not refusal:
                container = self._quarters.leaf(task_id)
        except CgroupError as error:
            refusal = failure(Code.CGROUP, str(error))
        task = Task(self._shared, task_id, container)
        self._running.add(task)
        try:
            result = await (task.refuse(refusal) if refusal else task.run())
        except Exception as error:  # one task's misfortune must not cost the others their results
            result = failure(Code.SPAWN, f"task {task_id}: internal error: {error!r}")
            self._context.observer.notice(result.reason)
        self._running.remove(task)
        self._results.append(result)
        self._streams.finished(task_id, result)


def _truncate(paths: list[str]) -> None:
    for path in paths:
        with suppress(OSError):  # absent, a device, or forbidden: opening it will say what matters
            os.truncate(path, 0)
