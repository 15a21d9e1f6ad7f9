"""A local job: what cranectld and craned would give the engine, and do for it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from itertools import count
from typing import Any

from cgroup import CgroupError, Usage

from ..config.hooks import Config, Flag
from ..engine import neighbours
from ..engine.context import Context
from ..engine.job import Door, Job
from ..engine.node import LocalNode
from ..engine.scripts import HookList
from ..engine.trial import Trial
from ..procs import users
from ..procs.ending import EndRequest
from ..procs.outside import Outside
from ..procs.syslog import Syslog
from ..procs.waiting import first, resolve
from ..rules.errors import Problem
from ..rules.events import Observer, Observers
from ..rules.hooks import NODE_HOOKS, ROOT_HOOKS
from ..rules.lifecycle import Event
from ..rules.spec import EXTERN, Inherited
from .admission import Admitted, Process


class LocalJob(Door):
    needs_ledger = True

    def __init__(self, process: Process, config: Config, admitted: Admitted, trial: Trial | None) -> None:
        reaper, state, inherited, console = process
        self.spec, self.scope, ledger, self._recorder, denied = admitted
        self.state, self.config, self.step_ids = state, config, count(1)
        self._trial = trial
        self._keepers = (self._recorder, Syslog(self.spec.id), LocalNode(state, console))
        outside = Outside(reaper, None, self.scope.group and self.scope.group.parent, denied)
        presence = neighbours.arrive(self.spec.id, self.spec.user.uid)
        self.context = Context(reaper, self._beside(console), ledger, outside, inherited, presence)
        self._steps_over: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        inside = "system" if Flag.RUN_IN_JOB in config.flags else "user"
        self._inside = self.scope.child(f"step_{EXTERN}").child(inside)
        hooks, account = {}, users.ourselves()
        for hook in ROOT_HOOKS:
            listed = hooks[hook] = HookList.of_root(hook, config.hooks, self.spec, account, inherited.umask)
            listed.config_path = config.path
            listed.serial = Flag.SERIAL in config.flags and hook in NODE_HOOKS
            if config.runs_in_job(hook):
                listed.scope = self._inside
                listed.cgroup = self._inside.group.paths if self._inside.group else None
        self.job = Job(self.context, self, self._recorder, hooks)

    def _beside(self, console: Observer) -> Observer:
        return self._trial.beside(console) if self._trial else Observers(console, *self._keepers)

    def context_for(self, console: Observer, inherited: Inherited) -> Context:
        """Returns the context for a step, which may have another caller."""
        return self.context._replace(observer=self._beside(console), inherited=inherited)

    @asynccontextmanager
    async def life(self, request: EndRequest) -> AsyncIterator[Job]:
        """The job's steps are played inside this. `request` cancels it."""
        request.ending.add_done_callback(lambda _: self.job.tell(Event.RELEASE))
        request.hurry.add_done_callback(lambda _: self.job.hasten())
        with ExitStack() as afterwards:
            afterwards.callback(self._recorder.file_away)
            afterwards.callback(self.context.ledger.close)
            async with self.job.life():
                try:
                    yield self.job
                finally:
                    resolve(self._steps_over)

    async def prepare(self, cancel: asyncio.Future[Any]) -> None:
        try:
            if Flag.CONTAIN in self.config.flags:
                self._inside.create(leaf=True)
        except CgroupError as error:
            raise Problem(str(error)) from error

    async def end_steps(self) -> None:
        await first(self._steps_over)
        self.scope.thaw()

    async def clean_up(self) -> None:
        self.context.left_behind(await self.scope.destroy())

    def usage(self) -> Usage:
        return self.scope.usage()
