"""One task: its prologs, its process, its epilogs, and the end of all that they started."""

import asyncio
import os
import shlex
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..procs.capture import Capture
from ..procs.containment import Attempts, Container, kill_all
from ..procs.launch import Launch
from ..procs.offload import first
from ..procs.reaper import Child, send, unborn
from ..rules import text
from ..rules.directives import Changes, changed, parse_directives
from ..rules.environment import rank_env, task_hook_env
from ..rules.events import Activity
from ..rules.hooks import Script
from ..rules.outcome import Ending, NotStarted, Result, Signalled, Stage, Status, natural
from ..rules.spec import StepSpec
from ..store.ledger import TaskDebt
from .context import Context
from .hooks import Failure, Runner, Setting
from .streams import Streams

LAST_WORDS_SECONDS = 2


class Shared(NamedTuple):
    """What the tasks of a step have in common."""

    context: Context
    spec: StepSpec
    streams: Streams
    runner: Runner
    ending: asyncio.Future[Ending]
    hurry: asyncio.Future[None]


class Task:
    def __init__(self, step: Shared, task_id: int, container: Container) -> None:
        self._step, self._spec, self.id, self._container = step, step.spec, task_id, container
        self._setting = Setting(
            step.spec.job.user, step.spec.cwd, step.spec.umask, container, step.spec.id, task_id
        )
        self._changes: Changes = dict(rank_env(step.spec, task_id))
        self._preamble: list[tuple[int, bytes]] = []
        self._child: Child | None = None
        self._exit_status: int | None = None
        self._debt = f"task-{step.spec.id}-{task_id}"

    async def run(self) -> Result:
        try:
            self._owe()
            try:
                result = await self._prologs() or await self._main()
            finally:
                failed = await self._epilogs()
            if failed and result.status is Status.Completed:
                return failed.result(self._spec.job.id)
            return result
        finally:
            self._step.context.left_behind(await self._container.destroy())

    def signal(self, number: int, *, root_only: bool) -> None:
        if self._child and (root := self._child.live):
            send(root if root_only else self._container.pids(root), number)

    async def refuse(self, result: Result) -> Result:
        """Fail without running anything, and tell the user why."""
        self._step.context.observer.notice(f"task {self.id}: {result.reason}")
        await self._tell(text.message(result.reason))
        return result

    def _owe(self) -> None:
        if self._spec.epilogs:
            self._step.context.ledger.try_put(self._debt, TaskDebt(self.id, self._changes))

    def _hook_env(self, script: Script) -> Mapping[str, str]:
        env = changed(self._spec.env, self._changes)
        return task_hook_env(self._spec.job, script.hook, env, self._exit_status)

    def _obey(self, script: Script, capture: Capture) -> None:
        changes, printed, warnings = parse_directives(bytes(capture.stdout), cut=capture.cut)
        self._preamble += [
            (2, text.message(f"{script.hook} {script.path}: {warning}")) for warning in warnings
        ]
        self._preamble.append((1, printed))
        if changes:
            self._changes |= changes
            self._owe()

    async def _prologs(self) -> Result | None:
        """The task's result, if it is not to be started."""
        step, spec = self._step, self._spec
        failed = await step.runner.run(
            spec.prologs,
            self._setting,
            self._hook_env,
            cancel=step.ending,
            keep=spec.max_output,
            on_success=self._obey,
        )
        if failed:
            return await self._prolog_failed(failed)
        return step.ending.result().judge(None) if step.ending.done() else None

    async def _prolog_failed(self, failed: Failure) -> Result:
        activity, outcome = failed
        if isinstance(outcome, NotStarted) and outcome.stage is not Stage.EXEC:
            result = natural(outcome)  # the task itself would have failed in the same way
        else:
            result = failed.result(self._spec.job.id)
        own_words = "".join(f"{line}\n" for line in activity.errors)
        await self._tell(text.message(activity.summary()) + os.fsencode(own_words))
        return result

    def _spawn(self, launch: Launch, words: Sequence[tuple[int, bytes]] = ()) -> Child:
        streams = self._step.streams
        try:
            stdin, stdout, stderr = streams.open(self.id)
            explain = stderr != streams.watched
            launch = launch._replace(
                streams=(stdin if launch.argv else None, stdout, stderr),
                preamble=[*self._preamble, *(words if explain else ())],
                explain=explain,
            )
            return self._step.context.reaper.spawn(launch)
        except OSError as error:
            return unborn(error)
        finally:
            streams.spawned(self.id)
            self._preamble = []

    async def _tell(self, words: bytes) -> None:
        """Write to the task's stderr. It takes a process, since only the user may open the user's files."""
        child = self._spawn(Launch(user=self._setting.user, umask=self._spec.umask), [(2, words)])
        await first(child.ended, self._step.ending)
        await first(child.ended, timeout=LAST_WORDS_SECONDS)
        send(child.live, signal.SIGKILL)

    async def _main(self) -> Result:
        step, spec, container = self._step, self._spec, self._container
        observer = step.context.observer
        activity = Activity(None, shlex.join(spec.argv), spec.job.user.name, spec.id, self.id)
        earlier_ooms = container.oom_kills() if spec.prologs else 0
        env = changed(spec.env, self._changes)
        child = self._child = self._spawn(
            self._setting.launch()._replace(
                argv=spec.argv, env=env, search=True, session=step.streams.session
            )
        )
        observer.began(activity)
        await first(child.ended, step.ending)
        ending = step.ending.result() if step.ending.done() else None
        if ending:
            await self._stop(child, ending)
        outcome = child.ended.result() if child.ended.done() else Signalled(signal.SIGKILL)
        out_of_memory = container.oom_kills() > earlier_ooms
        result = natural(outcome, out_of_memory=out_of_memory)
        self._exit_status = result.exit_status
        activity.end(text.printable(result.reason or "ok"), failed=result.status is not Status.Completed)
        if ending:
            result, activity.effect = ending.judge(result), ending.reason
        observer.ended(activity)
        if isinstance(outcome, NotStarted):
            observer.notice(f"task {self.id}: {outcome}")
        elif out_of_memory:
            observer.notice(f"task {self.id}: out of memory: the kernel killed a process of it")
        return result

    async def _stop(self, child: Child, ending: Ending) -> None:
        """The grace is for all of the task's processes: a shell dies at once while its program saves its work."""
        container, hurry = self._container, self._step.hurry

        def pids() -> set[int]:
            return container.pids(child.live)

        def kill() -> None:
            send(child.live, signal.SIGKILL)
            container.kill()

        if ending.grace:
            send(pids(), ending.signal, signal.SIGCONT)
            loop = asyncio.get_running_loop()
            end = loop.time() + ending.grace
            await first(child.ended, hurry, timeout=ending.grace)
            async for _ in Attempts(end - loop.time()):
                if hurry.done() or not pids():
                    break
        await kill_all(pids, kill)

    async def _epilogs(self) -> Failure | None:
        if not self._spec.epilogs:
            return None
        failed = await self._step.runner.run(self._spec.epilogs, self._setting, self._hook_env)
        self._step.context.ledger.drop(self._debt)
        return failed
