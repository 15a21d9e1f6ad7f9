"""One local job, from allocation to release: what cranectld and craned do around its steps."""

import asyncio
from itertools import count

from cgroup import CgroupError

from ..config.hooks import Config, Flag
from ..engine.context import Context
from ..engine.debts import pay, turn
from ..engine.hooks import Failure, Runner, Setting
from ..procs import users
from ..procs.containment import Container
from ..procs.reaper import Reaper
from ..rules.environment import epilog_facts, node_hook_env
from ..rules.errors import Problem
from ..rules.events import Observer, Observers
from ..rules.hooks import Hook
from ..rules.outcome import Code, Ending, Result, Status, failure
from ..rules.text import printable
from ..store.directory import Directory
from ..store.ledger import Debt
from ..store.node import Node
from ..store.state import State
from .admission import Admitted


class Drains(Observer):
    def __init__(self, state: Directory, console: Observer) -> None:
        self._node, self._console = Node(state), console

    def drain(self, reason: str) -> None:
        try:
            self._node.drain(printable(reason))
        except Problem as problem:
            self._console.notice(f"the drain could not be stored: {problem}")


class LocalJob:
    def __init__(
        self,
        reaper: Reaper,
        state: State,
        config: Config,
        admitted: Admitted,
        console: Observer,
        ending: asyncio.Future[Ending],
    ) -> None:
        self.spec, self.container, ledger, self._recorder = admitted
        self.state, self.config, self.ending = state, config, ending
        self._keepers = (self._recorder, ledger, Drains(state, console))
        self.context = Context(reaper, Observers(console, *self._keepers), ledger)
        self.step_ids = count(1)
        self.failure: Result | None = None
        self._account = users.ourselves()
        self._allocation: asyncio.Task[None] | None = None
        self._prolog: asyncio.Task[None] | None = None
        self._prolog_ran = False
        self._owed = False
        self._inside: Container | None = None  # where Contain and RunInJob put the node hooks

    def context_for(self, console: Observer) -> Context:
        """For a step whose lines go to another caller."""
        return self.context._replace(observer=Observers(console, *self._keepers))

    def allocate(self) -> asyncio.Task[None]:
        """Once for the job; afterwards see `failure` and `ending`."""
        self._allocation = self._allocation or asyncio.create_task(self._allocate())
        return self._allocation

    def prepare_node(self) -> asyncio.Task[None]:
        """Once for the job, and every step waits for it; afterwards see `failure` and `ending`."""
        self._prolog = self._prolog or asyncio.create_task(self._prepare_node())
        return self._prolog

    async def _allocate(self) -> None:
        try:
            if Flag.CONTAIN in self.config.flags:
                inside = self.container.child("step_0").child(
                    "system" if Flag.RUN_IN_JOB in self.config.flags else "user"
                )
                inside.create(leaf=True)
                self._inside = inside
            for hook in (Hook.CTLD_EPILOG, Hook.EPILOG):
                if (debt := self._debt(hook)).scripts:
                    self.context.ledger.put(hook, debt, durable=True)
        except (Problem, CgroupError) as problem:
            self.context.observer.notice(str(problem))
            self.failure = failure(Code.PREPARATION, str(problem))
            return
        self._owed = True
        await self._run_prologs(Hook.CTLD_PROLOG, None)

    async def _prepare_node(self) -> None:
        await self.allocate()
        if self.failure or not self.config.hooks.scripts(Hook.PROLOG):
            return
        async with turn(self.context, self.state if Flag.SERIAL in self.config.flags else None, self.ending):
            if self.ending.done():
                return
            self._prolog_ran = True
            self._update_epilog(self._debt(Hook.EPILOG))
            await self._run_prologs(Hook.PROLOG, self._inside)

    async def _run_prologs(self, hook: Hook, container: Container | None) -> None:
        env = node_hook_env(self.spec, hook, self._account)
        setting = Setting(self._account, container=container)
        scripts = self.config.hooks.scripts(hook)
        self._note(await Runner(self.context).run(scripts, setting, lambda _: env, cancel=self.ending))

    def _note(self, failed: Failure | None) -> None:
        if failed and not self.failure:
            self.failure = failed.result(self.spec.id)

    def _epilog_container(self) -> Container | None:
        return self._inside if Flag.RUN_IN_JOB in self.config.flags else None

    def _debt(self, hook: Hook, result: Result | None = None) -> Debt:
        debt = Debt(
            self.config.hooks.scripts(hook), node_hook_env(self.spec, hook, self._account), self._account
        )
        if hook is not Hook.EPILOG:
            return debt
        inside = self._epilog_container()
        facts = epilog_facts(self._prolog_ran, result.exit_status, self.container.usage()) if result else {}
        return debt._replace(
            env={**debt.env, "CRANE_PROLOG_RAN": str(int(self._prolog_ran)), **facts},
            cgroup=inside.group.paths if inside and inside.group else None,
            serial=Flag.SERIAL in self.config.flags,
        )

    def _update_epilog(self, debt: Debt) -> None:
        if debt.scripts:
            self.context.ledger.try_put(Hook.EPILOG, debt, durable=True)

    async def release(self, result: Result) -> Result:
        """End the job, whose steps are over. Returns its result, which only a script's own rule can change."""
        await asyncio.gather(*filter(None, (self._allocation, self._prolog)), return_exceptions=True)
        context = self.context
        result = self.failure or result
        usage = self.container.usage()
        if self._owed:
            epilog = self._debt(Hook.EPILOG, result)
            self._note(await pay(context, self.state, Hook.EPILOG, epilog, self._epilog_container()))
        context.left_behind(await self.container.destroy())
        if self._owed:
            self._note(await pay(context, self.state, Hook.CTLD_EPILOG, self._debt(Hook.CTLD_EPILOG), None))
        if self.failure and result.status is Status.Completed:
            result = self.failure
        self._recorder.finish(result, usage)
        context.ledger.close()
        self._recorder.prune()
        return result
