"""A job's life on a node, for `run`, `alloc`, the extern step and recovery alike.

`rules.lifecycle` says which state follows which; here is the work of each, in order. A door tells the job
its events, and does for it what only the door can.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, nullcontext
from signal import SIGTERM
from typing import Any

from cgroup import Usage

from ..config.companions import expanded
from ..procs.capture import Capture
from ..procs.ending import EndRequest
from ..procs.scopes import Scope
from ..procs.spool import Spool
from ..procs.waiting import Backoff, first, resolve
from ..rules.directives import parse_directives
from ..rules.environment import epilog_facts
from ..rules.errors import Problem
from ..rules.hooks import GRACE_SECONDS, TRAITS, Hook, Script
from ..rules.lifecycle import TRANSITIONS, UNDECIDED, Event, Phase
from ..rules.outcome import SUCCESS, Code, Ending, Refusal, Result, Status, failure
from ..rules.spec import Provision
from ..rules.usage import StepPeak, without_hooks
from ..store.drains import BY_EPILOGS, Drain, Drains
from ..store.ledger import HookList
from ..store.records import Recorder
from . import neighbours
from .context import Context
from .hooks import Reading, Runner, Setting
from .locks import holding_the_node, serial_turn

OVER = failure(Code.PROLOG, "the job has ended on this node")


class Door:
    """What a job needs of whoever runs it."""

    def owe(self, hook: Hook, hooks: HookList) -> None:
        """Write an epilog list down. A Problem fails the job before any hook has run."""

    async def prepare(self, cancel: asyncio.Future[Any]) -> None:
        """See that earlier jobs have had their epilogs. A Refusal fails the job."""

    async def wait_for_steps(self) -> None:
        """Until the steps have ended by themselves."""

    async def end_steps(self) -> None:
        """Until the steps are over, and have had their epilogs."""

    async def wait_for_epilog_call(self) -> None:
        """Until it is time for the Epilog."""

    async def clean_up(self) -> None:
        """Leave nothing of the job."""

    def usage(self) -> Usage:
        return Usage()

    def recorded(self, result: Result) -> Result:
        """The result for the job's record."""
        return result


class Job:
    def __init__(
        self,
        context: Context,
        door: Door,
        recorder: Recorder,
        hooks: Mapping[Hook, HookList],
        inside: Mapping[Hook, Scope],
    ) -> None:
        """`hooks` are the job's own four, and `inside` says where those run that run in its cgroup."""
        self._context, self._door, self._recorder = context, door, recorder
        self._hooks = {hook: listed for hook, listed in hooks.items() if listed.scripts}
        self._settings = {hook: Setting.of(listed, inside.get(hook)) for hook, listed in self._hooks.items()}
        self._runner, self._cancel = Runner(context), EndRequest()
        self._owed: dict[Hook, HookList] = {}
        self._usage = Usage()
        self._inside = next(iter(inside.values()), None)
        self._holding = ExitStack()
        self._work: asyncio.Task[None] | None = None
        self._changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.phase = Phase.NEW
        self.provision = Provision()
        self.step_peaks: list[StepPeak] = []
        self.failure: Result | None = None  # of one of its own hooks
        self.main_result: Result | None = None  # of its main step, if the door hears of that

    @property
    def result(self) -> Result:
        main = self.main_result or SUCCESS
        return self.failure if self.failure and main.status is Status.Completed else main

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
        if error:
            raise error

    def tell(self, event: Event) -> None:
        before, self.phase = self.phase, TRANSITIONS[self.phase][event]
        if self.phase is before:
            return
        if event is Event.RECOVER:
            self._owed = dict(self._hooks)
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
        for setting in self._settings.values():
            setting.scope = None

    async def carry_out(self) -> None:
        """And move a running Epilog out of it."""
        self.start_outside()
        for run in list(self._runner.running) if self.phase is Phase.EPILOG else ():
            await run.carry_out()

    async def bring_timeout_forward(self, due_in: float, to: float) -> None:
        """If a running script's timeout would drain the node within `due_in` seconds, give it only `to` more.

        Returns when that script has ended or has drained the node, or at once if there is none.
        """
        for run, (_, rules) in list(self._runner.running.items()):
            if rules.drains and run.seconds_left <= due_in:
                async for _ in Backoff(max(0, to), longest=0.02):
                    if run not in self._runner.running:
                        return
                if run in self._runner.running and not run.has_exited:
                    self._runner.time_out(run)

    # The work of each state

    async def _allocate(self) -> Result | None:
        owed = {hook: listed for hook, listed in self._hooks.items() if not TRAITS[hook].is_prolog}
        if epilog := owed.get(Hook.EPILOG):
            owed[Hook.EPILOG] = epilog._replace(env={**epilog.env, **epilog_facts(False, None, Usage())})
        for hook, listed in owed.items():
            self._door.owe(hook, listed)
        self._owed = owed
        for uid in {listed.job_uid for listed in self._hooks.values() if listed.job_uid is not None}:
            neighbours.arrive(self._context, uid)
        await self._door.prepare(self._cancel.ending)
        return await self._run(Hook.CTLD_PROLOG, self._cancel)

    async def _prolog(self) -> Result | None:
        return await self._run(Hook.PROLOG, self._cancel)

    async def _wait_for_steps(self) -> None:
        await self._door.wait_for_steps()

    async def _complete(self) -> None:
        if (epilog := self._owed.get(Hook.EPILOG)) and epilog.holds_node:
            context = self._context
            self._holding.enter_context(
                holding_the_node(context.ledger.state, context.job_id, context.observer)
            )
        self._usage = self._door.usage()  # the cgroup may not outlast the steps
        hooks = self._inside.usage() if self._inside else Usage()
        await self._door.end_steps()
        self._usage = Usage._make(
            now or then for now, then in zip(self._door.usage(), self._usage, strict=True)
        )
        self._usage = without_hooks(self._usage, hooks, self.step_peaks)

    async def _wait_for_epilog_call(self) -> None:
        await self._door.wait_for_epilog_call()

    async def _epilog(self) -> Result | None:
        with self._holding:
            if epilog := self._owed.get(Hook.EPILOG):
                ended = self.main_result or self.failure
                env = {**epilog_facts(False, ended and ended.exit_status, self._usage), **epilog.env}
                self._hooks[Hook.EPILOG] = epilog._replace(env=env)
            failed = await self._run_owed(Hook.EPILOG)
            reasons = [reason for script, reason in self._runner.drains.items() if script.hook is Hook.EPILOG]
            if epilog and epilog.holds_node and reasons:
                # For a job that was placed here meanwhile, and is waiting for us to let go of the node.
                Drains(self._context.ledger.state, BY_EPILOGS, self._context.observer).add(
                    Drain("", reasons[0])
                )
            return failed

    async def _clean(self) -> Result | None:
        try:
            await self._door.clean_up()
        finally:
            failed = await self._run_owed(Hook.CTLD_EPILOG)
        self.failure = self.failure or failed
        no_step_ran = self.failure is not None and self.main_result is None
        self._recorder.finish(self._door.recorded(self.result), self._usage, is_the_jobs=no_step_ran)
        await neighbours.leave(self._context)
        return failed

    async def _run_owed(self, hook: Hook) -> Result | None:
        if hook not in self._owed:
            return None
        failed = await self._run(hook, None)
        self._context.ledger.drop(hook)
        return failed

    async def _run(self, hook: Hook, request: EndRequest | None) -> Result | None:
        if not (listed := self._hooks.get(hook)):
            return None
        cancel = request.ending if request else None
        async with serial_turn(self._context, cancel) if listed.serial else nullcontext():
            if cancel and cancel.done():
                return None
            scripts, env = expanded(listed.scripts, listed.config_path), dict(listed.env)
            if listed.job_uid is not None:
                env |= await neighbours.count(self._context, listed.job_uid, ending=hook is Hook.EPILOG)
            self._settings[hook].env = lambda _: env
            if scripts and hook is Hook.PROLOG and (epilog := self._owed.get(Hook.EPILOG)):
                told = epilog._replace(env={**epilog.env, **epilog_facts(True, None, Usage())})
                self._owed[Hook.EPILOG] = told
                self._context.ledger.try_put(Hook.EPILOG, told, durable=True)
            with closing(Spool()) as spool:
                reading = Reading(listed.max_output, spool, self._obey)
                failed = await self._runner.run(scripts, self._settings[hook], request, reading)
        return failed.result(self._context.job_id) if failed else None

    async def _obey(self, script: Script, capture: Capture) -> None:
        changes, printed, warnings = parse_directives(capture.stdout(), cut=capture.cut)
        for warning in warnings:
            self._context.observer.notice(f"{script.hook} {script.path}: {warning}")
        earlier = self.provision
        self.provision = Provision({**earlier.changes, **changes}, earlier.printed + os.fsdecode(printed))


WORK: dict[Phase, Callable[[Job], Awaitable[Result | None]]] = {
    Phase.ALLOCATING: Job._allocate,
    Phase.PROLOG: Job._prolog,
    Phase.ORPHANED: Job._wait_for_steps,
    Phase.COMPLETING: Job._complete,
    Phase.COMPLETED: Job._wait_for_epilog_call,
    Phase.EPILOG: Job._epilog,
    Phase.CLEANING: Job._clean,
}
