"""Running a list of hook scripts.

A prolog list stops at its first failure, and a cancel stops it. An epilog list runs to its end, and
`rules.verdict` says where a run that was inconclusive is repeated.
"""

import asyncio
import errno
import os
import stat
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from signal import SIGTERM
from typing import NamedTuple

from ..procs import shutdown
from ..procs.capture import TAIL_BYTES, Capture
from ..procs.ending import EndRequest
from ..procs.launch import Launch
from ..procs.offload import call
from ..procs.scopes import Scope
from ..procs.spool import Spool
from ..procs.waiting import Backoff
from ..rules import text
from ..rules.environment import outside_job
from ..rules.events import Activity
from ..rules.header import MAX_HEADER_BYTES, parse_header
from ..rules.hooks import ROOT_HOOKS, TRAITS, Header, Hook, Policy, Script, misplaced, policy
from ..rules.outcome import OK, Code, NotStarted, Result, Signalled, Stage, TimedOut, failure
from ..rules.quotation import quotation
from ..rules.spec import User
from ..rules.verdict import Excuse, Place, Verdict, consequences, judge, rerun
from ..store.ledger import HookList
from .context import Context
from .run import Run, fitted, is_too_big

KEPT_LINES = 10
HEADER_SECONDS = 10
RERUN_SECONDS = 5  # in which a rerun that is inconclusive too is repeated
MOST_ANNEXES = 8  # at once, for a step


@dataclass
class Setting:
    """As whom and where scripts run. `scope` is None outside the job, and may change while a list runs."""

    user: User
    env: Callable[[Script], Mapping[str, str]]
    cwd: str = "/"
    umask: int = 0o022
    scope: Scope | None = None
    step: int | None = None
    task: int | None = None

    @classmethod
    def of(cls, hooks: HookList, scope: Scope | None) -> "Setting":
        return cls(hooks.user, lambda _: hooks.env, hooks.cwd, hooks.umask, scope, hooks.step_id)


class Reading(NamedTuple):
    """What to do with the stdout of a script that succeeds."""

    most_bytes: int
    spool: Spool
    obey: Callable[[Script, Capture], Awaitable[None]]


class Failure(NamedTuple):
    """The first script of a list whose failure fails the task or job."""

    activity: Activity
    verdict: Verdict

    def result(self, job_id: int) -> Result:
        return failure(Code.PROLOG, self.activity.reason(job_id))


def read_head(path: str) -> bytes:
    """A script's first bytes. One that cannot be read has no rules; running it tells what is wrong."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(MAX_HEADER_BYTES)
    except (OSError, ValueError):
        return b""


def _quotation(script: Script, capture: Capture) -> str:
    """A task hook's stdout is the user's, and may hold secrets that it exports, so no reason or log gets it."""
    output = capture.output_tail if script.hook in ROOT_HOOKS else b""
    return quotation(capture.error_tail, output, TAIL_BYTES)


class Runner:
    """Runs scripts for one step or job, reading each one's header once."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._headers: dict[Script, Header] = {}
        self._reading_header, self._annexes = asyncio.Lock(), asyncio.Semaphore(MOST_ANNEXES)
        self.running: dict[Run, tuple[Script, Policy]] = {}
        self.drains: dict[Script, str] = {}  # the reason of each script that has drained the node

    def time_out(self, run: Run) -> None:
        """Have a script's timeout come now, and drain at once: its processes may take 15 s more to end."""
        script, rules = self.running[run]
        activity = Activity(script.hook, script.path, user="")
        activity.quotation = _quotation(script, run.capture)
        activity.end(TimedOut(rules.timeout), failed=True)
        self._drain(script, activity)
        run.time_out()

    def _drain(self, script: Script, activity: Activity) -> None:
        self.drains[script] = activity.reason(self._context.job_id)
        self._context.observer.drain(self.drains[script])

    async def run(
        self,
        scripts: Sequence[Script],
        setting: Setting,
        request: EndRequest | None = None,
        reading: Reading | None = None,
    ) -> Failure | None:
        """Once `request` has an ending the caller must not go on, whatever this returns."""
        failed = None
        for script in scripts:
            rules = policy(script, await self._header(script, setting.user, request))
            async with self._context.reaper.hook_slots:
                await self._context.reaper.turn()
                if request and request.ending.done():
                    break
                this = await self._until_conclusive(
                    script, rules, setting, request, reading if rules.directives else None
                )
            failed = failed or this
            if failed and TRAITS[script.hook].is_prolog:
                break
        return failed

    async def _header(self, script: Script, user: User, request: EndRequest | None) -> Header:
        async with self._reading_header:
            if script not in self._headers:
                self._headers[script] = header = parse_header(await self._head(script, user, request))
                for number, fault in header.faults[:KEPT_LINES]:
                    self._context.observer.notice(f"{script.path}:{number}: #CHOOK {fault}; it is ignored")
                for fault in misplaced(script, header):
                    self._context.observer.notice(f"{script.path}: #CHOOK {fault}; it is ignored")
        return self._headers[script]

    async def _head(self, script: Script, user: User, request: EndRequest | None) -> bytes:
        if not script.from_user:
            return read_head(script.path)
        try:  # it is not ours to open
            reaper, cancel = self._context.reaper, request.ending if request else None
            return await call(
                reaper, lambda: read_head(script.path), Launch(user=user), HEADER_SECONDS, cancel
            )
        except OSError:
            return b""

    async def _until_conclusive(
        self,
        script: Script,
        rules: Policy,
        setting: Setting,
        request: EndRequest | None,
        reading: Reading | None,
    ) -> Failure | None:
        context = self._context
        place: Place | None = Place.JOB if setting.scope and not rules.outside_job else Place.OUTSIDE
        reruns: Backoff | None = None
        while place:
            activity = Activity(script.hook, script.path, setting.user.name, setting.step, setting.task)
            activity.from_user = script.from_user
            async with AsyncExitStack() as stack:
                scope = await self._enter(stack, place, setting)
                context.observer.began(activity)
                verdict, run = await self._start(script, rules, setting, scope, request, reading)
            if run:
                activity.output = text.lines(run.capture.tail, 300)[-KEPT_LINES:]
                activity.errors = text.lines(run.capture.error_tail, 300)[-KEPT_LINES:]
            if run and verdict.failed:
                activity.quotation = _quotation(script, run.capture)
            place = rerun(script, verdict, Place.OUTSIDE if run and run.carried else place)
            if reruns and reruns.left <= 0:
                place = None
            effects = consequences(script, rules, verdict)
            activity.outcome = verdict.outcome
            activity.end(verdict, failed=verdict.outcome != OK)
            if verdict.failed:
                activity.effect = "it runs again" if place else effects.effect(script.hook)
                activity.over_limits = verdict.over_limits
            context.observer.ended(activity)
            if place:
                reruns = reruns or Backoff(RERUN_SECONDS, shortest=0.01, longest=2)
                await reruns.pause()
        if effects.drains and not (run and run.cut_short.done()):
            self._drain(script, activity)
        if verdict.outcome == OK and reading and run:
            await reading.obey(script, run.capture)
        return Failure(activity, verdict) if effects.fails else None

    async def _enter(self, stack: AsyncExitStack, place: Place, setting: Setting) -> Scope:
        context = self._context
        if place is Place.ANNEX:
            await stack.enter_async_context(self._annexes)
            return await stack.enter_async_context(context.outside.annex(setting.scope, context.left_behind))
        return (place is Place.JOB and setting.scope) or context.outside

    async def _start(
        self,
        script: Script,
        rules: Policy,
        setting: Setting,
        scope: Scope,
        request: EndRequest | None,
        reading: Reading | None,
    ) -> tuple[Verdict, Run | None]:
        """An epilog is owed even with its directory gone, its environment overfilled, or no room."""
        context, cwd, too_big = self._context, setting.cwd, False

        def start(launch: Launch) -> Capture:
            env = setting.env(script)
            counts_the_jobs = script.hook in ROOT_HOOKS or "CRANE_JOB_DEVICES" in env
            # An Epilog can be carried out of the job as it runs.
            if script.hook is Hook.EPILOG or (counts_the_jobs and scope.has_all_devices):
                env = outside_job(env)
            launch = launch._replace(argv=[script.path], env=fitted(env) if too_big else env)
            return Capture(context.reaper, launch, *(reading[:2] if reading else ()))

        room = Backoff(shortest=0.05, longest=1)
        while not scope.lost:
            verdict, run = await self._once(script, rules, setting, cwd, scope, start, request)
            if TRAITS[script.hook].is_prolog:
                return verdict, run
            if verdict.excuse is Excuse.SHUTDOWN:
                context.observer.notice(f"{script.hook} {script.path}: {verdict}; it stays owed")
                shutdown.leave()
            if verdict.excuse is Excuse.DIRECTORY and cwd != "/":
                cwd = "/"
            elif is_too_big(verdict.outcome) and not too_big:
                too_big = True
            elif verdict.excuse is Excuse.NO_ROOM:
                if setting.task is not None:  # what the task left running may be what takes the room
                    await scope.empty()
                await room.pause()
            else:
                return verdict, run
        directory = scope.group.directory if scope.group else ""
        return judge(NotStarted(Stage.CGROUP, directory, errno.ENOENT), scope.strain()), None

    async def _once(
        self,
        script: Script,
        rules: Policy,
        setting: Setting,
        cwd: str,
        scope: Scope,
        start: Callable[[Launch], Capture],
        request: EndRequest | None,
    ) -> tuple[Verdict, Run]:
        context = self._context
        launch = Launch(user=setting.user, cwd=cwd, inherited=context.inherited._replace(umask=setting.umask))
        if setting.task is None:  # it is outside the job, or may end up there
            launch = launch._replace(mark=context.reaper.marks.new(in_job=scope is not context.outside))
        with context.ledger.running(launch.mark):
            self.running[run := Run(context, scope, launch, start)] = script, rules
            try:
                verdict = await run.wait(rules.timeout, request)
                if verdict.failed and (rules.drains or verdict.outcome == Signalled(SIGTERM)):
                    verdict = await self._excuse_a_shutdown(verdict)
                return verdict, run
            finally:
                del self.running[run]

    async def _excuse_a_shutdown(self, verdict: Verdict) -> Verdict:
        going_down = await shutdown.is_under_way(self._context.reaper)
        return verdict._replace(excuse=Excuse.SHUTDOWN) if going_down else verdict
