"""Running a list of hook scripts.

A prolog list stops at its first failure, and a cancel stops it. An epilog list runs to its end, and
`rules.verdict` says where a run that was inconclusive is repeated.
"""

import errno
import os
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from signal import SIGTERM
from typing import NamedTuple

from ..procs import systemd
from ..procs.capture import Capture
from ..procs.ending import EndRequest
from ..procs.launch import Launch
from ..procs.offload import NoAnswer, compute
from ..procs.scopes import Scope
from ..procs.waiting import Backoff
from ..rules.environment import fitted, outside_job
from ..rules.events import Activity
from ..rules.hooks import ROOT_HOOKS, Header, Hook, Script, policy
from ..rules.outcome import OK, Code, NotStarted, Outcome, Result, Signalled, Stage, TimedOut, failure
from ..rules.quotation import last_lines, quotation
from ..rules.verdict import Interference, Place, Verdict, beside_leftovers, consequences, judge, rerun, unread
from .context import Context
from .owed import RunningHook
from .run import Run
from .scripts import HookList, Reader

RERUN_SECONDS = 5  # in which a rerun that is inconclusive too is repeated

Obey = Callable[[Script, Capture], Awaitable[None]]  # acts on the stdout of a script that has succeeded


class Failure(NamedTuple):
    """The first script of a list whose failure fails the task or job."""

    activity: Activity
    verdict: Verdict

    def result(self, job_id: int) -> Result:
        return failure(Code.PROLOG, self.activity.reason(job_id))


class Runner:
    """Runs scripts for one step or job."""

    def __init__(self, context: Context) -> None:
        self.context, self.reader = context, Reader(context)
        self.latest: Turn | None = None
        self.drains: list[str] = []  # the reason of each script that has drained the node

    async def run(self, hooks: HookList, request: EndRequest | None, obey: Obey | None) -> Failure | None:
        """Once `request` has an ending the caller must not go on, whatever this returns."""
        failed, reaper = None, self.context.reaper
        for script in hooks.scripts:
            header = await self.reader.header(script, hooks, request.ending if request else None)
            async with reaper.hook_slots:
                await reaper.turn_to_fork()
                if request and request.ending.done():
                    break
                turn = self.latest = Turn(self, script, header, hooks)
                this = await turn.take(request, obey)
            if (failed := failed or this) and script.is_prolog:
                break
        return failed


class Turn:
    """One script's turn in its list: as many runs as it takes to reach a conclusive one."""

    def __init__(self, runner: Runner, script: Script, header: Header | Outcome, hooks: HookList) -> None:
        self._runner, self._context, self._script, self._hooks = runner, runner.context, script, hooks
        self._unread = None if isinstance(header, Header) else header
        self.rules = policy(script, header) if isinstance(header, Header) else unread(script, header)
        self._too_big = False  # its environment, for exec
        self.run: Run | None = None  # the latest

    def _activity(self) -> Activity:
        script, hooks = self._script, self._hooks
        activity = Activity(script.hook, script.path, hooks.user.name, hooks.step_id, hooks.task_id)
        activity.from_user = script.from_user
        return activity

    def _end(self, activity: Activity, verdict: Verdict) -> None:
        if capture := self.run and self.run.capture:
            activity.output, activity.errors = last_lines(capture.both), last_lines(capture.errors)
            if verdict.failed:  # a task hook's stdout is the user's, so no reason or log gets it
                output = capture.output if activity.hook in ROOT_HOOKS else b""
                activity.quotation = quotation(capture.errors, output)
        activity.outcome, activity.over_limits = verdict.outcome, verdict.over_limits
        activity.end(verdict, failed=verdict.outcome != OK)

    def _drain(self, activity: Activity) -> None:
        self._runner.drains.append(reason := activity.reason(self._context.job_id))
        self._context.observer.drain(reason)

    def time_out(self) -> None:
        """Have its timeout come now, and drain at once: its processes may take 15 s more to end."""
        if self.run and not self.run.has_exited:
            self._end(activity := self._activity(), Verdict(TimedOut(self.rules.timeout)))
            self._drain(activity)
            self.run.time_out()

    async def take(self, request: EndRequest | None, obey: Obey | None) -> Failure | None:
        context, script, hooks, reruns = self._context, self._script, self._hooks, None
        place: Place | None = Place.JOB if hooks.scope and not self.rules.outside_job else Place.OUTSIDE
        if place is Place.OUTSIDE and hooks.task_id is not None:  # its task's cgroup is gone
            place = Place.SPARE_CGROUP
        while place:
            activity, usual = self._activity(), (place is Place.JOB and hooks.scope) or context.outside
            spare = context.outside.spare_cgroup(hooks.scope, context.left_behind)
            async with spare if place is Place.SPARE_CGROUP else nullcontext(usual) as scope:
                context.observer.began(activity)
                verdict = judge(self._unread) if self._unread else await self._start(scope, request)
            self._end(activity, verdict)
            place = rerun(script, verdict, Place.OUTSIDE if self.run and self.run.carried else place)
            was_refused_forks = verdict.interference is Interference.PROCESSES
            if place and was_refused_forks and await context.outside.wait_for_processes():
                reruns = None  # others had taken them, so the time for reruns begins anew
            if reruns and reruns.left <= 0:
                place = None
            effects = consequences(script, self.rules, verdict)
            if verdict.failed:
                activity.effect = "it runs again" if place else effects.effect(script.hook)
            context.observer.ended(activity)
            if place:
                reruns = reruns or Backoff(RERUN_SECONDS, shortest=0.01, longest=2)
                await reruns.pause()
        if effects.drains and not (self.run and self.run.cut_short.done()):
            self._drain(activity)
        if verdict.outcome == OK and self.rules.directives and obey and self.run:
            await obey(script, self.run.capture)
        return Failure(activity, verdict) if effects.fails else None

    async def _start(self, scope: Scope, request: EndRequest | None) -> Verdict:
        """An epilog is owed even with its directory gone, its environment overfilled, or no room."""
        script, cwd, pauses = self._script, self._hooks.cwd, Backoff(shortest=0.05, longest=1)
        while not scope.lost:
            verdict = await self._look_for_a_cause(await self._run_once(scope, cwd, request))
            if script.is_prolog:
                return verdict
            if verdict.interference is Interference.SHUTDOWN:
                self._context.observer.notice(f"{script.hook} {script.path}: {verdict}; it stays owed")
                systemd.leave()
            if verdict.interference is Interference.DIRECTORY and cwd != "/":
                cwd = "/"
            elif verdict.outcome == NotStarted(Stage.EXEC, script.path, errno.E2BIG) and not self._too_big:
                self._too_big = True
            elif verdict.interference is Interference.NO_ROOM:
                await self._hooks.wait_for_room(pauses)
            elif verdict.failed and self.run and self.run.beside_leftovers:
                await scope.empty()
                return beside_leftovers(self.rules, verdict)
            else:
                return verdict
        self.run = None
        return judge(NotStarted(Stage.CGROUP, scope.group.directory if scope.group else "", errno.ENOENT))

    async def _run_once(self, scope: Scope, cwd: str, request: EndRequest | None) -> Verdict:
        context, script, hooks = self._context, self._script, self._hooks

        def start(launch: Launch) -> Capture:
            env = hooks.variables(script) if hooks.variables else hooks.env
            counts_the_jobs = script.hook in ROOT_HOOKS or "CRANE_JOB_DEVICES" in env
            # An Epilog can be carried out of the job as it runs.
            if script.hook is Hook.EPILOG or (counts_the_jobs and scope.has_all_devices):
                env = outside_job(env)
            launch = launch._replace(argv=[script.path], env=fitted(env) if self._too_big else env)
            keep = hooks.max_output if self.rules.directives else 0
            return Capture(context.reaper, launch, keep, hooks.spool)

        launch = Launch(user=hooks.user, cwd=cwd, inherited=context.inherited._replace(umask=hooks.umask))
        if hooks.task_id is None:  # it is outside the job, or may end up there
            launch = launch._replace(mark=context.reaper.marks.new(in_job=scope is not context.outside))
        with RunningHook.noted(context, launch.mark):
            self.run = Run(context, scope, launch, start, hooks.task_id is not None and scope is hooks.scope)
            return await self.run.wait(self.rules.timeout, request, is_epilog=not script.is_prolog)

    async def _look_for_a_cause(self, verdict: Verdict) -> Verdict:
        """A script that has been removed is no evidence against the node, and neither is a shutdown."""
        reaper, path = self._context.reaper, self._script.path
        if self._script.may_go and verdict.outcome == NotStarted(Stage.EXEC, path, errno.ENOENT):
            with suppress(NoAnswer):  # exec says the same of a missing interpreter
                if not await compute(reaper, lambda: os.path.lexists(path), self.rules.timeout or None):
                    return verdict._replace(interference=Interference.REMOVED)
        suspect = verdict.failed and (self.rules.drains or verdict.outcome == Signalled(SIGTERM))
        if suspect and await systemd.is_shutting_down(reaper):
            return verdict._replace(interference=Interference.SHUTDOWN)
        return verdict
