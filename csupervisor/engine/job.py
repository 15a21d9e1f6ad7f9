"""A job's life on a node, for `run`, `alloc` and the extern step alike.

`rules.lifecycle` says which state follows which; here is the work of each, in order. A door tells the job
its events, and does for it what only the door can.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, nullcontext
from signal import SIGTERM
from typing import Any, TypeVar

from cgroup import CgroupError, Usage

from ..procs.capture import Capture
from ..procs.ending import EndRequest
from ..procs.private_base import BaseIsFull
from ..procs.waiting import Backoff, first, resolve
from ..rules.directives import parse_directives
from ..rules.errors import Problem
from ..rules.hooks import GRACE_SECONDS, NODE_HOOKS, Hook, Script
from ..rules.lifecycle import TRANSITIONS, UNDECIDED, WORDS, Event, Phase
from ..rules.outcome import SUCCESS, Code, Ending, Refusal, Result, Status, failure
from ..rules.report import UNKNOWN, JobEnd, Used, as_json
from ..rules.settings import Settings
from ..rules.spec import JobSpec, Provision
from ..rules.usage import StepPeak, without_hooks
from ..store.ledger import BeforeProlog
from ..store.records import NOT_SEEN, Recorder
from ..store.state import State
from . import neighbours
from .confinement import Confiner
from .context import Context
from .epilogs import CtldEpilog, Epilog, JobHooks, OwedHooks
from .locks import holding_the_node
from .owed import settle
from .scripts import HookList
from .watch import Sight, sight_of

T = TypeVar("T", bound=JobHooks)

OVER = failure(Code.PROLOG, "the job has ended on this node")


class Door:
    """What a job needs of whoever runs it."""

    needs_ledger = False  # a job whose epilogs cannot be written down fails, before any hook has run
    gives_the_result = False  # so an epilog can still change that
    state: State | None = None  # even where the ledger cannot use it, as on a read-only disk

    async def prepare(self, cancel: asyncio.Future[Any]) -> None:
        """See that earlier jobs have had their epilogs. A Refusal fails the job."""

    async def limit_processes(self, most: int) -> None:
        """Bound the job's processes, or raise CgroupError."""
        raise CgroupError("the job has no cgroup")

    def cannot_honour(self, reason: str, error: Exception) -> None:
        """The job is refused for one of the site's settings."""

    async def wait_for_steps(self) -> None:
        """Wait until the steps have ended by themselves."""

    async def end_steps(self) -> None:
        """Wait until the steps are over, and have had their epilogs."""

    async def wait_for_epilog_call(self) -> None:
        """Wait until it is time for the Epilog."""

    async def make_drains_known(self) -> None:
        """Wait until a job that has waited for our Epilog can find out that it has drained the node."""

    async def clean_up(self) -> None:
        """Leave nothing of the job."""

    def usage(self) -> Usage:
        return Usage()


class Job:
    def __init__(
        self,
        context: Context,
        door: Door,
        recorder: Recorder,
        spec: JobSpec,
        hooks: Mapping[Hook, HookList],
        settings: Settings,
    ) -> None:
        """`hooks` has the Prolog and the Epilog, and the controller's two where we play that."""
        self._context, self._door, self._recorder, self._spec = context, door, recorder, spec
        self._confiner, self._began = Confiner(context, settings), time.monotonic()
        self.variables = self._confiner.variables  # for root's hooks on the node, and for logins
        for hook in NODE_HOOKS:
            hooks[hook].env = {**hooks[hook].env, **self.variables}

        def listed(kind: type[T], hook: Hook) -> T:
            return kind(**vars(hooks.get(hook) or HookList((), {}, hooks[Hook.PROLOG].user)))

        self._ctld_prologs, self._prologs = listed(JobHooks, Hook.CTLD_PROLOG), listed(JobHooks, Hook.PROLOG)
        self._epilogs, self._ctld_epilogs = listed(Epilog, Hook.EPILOG), listed(CtldEpilog, Hook.CTLD_EPILOG)
        self._owed: Sequence[OwedHooks] = []
        self._cancel, self._usage, self._inside = EndRequest(), Usage(), self._prologs.scope
        self._ended: float | None = None  # when its last step had
        self._holding, self._found_no_room = ExitStack(), False
        self._work: asyncio.Task[None] | None = None
        self._changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.phase = Phase.NEW
        self.provision = Provision(settings=settings)
        self.prolog_ended = 0.0  # by the monotonic clock
        self.step_peaks: list[StepPeak] = []
        self.failure: Result | None = None  # of one of its own hooks
        self.main_result: Result | None = None  # of its main step, if the door hears of that

    @property
    def result(self) -> Result:
        main = self.main_result or SUCCESS
        return self.failure if self.failure and main.status is Status.Completed else main

    @property
    def seconds(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    def used(self) -> Used:
        """Returns what its steps have used so far."""
        hooks = self._inside.usage() if self._inside else Usage()
        largest = max((peak.largest_process or 0 for peak in self.step_peaks), default=0)
        return Used(without_hooks(self._door.usage(), hooks, self.step_peaks), largest or None)

    def sight(self) -> Sight:
        return sight_of(self._spec)._replace(state=WORDS[self.phase], seconds=self.seconds)

    def _end(self, result: Result | None) -> JobEnd:
        end = JobEnd(seconds=self.seconds, usage=self._usage)
        if not result:
            return end
        state = UNKNOWN if result.reason == NOT_SEEN else result.status.name
        return end._replace(state=state, exit_status=result.exit_status, reason=result.reason)

    @property
    def may_come_back(self) -> bool:
        """Whether its Prolog, or a full disk, has sent it back to the queue and has left the node open to it."""
        if self._found_no_room:
            return True
        failed, runner = self._prologs.failure, self._prologs.runner
        return bool(failed and failed.code == Code.REQUEUE and runner and not runner.drains)

    @asynccontextmanager
    async def life(self) -> AsyncIterator[None]:
        """Events are told inside this. Leaving it releases the job, and waits for its end."""
        error = None
        async with asyncio.TaskGroup() as self._tasks:
            try:
                yield
            except Exception as raised:  # the group would cancel the epilogs for it
                error = raised
            self.tell(Event.RELEASE)
            await self.until(lambda: self.phase is Phase.ENDED)
        await self._confiner.after_epilog()
        if error:
            raise error

    def tell(self, event: Event) -> None:
        before, self.phase = self.phase, TRANSITIONS[self.phase][event]
        if self.phase is before:
            return
        if before is Phase.ORPHANED and self._work and self._work is not asyncio.current_task():
            self._work.cancel()
        if self.phase is Phase.CANCELLING:
            self._cancel.end(Ending(Status.Cancelled, SIGTERM, GRACE_SECONDS, "the job has ended"))
        elif work := WORK.get(self.phase):
            self._work = self._tasks.create_task(self._do(work))
        resolve(self._changed)
        self._changed = asyncio.get_running_loop().create_future()

    async def _do(self, work: Callable[["Job"], Awaitable[Result | None]]) -> None:
        try:
            failed = await work(self)
        except Refusal as refusal:
            failed = refusal.result
        except Exception as error:  # whatever it was, the epilogs are still owed
            reason = str(error) if isinstance(error, Problem) else f"internal error: {error!r}"
            self._context.observer.notice(reason)
            failed = failure(Code.PREPARATION, reason)
        self.failure = self.failure or failed
        self.tell(Event.FAILED if failed else Event.DONE)

    async def until(self, condition: Callable[[], bool], cancel: asyncio.Future[Any] | None = None) -> None:
        while not condition() and not (cancel and cancel.done()):
            await first(self._changed, cancel)

    async def admit(self, cancel: asyncio.Future[Any] | None = None) -> Result | None:
        """A step asks to start. None is the proof that it may; anything else is its result."""

        def decided() -> bool:
            self.tell(Event.STEP)
            return self.phase not in UNDECIDED

        await self.until(decided, cancel)
        await self.until(lambda: self.phase is not Phase.CANCELLING)  # no epilog starts beside a prolog
        return None if self.phase is Phase.RUNNING else self.failure or OVER

    def hasten(self) -> None:
        """Kill a prolog that is being stopped."""
        self._cancel.hasten()

    def start_outside(self) -> None:
        """The job's cgroup is about to be swept, so start no more scripts in it."""
        self._prologs.scope = self._epilogs.scope = None

    async def carry_out(self) -> None:
        """Move a running Epilog out of the job, and start the scripts after it outside."""
        self.start_outside()
        if (turn := self._epilogs.turn) and turn.run and not turn.run.has_exited:
            await turn.run.carry_out()

    async def bring_timeout_forward(self, due_in: float, to: float) -> None:
        """If a running script's timeout would drain the node within `due_in` seconds, give it only `to` more.

        Returns when that script has ended or has drained the node, or at once if there is none.
        """
        turn, runner = self._epilogs.turn, self._epilogs.runner
        if (
            runner
            and (read := runner.reader.pending)
            and read.due - asyncio.get_running_loop().time() <= due_in
        ):
            patience = Backoff(max(0, to), longest=0.02)
            async for _ in Backoff(longest=0.02):
                if runner.drains or runner.reader.pending is not read or self.phase is not Phase.EPILOG:
                    return
                if patience.left <= 0:
                    resolve(read.cut_short)
        if turn and turn.would_drain and (run := turn.run) and run.seconds_left <= due_in:
            async for _ in Backoff(max(0, to), longest=0.02):
                if self._epilogs.turn is not turn or self.phase is not Phase.EPILOG:
                    return
            turn.time_out()

    # The work of each state

    async def _allocate(self) -> Result | None:
        ledger = self._context.ledger
        owed = [one for one in (self._epilogs, self._ctld_epilogs) if one.scripts]
        self._prologs.prologs_noted = self._epilogs.prologs_noted = bool(self._epilogs.scripts)
        with nullcontext() if self._door.needs_ledger else ledger.if_possible():
            for item in [BeforeProlog(), *owed] if owed else []:
                ledger.put(item)
        self._owed = owed
        await self._door.prepare(self._cancel.ending)
        with self._honouring_settings():
            if most := self.provision.settings.pids:
                await self._door.limit_processes(most)
            await self._confiner.before_prolog()
        return await self._ctld_prologs.run(self._context, self._cancel)

    @contextmanager
    def _honouring_settings(self) -> Iterator[None]:
        try:
            with self._context.observer.waiting_for("its private directories and limits"):
                yield
        except (Problem, OSError, CgroupError) as error:
            reason = f"Limits: cannot set pids: {error}" if isinstance(error, CgroupError) else str(error)
            self._found_no_room, self.prolog_ended = isinstance(error, BaseIsFull), time.monotonic()
            self._door.cannot_honour(reason, error)
            raise Refusal(failure(Code.REQUEUE, reason)) from error

    async def _prolog(self) -> Result | None:
        with closing(self._prologs.spool):
            failed = await self._prologs.run(self._context, self._cancel, self._obey)
        self.prolog_ended = time.monotonic()
        if not (failed or self._cancel.ending.done()):
            with self._honouring_settings():
                confinement = await self._confiner.after_prolog()
            self.provision = self.provision._replace(confinement=confinement)
        return failed

    async def _wait_for_steps(self) -> None:
        await self._door.wait_for_steps()

    async def _complete(self) -> None:
        state, log = self._door.state, self._context.observer
        if self._epilogs in self._owed and self._epilogs.holds_node:
            self._holding.enter_context(holding_the_node(state, self._context.job_id, log))
        self._usage = self._door.usage()  # the cgroup may not outlast the steps
        hooks = self._inside.usage() if self._inside else Usage()
        try:
            with log.waiting_for("its steps to end"):
                await self._door.end_steps()
        finally:
            self._ended = time.monotonic()
            await self._confiner.after_steps()
        latest = (now or then for now, then in zip(self._door.usage(), self._usage, strict=True))
        self._usage = without_hooks(Usage._make(latest), hooks, self.step_peaks)

    async def _wait_for_epilog_call(self) -> None:
        with self._context.observer.waiting_for("craned to call for the Epilog"):
            await self._door.wait_for_epilog_call()

    async def _epilog(self) -> Result | None:
        self._epilogs.end = self._end(self.main_result or self.failure)
        with self._holding:
            failed = await self._settle(self._epilogs)
            await self._door.make_drains_known()
        return failed

    async def _clean(self) -> Result | None:
        try:
            await self._door.clean_up()
        finally:
            neighbours.leave(self._context)
            failed = await self._settle(self._ctld_epilogs)
        self.failure = self.failure or failed
        end = self._end(self.result) if self._door.gives_the_result else self._epilogs.end
        self._context.observer.job_ended(as_json(self._spec, end))
        no_step_ran = self.failure is not None and self.main_result is None
        self._recorder.finish(self.result, self._usage, is_the_jobs=no_step_ran)
        return failed

    async def _settle(self, epilogs: OwedHooks) -> Result | None:
        if epilogs in self._owed:
            await settle(self._context, epilogs)
        return epilogs.failure

    async def _obey(self, script: Script, capture: Capture) -> None:
        changes, printed, warnings = parse_directives(capture.stdout(), cut=capture.cut)
        for warning in warnings:
            self._context.observer.notice(f"{script.hook} {script.path}: {warning}")
        changes, text = {**self.provision.changes, **changes}, self.provision.printed + os.fsdecode(printed)
        self.provision = self.provision._replace(changes=changes, printed=text)


WORK: dict[Phase, Callable[[Job], Awaitable[Result | None]]] = {
    Phase.ALLOCATING: Job._allocate,
    Phase.PROLOG: Job._prolog,
    Phase.ORPHANED: Job._wait_for_steps,
    Phase.COMPLETING: Job._complete,
    Phase.COMPLETED: Job._wait_for_epilog_call,
    Phase.EPILOG: Job._epilog,
    Phase.CLEANING: Job._clean,
}
