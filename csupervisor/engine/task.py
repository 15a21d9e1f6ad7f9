"""One task: its prologs, its process, its epilogs, and the end of all that they started."""

import os
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..procs.capture import Capture
from ..procs.ending import EndRequest
from ..procs.launch import File, Launch
from ..procs.reaper import Child
from ..procs.scopes import Scope
from ..procs.spool import Kept
from ..procs.waiting import first
from ..rules import text
from ..rules.directives import Changes, pack, parse_directives
from ..rules.events import Activity
from ..rules.hooks import Script
from ..rules.outcome import Ending, NotStarted, Outcome, Result, Signalled, Stage, Status, natural
from ..rules.spec import PRIMARY, StepSpec
from ..rules.step_variables import rank_env
from .epilogs import StepEpilogs, TaskEpilogs, TaskHooks
from .hooks import Runner
from .kinds import RunningTask, TaskKind
from .owed import settle
from .streams import Streams
from .turn import Failure

TELL_SECONDS, LAST_WORDS_SECONDS = 30, 2
OPENED = (Stage.OPEN, Stage.CHDIR, Stage.EXEC)  # a process that failed here has made its files


class StepResources(NamedTuple):
    """What the tasks of a step have in common."""

    runner: Runner
    spec: StepSpec
    streams: Streams
    request: EndRequest
    kind: TaskKind
    epilogs: StepEpilogs
    told: set[tuple[object, str]]  # so that tasks which share a stderr and a fate share one line
    on_failure: Callable[[int, Result], None]  # of a task, before its epilogs


class Task:
    def __init__(self, step: StepResources, task_id: int, scope: Scope, notice: bytes = b"") -> None:
        """`notice` goes ahead of its stderr."""
        spec = self._spec = step.spec
        self._step, self._context, self.id, self._scope = step, step.runner.context, task_id, scope
        own: Changes = {**rank_env(spec, task_id), **step.kind.environment(task_id)}
        epilogs = replace(step.epilogs, scope=scope, task_id=task_id)
        self._hooks = TaskHooks(step.runner, spec.job, epilogs, own)
        self.epilogs = TaskEpilogs(task_id, own, hooks=self._hooks)
        self.epilogs.ids = (spec.id, task_id)
        printed: Kept = partial(os.fsencode, spec.printed)
        self._preamble = [(1, printed)] if spec.printed else []
        self._preamble += [(2, lambda: notice)] if notice else []
        self._process: RunningTask | None = None

    async def run(self) -> Result:
        try:
            try:
                result = await self._prologs() or await self._main()
                if result.status is not Status.Completed:
                    self._step.on_failure(self.id, result)
            finally:
                await settle(self._context, self.epilogs)
            if (failed := self.epilogs.failure) and result.status is Status.Completed:
                result = failed.result(self._context.job_id)
                await self._remark(failed.activity.summary(), logged=True)
            return result
        finally:
            await self._scope.destroy()  # the step names any survivors

    @property
    def largest_process(self) -> int:
        return self._process.largest_process() if self._process else 0

    def signal(self, number: int, *, root_only: bool) -> None:
        if self._process:
            self._process.signal(number, root_only=root_only)

    async def _obey(self, script: Script, capture: Capture) -> None:
        await self._context.reaper.turn()
        changes, printed, warnings = parse_directives(capture.stdout(), cut=capture.cut)
        warned = b"".join(text.message(f"{script.hook} {script.path}: {warning}") for warning in warnings)
        spool = self._step.epilogs.spool
        self._preamble += [(fd, spool.keep(one, once=True)) for fd, one in ((2, warned), (1, printed)) if one]
        if packed := pack(changes):
            self._hooks.exports.append(spool.keep(packed))
            if self._spec.epilogs:
                with self._context.ledger.if_possible():
                    self._context.ledger.add_exports(self.epilogs, packed)

    async def _prologs(self) -> Result | None:
        """Run the prologs. Returns the task's result, if it is not to be started."""
        step, spec = self._step, self._spec
        if failed := await self._hooks.run_prologs(spec.prologs, step.request, self._obey):
            return await self._prolog_failed(failed)
        await self._context.reaper.turn_to_fork()
        if not step.request.ending.done():
            return None
        result = step.request.ending.result().judge(None)
        return await self.refuse(result) if spec.argv else result

    async def _prolog_failed(self, failed: Failure) -> Result:
        activity, verdict, _ = failed
        result = failed.result(self._spec.job.id)
        if isinstance(verdict.outcome, NotStarted) and verdict.outcome.stage is not Stage.EXEC:
            result = natural(verdict.outcome)  # the task itself would have failed in the same way
        await self._tell(activity.summary(), "".join(f"{line}\n" for line in activity.errors))
        return result

    async def _main(self) -> Result:
        step, spec, observer = self._step, self._spec, self._context.observer
        activity = Activity(None, spec.title or shlex.join(spec.argv), spec.job.user.name, spec.id, self.id)
        observer.began(activity)
        outcome, out_of_memory, was_ended = await self._start_and_wait()
        result = natural(outcome, out_of_memory=out_of_memory)
        await step.kind.task_ended(self.id, result)
        ending = step.request.ending.result() if step.request.ending.done() else None
        if ending and ending.is_time_limit and not was_ended:  # we were stopped, and it finished meanwhile
            ending = None
        self._hooks.exit_status = result.exit_status
        activity.outcome = outcome
        activity.end(result.reason or "ok", failed=result.status is not Status.Completed)
        if ending:
            result, activity.effect = ending.judge(result), ending.reason
        observer.ended(activity)
        if isinstance(outcome, NotStarted):
            await self._remark(f"task {self.id}: {outcome}", outcome)
        elif ending:
            await self._remark(self._line_for(ending))
        elif out_of_memory:
            await self._remark(f"task {self.id}: out of memory: {self._what_the_kernel_did()}")
        return result

    async def _start_and_wait(self) -> tuple[Outcome, bool, bool]:
        """Returns how it ended, whether for want of memory, and whether we had to end it."""
        step, spec = self._step, self._spec
        try:
            with self._streams(Launch(spec.argv, self._hooks.env(), cwd=spec.cwd, search=True)) as launch:
                launch = launch._replace(session=step.streams.session)
                process = self._process = await step.kind.start(self._context, self.id, launch, self._scope)
            del launch
        except OSError as error:
            return NotStarted(Stage.FORK, "", error.errno or 0), False, False
        await first(process.ended, step.request.ending)
        self._context.reaper.reap()
        was_ended = not process.ended.done()
        if step.request.ending.done():
            if (ending := step.request.ending.result()).is_announced and was_ended:
                await self._announce(ending)
                ending = ending._replace(spares_crun=spec.id == PRIMARY and ending.takes_the_job)
            with self._context.observer.waiting_for(
                f"the processes of step {spec.id} to end ({ending.reason})"
            ):
                await process.end(ending, step.request.hurry)
            self._context.reaper.reap()
        outcome = process.ended.result() if process.ended.done() else Signalled(signal.SIGKILL)
        return outcome, process.out_of_memory(), was_ended

    @contextmanager
    def _streams(self, launch: Launch) -> Iterator[Launch]:
        """Yields the launch, as the user and with the task's streams. A task has these once."""
        try:
            stdin, stdout, stderr = self._step.streams.open(self.id)
            yield launch._replace(
                user=self._spec.job.user,
                inherited=self._context.inherited,
                streams=(stdin if launch.argv else None, stdout, stderr),
                preamble=[*((fd, kept()) for fd, kept in self._preamble), *launch.preamble],
            )
        finally:
            self._step.streams.spawned(self.id)
            self._preamble = []

    # Telling the user why, since they cannot read our logs

    @property
    def _title(self) -> str:
        return f"step {self._spec.job.id}.{self._spec.id}"

    def _line_for(self, ending: Ending) -> str:
        line, stderr = f"{self._title}: {ending}", self._step.streams.stderr(self.id)
        if ending.told_elsewhere and not isinstance(stderr, File):
            self._step.told.add((stderr, line))
        return line

    async def _announce(self, ending: Ending) -> None:
        """Nothing else shows the user that the grace has begun. This stands for the line at the task's end."""
        line = self._line_for(ending)
        self._is_news(self._context.observer, line)
        self._is_to_be_told(line)
        await self._remark(f"{line}; sending TERM, and KILL after {ending.grace:g} s", at_once=True)

    def _what_the_kernel_did(self) -> str:
        spec = self._spec
        own, shared = spec.tasks[self.id].memory, spec.limits.memory or spec.job_memory
        limit = min(filter(None, (own, shared)), default=0)
        sharers = f" of {len(spec.tasks)} tasks together" if limit == shared and len(spec.tasks) > 1 else ""
        figures = {f"limit{sharers}": limit, "peak": self._process and self._process.peak_memory()}
        known = [f"{name} {text.size(count)}" for name, count in figures.items() if count]
        return "the kernel killed a process of it" + (f" ({', '.join(known)})" if known else "")

    def _is_news(self, to: object, line: str) -> bool:
        news = (to, line) not in self._step.told
        self._step.told.add((to, line))
        return news

    def _note(self, line: str) -> None:
        if self._is_news(self._context.observer, line):
            self._context.observer.notice(line)

    def _is_to_be_told(self, line: str) -> bool:
        stderr = self._step.streams.stderr(self.id)
        return stderr not in (None, self._step.streams.watched) and self._is_news(stderr, line)

    async def refuse(self, result: Result) -> Result:
        """Fail without running anything."""
        ending, line = self._step.request.ending, f"{self._title}: {result.reason}"
        if ending.done() and ending.result().judge(None) == result:
            line = self._line_for(ending.result())
        self._note(line)
        await self._tell(line)
        return result

    async def _tell(self, line: str, quoted: str = "") -> None:
        """Tell the user in place of the task's process. A child does it, since only they may open their files."""
        words = text.message(line) + quoted.encode() if self._is_to_be_told(line) else b""
        if words or self._preamble:
            try:
                with self._streams(Launch(preamble=[(2, words)])) as launch:
                    child = self._context.reaper.spawn(launch)
            except OSError:
                self._step.streams.say(self.id, words)
            else:
                await self._wait_for(child)

    async def _remark(
        self, line: str, failure: NotStarted | None = None, *, logged: bool = False, at_once: bool = False
    ) -> None:
        """Tell the user after the task's process, or else beside it."""
        if not logged:
            self._note(line)
        streams, words = self._step.streams, text.message(line)
        if not self._is_to_be_told(line) or streams.say(self.id, words, at_once=at_once):
            return
        _, stdout, stderr = streams.planned(self.id)
        if isinstance(stderr, File):
            if failure and (failure.stage, failure.subject) == (Stage.OPEN, stderr.path):
                stderr = stdout
            elif not failure or failure.stage in OPENED:  # add to it; a FIFO may have lost its reader by now
                stderr = stderr._replace(flags=stderr.flags & ~os.O_TRUNC | os.O_NONBLOCK)
        launch = Launch(user=self._spec.job.user, inherited=self._context.inherited, preamble=[(2, words)])
        await self._context.reaper.turn()
        await self._wait_for(self._context.reaper.spawn(launch._replace(streams=(None, None, stderr))))

    async def _wait_for(self, child: Child) -> None:
        await first(child.ended, self._step.request.ending, timeout=TELL_SECONDS)
        await child.end_within(LAST_WORDS_SECONDS)
