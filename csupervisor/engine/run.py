"""One run of one script, from its start to its verdict.

It is over when the script exits; what that started lives on unless it timed out or was cancelled.
"""

import asyncio
import math
import signal
import time
from collections.abc import Callable
from contextlib import suppress

import cgroup
from cgroup import CgroupError, LimitHits

from ..procs import marks, native
from ..procs.capture import Capture
from ..procs.ending import EndRequest, end
from ..procs.launch import Launch
from ..procs.lineage import Lineage
from ..procs.scopes import Scope
from ..procs.waiting import Backoff, first, resolve
from ..rules.hooks import GRACE_SECONDS
from ..rules.outcome import CANCELLED, Outcome, Signalled, TimedOut
from ..rules.verdict import Interference, Verdict, judge
from .context import Context

TICK_SECONDS = 0.5
CARRY_SECONDS = 5

# Adds the variables, which may be too large to hold while the script runs.
Start = Callable[[Launch], Capture]


class Run:
    def __init__(self, context: Context, scope: Scope, launch: Launch, start: Start, of_task: bool) -> None:
        """`of_task` says that the scope is a task's, whose survivors are judged once its step has been emptied."""
        self._context, self._scope, self._of_task = context, scope, of_task
        self._launch = scope.place(launch)
        self._lineage = Lineage(scope, self._launch)
        self.beside_leftovers = of_task and bool(self._lineage.earlier)
        self._before, self._hits_inside = scope.limit_hits(), LimitHits()
        self.capture = start(self._launch)
        self._child = self._lineage.child = self.capture.child
        self.cut_short: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.seconds_left = math.inf  # until its timeout
        self._stuck_in_its_directory = False  # as far as can be told

    @property
    def has_exited(self) -> bool:
        self._context.reaper.reap()
        return self._child.ended.done()

    def time_out(self) -> None:
        """Have its timeout come now."""
        resolve(self.cut_short)

    async def wait(self, timeout: float, request: EndRequest | None, *, is_epilog: bool) -> Verdict:
        try:
            outcome = await self._outcome(timeout, request, is_epilog)
        finally:
            self.capture.finish(self._scope.place(Launch(user=self._launch.user, mark=self._launch.mark)))
        if not judge(outcome).failed:
            return Verdict(outcome)
        hits = self._hits_inside if any(self._hits_inside) else self._scope.limit_hits().since(self._before)
        if (verdict := judge(outcome, hits)).interference or self._stuck_in_its_directory:
            return verdict._replace(interference=verdict.interference or Interference.DIRECTORY)
        return judge(outcome, hits, swept=await self._scope.is_swept(killed=outcome == Signalled(9)))

    async def _outcome(self, timeout: float, request: EndRequest | None, is_epilog: bool) -> Outcome:
        """A timeout counts only time in which the script could run: not frozen, and with us there to read it."""
        ended, cancel = self._child.ended, request.ending if request else None
        stops = [future for future in (ended, cancel, self.cut_short) if future]
        self.seconds_left = timeout or math.inf
        while self.seconds_left > 0 and not any(stop.done() for stop in stops):
            tick, began = min(self.seconds_left, TICK_SECONDS, timeout / 4), time.monotonic()
            await first(*stops, timeout=tick or None)
            if not (ended.done() or self._scope.frozen):
                self.seconds_left -= min(time.monotonic() - began, tick + TICK_SECONDS)
        self._context.reaper.reap()
        if ended.done() and not self.cut_short.done():
            return ended.result()
        self._stuck_in_its_directory = self._launch.cwd != "/" and native.is_before_exec(self._child.pid)
        self._scope.thaw()
        kill = self._scope.kill if is_epilog and self.beside_leftovers else None  # it may be stuck on one
        hurry, pids = request.hurry if request else None, self._lineage.pids
        survivors = await end(pids, signal.SIGTERM, GRACE_SECONDS, hurry=hurry, leader=ended, kill=kill)
        if not self._of_task:
            self._context.left_behind(marks.describe(survivors))
        return TimedOut(timeout) if self.seconds_left <= 0 or self.cut_short.done() else CANCELLED

    async def carry_out(self) -> None:
        """Move it, and all that it has started, out of the job."""
        inside, outside = self._scope, self._context.outside
        if inside is outside or not outside.home:
            return
        target = cgroup.reopen((cgroup.current() or outside.home).paths | outside.home.paths)
        self._lineage.leaving = True
        async for _ in Backoff(CARRY_SECONDS):
            entering = any(map(native.is_before_exec, self._child.live))  # it may not have joined the job yet
            if not (pids := self._lineage.in_cgroup() & inside.pids()) and not entering:
                break
            for pid in pids:
                with suppress(CgroupError):  # it has exited
                    target.adopt(pid)
        if not self._child.ended.done():
            self._hits_inside, self._before = inside.limit_hits().since(self._before), outside.limit_hits()
            inside.forget(self._launch.mark)
            self._scope = self._lineage.scope = outside

    @property
    def carried(self) -> bool:
        """Whether it has been outside for its whole life, or since before any limit got in its way."""
        return self._scope is self._context.outside and not any(self._hits_inside)
