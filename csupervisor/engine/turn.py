"""One script's turn in its list: as many runs as it takes to reach a conclusive one, and then its retries.

`rules.verdict` says where a run that was inconclusive is repeated.
"""

import asyncio
import errno
import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from signal import SIGTERM
from typing import NamedTuple

from ..procs import systemd
from ..procs.capture import Capture
from ..procs.ending import EndRequest
from ..procs.launch import Launch
from ..procs.offload import Cancel
from ..procs.scopes import Scope
from ..procs.waiting import Backoff, race
from ..rules.environment import fitted, outside_job
from ..rules.events import Activity
from ..rules.hooks import ROOT_HOOKS, RUNS_AGAIN, Header, Hook, Policy, Script, policy, retry_pause
from ..rules.outcome import (
    CANCELLED,
    OK,
    Code,
    Exited,
    NotStarted,
    Outcome,
    Result,
    Signalled,
    Stage,
    TimedOut,
    failure,
)
from ..rules.quotation import last_lines, quotation
from ..rules.verdict import Interference, Place, Verdict, beside_leftovers, consequences, judge, rerun, unread
from ..store.ledger import BeforeProlog, StartedProlog
from .owed import RunningHook
from .run import Run
from .scripts import HookList, PassedOver, Reader, Reading

RERUN_SECONDS = 5  # in which a rerun that is inconclusive too is repeated
# From exec: the script is being written, has been rewritten, has been removed or has been switched off.
SIGNS_OF_CHANGE = (errno.ETXTBSY, errno.ESTALE, errno.ENOENT, errno.EACCES)
NOT_FOUND = Exited(127)  # from a shell
MOST_VERSIONS = 20  # after so many, the file system's times are taken to mean nothing

Obey = Callable[[Script, Capture], Awaitable[None]]  # acts on the stdout of a script that has succeeded


class Failure(NamedTuple):
    """The first script of a list whose failure fails the task or job."""

    activity: Activity
    verdict: Verdict
    requeues: bool

    def result(self, job_id: int) -> Result:
        return failure(Code.REQUEUE if self.requeues else Code.PROLOG, self.activity.reason(job_id))


class Turn:
    def __init__(
        self,
        reader: Reader,
        script: Script,
        reading: Header | Outcome,
        hooks: HookList,
        request: EndRequest | None,
    ) -> None:
        self._reader, self._context, self._script, self._hooks = reader, reader.context, script, hooks
        self._reading, self._request = reading, request
        self._cancel: Cancel = request.ending if request else None
        self.rules = self._rules_of(reading) if isinstance(reading, Header) else unread(script, reading)
        self._too_big = False  # its environment, for exec
        self._retries = 0  # so far
        self._has_started = False
        self.was_changed = False
        self.drains: list[str] = []  # the reason, if it has drained the node
        self.run: Run | None = None  # the latest

    def _rules_of(self, header: Header) -> Policy:
        rules = policy(self._script, header)
        may_undo_nothing = rules.undoes and not self._hooks.prologs_noted  # and fail for that
        return rules._replace(fails=False, drains=False) if may_undo_nothing else rules

    @property
    def would_drain(self) -> bool:
        """Whether a failure of the present run would drain the node."""
        return self.rules.drains and self._retries == self.rules.retries

    def _activity(self) -> Activity:
        script, hooks = self._script, self._hooks
        activity = Activity(script.hook, script.path, hooks.user.name, hooks.step_id, hooks.task_id)
        activity.from_user = script.from_user
        activity.output_so_far = lambda: last_lines(self.run.capture.both) if self.run else []
        return activity

    def _end(self, activity: Activity, verdict: Verdict) -> None:
        if capture := self.run and self.run.capture:
            activity.output, activity.errors = last_lines(capture.both), last_lines(capture.errors)
            if verdict.failed:  # a task hook's stdout is the user's, so no reason or log gets it
                output = capture.output if activity.hook in ROOT_HOOKS else b""
                activity.quotation = quotation(capture.errors, output)
        activity.outcome, activity.over_limits = verdict.outcome, verdict.over_limits
        activity.end(verdict, failed=verdict.failed or verdict.outcome == CANCELLED)

    def _drain(self, activity: Activity) -> None:
        self.drains.append(reason := activity.reason(self._context.job_id))
        self._context.observer.drain(reason)

    def time_out(self) -> None:
        """Have its timeout come now, and drain at once: its processes may take 15 s more to end."""
        if self.run and not self.run.has_exited:
            self._end(activity := self._activity(), Verdict(TimedOut(self.rules.timeout)))
            self._drain(activity)
            self.run.time_out()

    async def take(self, obey: Obey | None) -> Failure | None:
        script, ledger = self._script, self._context.ledger
        note = StartedProlog(script.name)
        if is_noted := script.hook is Hook.PROLOG and self._hooks.prologs_noted and not ledger.has(note):
            ledger.drop(BeforeProlog())
            with ledger.if_possible():
                ledger.put(note)
                ledger.sync()
        while (ended := await self._try())[0].effect == RUNS_AGAIN:
            await race(asyncio.sleep(retry_pause(self._retries)), self._cancel)
            self._retries += 1
            if self._cancel and self._cancel.done():
                break
        if is_noted and not self._has_started:
            ledger.drop(note)
        activity, verdict = ended
        if activity.effect == RUNS_AGAIN:  # it was cancelled in the pause
            return None
        self.was_changed = verdict.interference is Interference.CHANGED
        effects = consequences(script, self.rules, verdict)
        if effects.drains and not (self.run and self.run.cut_short.done()):
            self._drain(activity)
        if verdict.outcome == OK and self.rules.directives and obey and self.run:
            await obey(script, self.run.capture)
        return Failure(activity, verdict, effects.requeues) if effects.fails else None

    async def _try(self) -> tuple[Activity, Verdict]:
        """Run it until a run is conclusive, or no other place is left. Returns the last run."""
        context, script, hooks, reruns = self._context, self._script, self._hooks, None
        place: Place | None = Place.JOB if hooks.scope and not self.rules.outside_job else Place.OUTSIDE
        if place is Place.OUTSIDE and hooks.task_id is not None:  # its task's cgroup is gone
            place = Place.SPARE_CGROUP
        while place:
            activity, usual = self._activity(), (place is Place.JOB and hooks.scope) or context.outside
            spare = context.outside.spare_cgroup(hooks.scope, context.left_behind)
            async with spare if place is Place.SPARE_CGROUP else nullcontext(usual) as scope:
                context.observer.began(activity)
                reading = self._reading
                verdict = await self._start(scope) if isinstance(reading, Header) else judge(reading)
            self._end(activity, verdict)
            if hooks.recovered and place is Place.JOB and verdict.interference is Interference.SWEEP:
                # As if recovery had come a moment later, and found the cgroup gone.
                place = Place.SPARE_CGROUP
            else:
                place = rerun(script, verdict, Place.OUTSIDE if self.run and self.run.carried else place)
            was_refused_forks = verdict.interference is Interference.PROCESSES
            if place and was_refused_forks and await context.outside.wait_for_processes():
                reruns = None  # others had taken them, so the time for reruns begins anew
            if reruns and reruns.left <= 0:
                place = None
            if verdict.failed:
                is_late = verdict.interference is Interference.SHUTDOWN
                has_retries = self._retries < self.rules.retries and not is_late
                effects = consequences(script, self.rules, verdict)
                activity.effect = RUNS_AGAIN if place or has_retries else effects.effect(script.hook)
            context.observer.ended(activity)
            if place:
                reruns = reruns or Backoff(RERUN_SECONDS, shortest=0.01, longest=2)
                await reruns.pause()
        return activity, verdict

    async def _start(self, scope: Scope) -> Verdict:
        """An epilog is owed even with its directory gone, its environment overfilled, or no room."""
        script, cwd, pauses = self._script, self._hooks.cwd, Backoff(shortest=0.05, longest=1)
        while not scope.lost:
            verdict = await self._run_when_closed(scope, cwd)
            suspect = verdict.failed and (self.rules.drains or verdict.outcome == Signalled(SIGTERM))
            if suspect and await systemd.is_shutting_down(self._context.reaper):
                verdict = verdict._replace(interference=Interference.SHUTDOWN)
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

    async def _run_when_closed(self, scope: Scope, cwd: str) -> Verdict:
        """An administrator may be at work on the script. One that is open for writing has its timeout to be closed."""
        script, cancel, versions = self._script, self._cancel, 0
        reading: Reading = self._reading
        patience = Backoff(script.timeout or math.inf, shortest=0.02, longest=0.5)
        while isinstance(reading, Header) and self._rules_of(reading) == self.rules:
            verdict = await self._run_once(scope, cwd, reading.version if versions < MOST_VERSIONS else None)
            if (outcome := verdict.outcome) == NOT_FOUND and await self._has_gone():
                break
            if not isinstance(outcome, NotStarted):
                self._has_started = True
                return verdict
            if outcome.stage is not Stage.EXEC or outcome.errno not in SIGNS_OF_CHANGE:
                return verdict
            if is_open := outcome.errno == errno.ETXTBSY and patience.left > 0:
                await race(patience.pause(), cancel)
            earlier = reading
            if not script.from_user:  # who could change it for ever
                reading = await self._reader.read(script, self._hooks, cancel, again=True)
            if cancel and cancel.done():
                return Verdict(CANCELLED)
            if (outcome.errno == errno.ESTALE or reading != earlier) and versions < MOST_VERSIONS:
                versions += 1
            elif not is_open:
                return verdict
        return Verdict(outcome, Interference.CHANGED)

    async def _has_gone(self) -> bool:
        """A script can be removed after its exec and before its interpreter has opened it."""
        if self._script.from_user:
            return False
        reading = await self._reader.read(self._script, self._hooks, self._cancel, again=True)
        return isinstance(reading, PassedOver)

    async def _run_once(self, scope: Scope, cwd: str, version: tuple[int, int] | None) -> Verdict:
        context, script, hooks = self._context, self._script, self._hooks

        def start(launch: Launch) -> Capture:
            env = hooks.variables(script) if hooks.variables else hooks.env
            counts_the_jobs = script.hook in ROOT_HOOKS or "CRANE_JOB_DEVICES" in env
            # An Epilog can be carried out of the job as it runs.
            if script.hook is Hook.EPILOG or (counts_the_jobs and scope.has_all_devices):
                env = outside_job(env)
            launch = launch._replace(argv=[script.path], env=fitted(env) if self._too_big else env)
            launch = launch._replace(version=version)
            keep = hooks.max_output if self.rules.directives else 0
            return Capture(context.reaper, launch, keep, hooks.spool)

        launch = Launch(user=hooks.user, cwd=cwd, inherited=context.inherited._replace(umask=hooks.umask))
        if hooks.task_id is None:  # it is outside the job, or may end up there
            launch = launch._replace(mark=context.reaper.marks.new(in_job=scope is not context.outside))
        with RunningHook.noted(context, launch.mark):
            self.run = Run(context, scope, launch, start, hooks.task_id is not None and scope is hooks.scope)
            return await self.run.wait(self.rules.timeout, self._request, is_epilog=not script.is_prolog)
