"""The lists of hooks that a job, a step and a task have. Those that are epilogs are entries of the ledger."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from cgroup import Usage

from ..procs.ending import EndRequest
from ..procs.scopes import Scope
from ..procs.spool import Kept
from ..rules.directives import Changes, changed, unpack
from ..rules.environment import epilog_facts, task_hook_env
from ..rules.errors import Problem
from ..rules.hooks import Hook, Script
from ..rules.outcome import Result
from ..rules.report import JobEnd
from ..rules.spec import JobSpec, StepSpec
from ..rules.usage import without_hooks
from ..store.drains import BY_EPILOGS, Drain, Drains
from ..store.ledger import BeforeProlog
from . import neighbours
from .context import Context
from .hooks import Runner
from .locks import serial_turn
from .owed import DeadOwner, Entry, Order
from .scripts import HookList
from .turn import Failure, Obey, Turn


class JobHooks(HookList):
    """The scripts of a hook that runs once for a job or a step."""

    runner: Runner | None = None  # once they have begun
    failure: Result | None = None

    @property
    def turn(self) -> Turn | None:
        return self.runner.latest if self.runner else None

    async def run(
        self, context: Context, request: EndRequest | None = None, obey: Obey | None = None, **facts: str
    ) -> Result | None:
        if not self.scripts:
            return None
        hook, cancel = self.scripts[0].hook, request.ending if request else None
        async with serial_turn(context, cancel) if self.serial else nullcontext():
            self.runner = Runner(context)
            self.scripts = await self.runner.reader.listed(self, cancel)
            if cancel and cancel.done():
                return None
            if self.job_uid is not None:
                facts |= await neighbours.count(context, self.job_uid, ending=hook is Hook.EPILOG)
            self.env = {**facts, **self.env}
            failed = await self.runner.run(self, request, obey)
        self.failure = failed.result(context.job_id) if failed else None
        return self.failure


class OwedHooks(JobHooks, Entry):
    durable = True

    async def undo(self, context: Context) -> None:
        await self.run(context)


class CtldEpilog(OwedHooks):
    KIND, ORDER = str(Hook.CTLD_EPILOG), Order.CTLD_EPILOG


class CrunEpilog(OwedHooks):
    KIND, ORDER = "crun", Order.CRUN_EPILOGS


class Epilog(OwedHooks):
    KIND, ORDER = str(Hook.EPILOG), Order.EPILOG
    end = JobEnd()
    rebooted: bool | None = False  # since the job began

    def reopen(self, dead: DeadOwner) -> None:
        self.rebooted = not dead.same_boot if dead.head.boot else None
        self.scope = dead.within(self.cgroup)
        usage = without_hooks(dead.usage(), self.scope.usage() if self.scope else Usage(), [])
        self.end = dead.end._replace(usage=usage)
        if self.cgroup and not dead.scope.group:  # so that its daemons still end with the job
            self.scope = dead.scope

    async def undo(self, context: Context) -> None:
        facts = epilog_facts(not context.ledger.has(BeforeProlog()), self.rebooted, self.end)
        await self.run(context, None, None, **facts)
        if self.holds_node and self.runner and self.runner.drains:
            # For a job that was placed here meanwhile, and is waiting for us to let go of the node.
            drains = Drains(context.ledger.state, BY_EPILOGS, context.observer)
            drains.add_or_mark(Drain("", self.runner.drains[0]))


class StepEpilogs(HookList, Entry):
    """What the entries of a step's tasks have in common. It is struck out after them."""

    KIND, ORDER, durable = "step", Order.STEPS, True

    @classmethod
    def of(cls, context: Context, spec: StepSpec, step: Scope) -> "StepEpilogs":
        group = step.child("user").group
        paths, umask = group.paths if group else None, context.inherited.umask
        as_task = spec.env, spec.job.user, spec.cwd, umask, paths
        return cls(
            spec.epilogs, *as_task, step_id=spec.id, config_path=spec.config_path, max_output=spec.max_output
        )

    async def undo(self, context: Context) -> None:
        if any(ids[:1] == self.ids for _, ids in context.ledger.keys(TaskEpilogs)):
            raise Problem(f"not every task of step {self.ids[0]} has had its epilogs")


class TaskHooks:
    """A task's variables, as its prologs change them, and the running of its hooks with those."""

    def __init__(self, runner: Runner, job: JobSpec, epilogs: HookList, own: Changes) -> None:
        """`own` are the variables that differ between the step's tasks."""
        self._runner, self._job, self._own = runner, job, own
        self._list = replace(epilogs, variables=self._for_script)
        self.exports: list[Kept] = []
        self.exit_status: int | None = None

    def env(self) -> dict[str, str]:
        return changed(self._list.env, {**self._own, **unpack(b"".join(kept() for kept in self.exports))})

    def _for_script(self, script: Script) -> Mapping[str, str]:
        return task_hook_env(self._job, script.hook, self.env(), self.exit_status)

    async def run_prologs(
        self, scripts: tuple[Script, ...], request: EndRequest, obey: Obey
    ) -> Failure | None:
        return await self._runner.run(replace(self._list, scripts=scripts), request, obey)

    async def run_epilogs(self) -> Failure | None:
        return await self._runner.run(self._list, None, None)


@dataclass
class TaskEpilogs(Entry):
    """A task that is owed its step's epilogs. Its ids are the step's and its own."""

    KIND, ORDER, NAME_IS_ENOUGH = "task", Order.TASK_EPILOGS, True
    task_id: int = 0
    changes: Changes | None = None
    hooks: TaskHooks | None = field(default=None, kw_only=True)
    failure: Failure | None = field(default=None, kw_only=True)

    def reopen(self, dead: DeadOwner) -> None:
        (step_id, task_id), context = self.ids, dead.context
        if step_id not in dead.steps:  # or each task of a wide step would read each script at once
            dead.steps[step_id] = context.ledger.get(StepEpilogs, step_id), Runner(context)
        step, runner = dead.steps[step_id]
        if not step:
            return
        job, scope = dead.head.job._replace(user=step.user), dead.within(step.cgroup, f"task_{task_id}")
        own = self.changes or {"CRANE_PROCID": str(task_id)}
        epilogs = replace(step, scope=scope, task_id=task_id, recovered=True)
        self.hooks = TaskHooks(runner, job, epilogs, own)
        try:
            context.ledger.exports(self)  # they are read again for each script, so as not to be held
            self.hooks.exports.append(partial(context.ledger.exports, self))
        except Problem as problem:
            context.observer.notice(f"{problem}; the task's epilogs run without its prologs' variables")

    async def undo(self, context: Context) -> None:
        if self.hooks:
            self.failure = await self.hooks.run_epilogs()
            return
        if context.ledger.is_lost(StepEpilogs, self.ids[0]):
            context.ledger.drop(self)
        raise Problem(f"the epilogs of step {self.ids[0]} were not run: the file that lists them is lost")
