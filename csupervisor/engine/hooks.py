"""Running a list of hook scripts.

A prolog list stops at its first failure, and a cancel stops it. An epilog list runs to its end, and
`rules.verdict` says where a run that was inconclusive is repeated. Scripts may be on a file system that does
not answer, so only a child ever looks at one.
"""

import asyncio
import errno
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, field
from signal import SIGTERM
from typing import NamedTuple, TypeVar

from ..config import companions
from ..config.companions import read_head
from ..procs import systemd
from ..procs.capture import Capture
from ..procs.ending import EndRequest
from ..procs.launch import Launch
from ..procs.offload import Cancel, NoAnswer, call, compute
from ..procs.scopes import Scope
from ..procs.spool import Spool
from ..procs.waiting import Backoff
from ..rules.environment import fitted, outside_job
from ..rules.events import Activity
from ..rules.header import parse_header
from ..rules.hooks import (
    DEFAULT_MAX_OUTPUT,
    ROOT_HOOKS,
    TRAITS,
    Header,
    Hook,
    Policy,
    Script,
    misplaced,
    policy,
)
from ..rules.outcome import (
    OK,
    Cancelled,
    Code,
    NotStarted,
    Outcome,
    Result,
    Signalled,
    Stage,
    TimedOut,
    failure,
)
from ..rules.quotation import KEPT_LINES, last_lines, quotation
from ..rules.spec import User
from ..rules.verdict import Interference, Place, Verdict, beside_leftovers, consequences, judge, rerun, unread
from .context import Context
from .owed import RunningHook
from .run import Run

RERUN_SECONDS = 5  # in which a rerun that is inconclusive too is repeated
NO_ROOM = NotStarted(Stage.FORK, "", errno.EAGAIN)

T = TypeVar("T")
Obey = Callable[[Script, Capture], Awaitable[None]]  # acts on the stdout of a script that has succeeded


@dataclass
class HookList:
    """A hook's scripts, and as whom and where they run."""

    scripts: tuple[Script, ...]
    env: Mapping[str, str]
    user: User
    cwd: str = "/"
    umask: int = 0o022
    cgroup: dict[str, str] | None = None  # that of `scope`; for a step, the parent of its tasks'
    serial: bool = False
    step_id: int | None = None
    holds_node: bool = False  # the next job's Prolog waits for it
    config_path: str = ""  # beside which a companion's directory is
    job_uid: int | None = None  # for node hooks, which are told of the user's other jobs
    max_output: int = DEFAULT_MAX_OUTPUT
    _: KW_ONLY
    scope: Scope | None = None  # None is outside the job; it may become that while the list runs
    task_id: int | None = None
    spool: Spool = field(default_factory=Spool)  # for the stdout of scripts that give directives
    variables: Callable[[Script], Mapping[str, str]] | None = None  # in place of `env`


class Failure(NamedTuple):
    """The first script of a list whose failure fails the task or job."""

    activity: Activity
    verdict: Verdict

    def result(self, job_id: int) -> Result:
        return failure(Code.PROLOG, self.activity.reason(job_id))


def _quote(activity: Activity, capture: Capture) -> None:
    """A task hook's stdout is the user's, so no reason or log gets it."""
    activity.quotation = quotation(capture.errors, capture.output if activity.hook in ROOT_HOOKS else b"")


class Runner:
    """Runs scripts for one step or job, reading each one's header once."""

    def __init__(self, context: Context) -> None:
        self._context, self._reading = context, asyncio.Lock()
        self._headers: dict[Script, Header | Outcome] = {}  # or why it could not be read
        self.running: dict[Run, tuple[Script, Policy]] = {}
        self.drains: list[str] = []  # the reason of each script that has drained the node

    def time_out(self, run: Run) -> None:
        """Have a script's timeout come now, and drain at once: its processes may take 15 s more to end."""
        script, rules = self.running[run]
        activity = Activity(script.hook, script.path, user="")
        _quote(activity, run.capture)
        activity.end(TimedOut(rules.timeout), failed=True)
        self._drain(activity)
        run.time_out()

    def _drain(self, activity: Activity) -> None:
        self.drains.append(reason := activity.reason(self._context.job_id))
        self._context.observer.drain(reason)

    async def listed(self, hooks: HookList, cancel: Cancel) -> tuple[Script, ...]:
        """Returns the scripts with what its directory holds now in place of a companion."""
        companion = next(filter(companions.is_companion, hooks.scripts), None)
        if not companion:
            return hooks.scripts
        directory = companion._replace(path=companions.directory(companion.hook, hooks.config_path))
        reaper, seconds = self._context.reaper, companion.timeout or None
        found = await self._look(
            directory,
            hooks,
            lambda: compute(
                reaper, lambda: companions.expanded(hooks.scripts, hooks.config_path), seconds, cancel
            ),
        )
        if isinstance(found, tuple):
            return found
        self._headers[directory] = found  # it then fails by name
        return tuple(directory if script is companion else script for script in hooks.scripts)

    async def _look(self, script: Script, hooks: HookList, ask: Callable[[], Awaitable[T]]) -> T | Outcome:
        """Returns a child's answer about a script, or why it gave none. An epilog waits for room for that child."""
        room = Backoff(shortest=0.05, longest=1)
        while True:
            try:
                return await ask()
            except NoAnswer as error:
                if isinstance(error.outcome, TimedOut | Cancelled):
                    return error.outcome
                outcome = error.outcome if isinstance(error.outcome, NotStarted) else NO_ROOM
            if TRAITS[script.hook].is_prolog or judge(outcome).interference is not Interference.NO_ROOM:
                return outcome
            await self._make_room(hooks, hooks.scope, room)

    async def _make_room(self, hooks: HookList, scope: Scope | None, room: Backoff) -> None:
        if scope and hooks.task_id is not None:  # what the task left running may be what takes it
            await scope.empty()
        await room.pause()

    async def _header(self, script: Script, hooks: HookList, cancel: Cancel) -> Header | Outcome:
        reaper, seconds = self._context.reaper, script.timeout or None
        launch = Launch(user=hooks.user if script.from_user else None)  # theirs is not ours to open
        async with self._reading:
            if known := self._headers.get(script):
                return known
            head = await self._look(
                script, hooks, lambda: call(reaper, lambda: read_head(script.path), launch, seconds, cancel)
            )
            self._headers[script] = header = parse_header(head) if isinstance(head, bytes) else head
            if isinstance(header, NotStarted):  # the next task may have room
                del self._headers[script]
        if isinstance(header, Header):
            faults = [f":{number}: #CHOOK {fault}" for number, fault in header.faults[:KEPT_LINES]]
            for fault in (*faults, *(f": #CHOOK {fault}" for fault in misplaced(script, header))):
                self._context.observer.notice(f"{script.path}{fault}; it is ignored")
        return header

    async def run(
        self, hooks: HookList, request: EndRequest | None = None, obey: Obey | None = None
    ) -> Failure | None:
        """Once `request` has an ending the caller must not go on, whatever this returns."""
        failed, reaper = None, self._context.reaper
        for script in hooks.scripts:
            header = await self._header(script, hooks, request.ending if request else None)
            async with reaper.hook_slots:
                await reaper.turn_to_fork()
                if request and request.ending.done():
                    break
                this = await self._until_conclusive(script, header, hooks, request, obey)
            failed = failed or this
            if failed and TRAITS[script.hook].is_prolog:
                break
        return failed

    async def _until_conclusive(
        self,
        script: Script,
        header: Header | Outcome,
        hooks: HookList,
        request: EndRequest | None,
        obey: Obey | None,
    ) -> Failure | None:
        context, reruns = self._context, None
        rules = policy(script, header) if isinstance(header, Header) else unread(script, header)
        place: Place | None = Place.JOB if hooks.scope and not rules.outside_job else Place.OUTSIDE
        if place is Place.OUTSIDE and hooks.task_id is not None:  # its task's cgroup is gone
            place = Place.SPARE_CGROUP
        while place:
            activity = Activity(script.hook, script.path, hooks.user.name, hooks.step_id, hooks.task_id)
            activity.from_user = script.from_user
            async with self._enter(place, hooks) as scope:
                context.observer.began(activity)
                if isinstance(header, Header):
                    verdict, run = await self._start(script, rules, hooks, scope, request)
                else:
                    verdict, run = judge(header), None
            if run:
                activity.output, activity.errors = (
                    last_lines(run.capture.both),
                    last_lines(run.capture.errors),
                )
                if verdict.failed:
                    _quote(activity, run.capture)
            place = rerun(script, verdict, Place.OUTSIDE if run and run.carried else place)
            if (
                verdict.interference is Interference.PROCESSES
                and place
                and await context.outside.wait_for_processes()
            ):
                reruns = None  # others had taken them, so the time for reruns begins anew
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
            self._drain(activity)
        if verdict.outcome == OK and rules.directives and obey and run:
            await obey(script, run.capture)
        return Failure(activity, verdict) if effects.fails else None

    def _enter(self, place: Place, hooks: HookList) -> AbstractAsyncContextManager[Scope]:
        context = self._context
        if place is Place.SPARE_CGROUP:
            return context.outside.spare_cgroup(hooks.scope, context.left_behind)
        return nullcontext((place is Place.JOB and hooks.scope) or context.outside)

    async def _start(
        self, script: Script, rules: Policy, hooks: HookList, scope: Scope, request: EndRequest | None
    ) -> tuple[Verdict, Run | None]:
        """An epilog is owed even with its directory gone, its environment overfilled, or no room."""
        context, too_big = self._context, False
        launch = Launch(
            [script.path], {}, hooks.user, hooks.cwd, inherited=context.inherited._replace(umask=hooks.umask)
        )

        def start(launch: Launch) -> Capture:
            env = hooks.variables(script) if hooks.variables else hooks.env
            counts_the_jobs = script.hook in ROOT_HOOKS or "CRANE_JOB_DEVICES" in env
            # An Epilog can be carried out of the job as it runs.
            if script.hook is Hook.EPILOG or (counts_the_jobs and scope.has_all_devices):
                env = outside_job(env)
            keep = hooks.max_output if rules.directives else 0
            return Capture(
                context.reaper, launch._replace(env=fitted(env) if too_big else env), keep, hooks.spool
            )

        room = Backoff(shortest=0.05, longest=1)
        while not scope.lost:
            if hooks.task_id is None:  # it is outside the job, or may end up there
                launch = launch._replace(mark=context.reaper.marks.new(in_job=scope is not context.outside))
            with RunningHook.noted(context, launch.mark):
                run = Run(
                    context, scope, launch, start, of_task=hooks.task_id is not None and scope is hooks.scope
                )
                verdict = await self._verdict(script, rules, run, request)
            if TRAITS[script.hook].is_prolog:
                return verdict, run
            if verdict.interference is Interference.SHUTDOWN:
                context.observer.notice(f"{script.hook} {script.path}: {verdict}; it stays owed")
                systemd.leave()
            if verdict.interference is Interference.DIRECTORY and launch.cwd != "/":
                launch = launch._replace(cwd="/")
            elif verdict.outcome == NotStarted(Stage.EXEC, script.path, errno.E2BIG) and not too_big:
                too_big = True
            elif verdict.interference is Interference.NO_ROOM:
                await self._make_room(hooks, scope, room)
            elif verdict.failed and run.beside_leftovers:
                await scope.empty()
                return beside_leftovers(rules, verdict), run
            else:
                return verdict, run
        return judge(
            NotStarted(Stage.CGROUP, scope.group.directory if scope.group else "", errno.ENOENT)
        ), None

    async def _verdict(self, script: Script, rules: Policy, run: Run, request: EndRequest | None) -> Verdict:
        reaper, self.running[run] = self._context.reaper, (script, rules)
        try:
            verdict = await run.wait(rules.timeout, request, is_epilog=not TRAITS[script.hook].is_prolog)
            if script.may_go and verdict.outcome == NotStarted(Stage.EXEC, script.path, errno.ENOENT):
                with suppress(NoAnswer):  # exec says the same of a missing interpreter
                    if not await compute(reaper, lambda: os.path.lexists(script.path), rules.timeout or None):
                        return verdict._replace(interference=Interference.REMOVED)
            suspect = verdict.failed and (rules.drains or verdict.outcome == Signalled(SIGTERM))
            if suspect and await systemd.is_shutting_down(reaper):
                return verdict._replace(interference=Interference.SHUTDOWN)
            return verdict
        finally:
            del self.running[run]
