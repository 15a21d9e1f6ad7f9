"""A local job: what cranectld and craned would give the engine, and do for it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from itertools import count
from typing import Any

from cgroup import CgroupError, Usage

from ..config.hooks import Config, Flag
from ..engine import neighbours
from ..engine.console import Console
from ..engine.context import Context
from ..engine.job import Door, Job
from ..engine.node import LocalNode
from ..engine.scripts import HookList
from ..engine.step import Step, cpu_seconds_of_children
from ..engine.streams import append_as
from ..engine.trial import Trial
from ..engine.watch import Sight, Watch
from ..procs import users
from ..procs.ending import EndRequest
from ..procs.outside import Outside
from ..procs.syslog import Syslog
from ..procs.waiting import first, resolve
from ..rules.errors import Problem
from ..rules.events import Observer, Observers
from ..rules.hooks import NODE_HOOKS, ROOT_HOOKS
from ..rules.lifecycle import Event
from ..rules.outcome import Result
from ..rules.report import Asked, report
from ..rules.spec import EXTERN, Inherited
from ..store.state import State
from . import plan
from .admission import Admitted, Process
from .request import Request


class LocalJob(Door):
    needs_ledger = gives_the_result = True
    state: State

    def __init__(self, process: Process, config: Config, admitted: Admitted, trial: Trial | None) -> None:
        reaper, state, inherited, console = process
        self.spec, self.scope, ledger, self._recorder, denied, self.gpus = admitted
        self.state, self.config, self.step_ids = state, config, count(1)
        self._trial, self._watch, self.was_not_honoured = trial, Watch(state.path), False
        self.began = 0.0  # when its time limit began to run, by the monotonic clock
        self.steps: set[Step] = set()  # that are under way
        self.output = ""  # the file of the first task's stdout under `run`, if it has one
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
        self.job = Job(self.context, self, self._recorder, self.spec, hooks, config.settings)

    def _beside(self, console: Observer) -> Observer:
        hearers = (self._trial.beside(console),) if self._trial else (console, *self._keepers)
        return Observers(*hearers, self._watch)

    def _sight(self) -> Sight:
        seen = self.job.sight()._replace(steps=tuple(step.sight() for step in self.steps))
        ended = cpu_seconds_of_children()
        if self.scope.group:
            return seen._replace(cgroup=self.scope.group.paths, ended_cpu_seconds=ended)
        return seen._replace(pids=tuple(self.scope.whole_tree()), ended_cpu_seconds=ended)

    async def report(self, request: Request, result: Result, console: Console) -> None:
        """End the job's output file with its report, or else print that on stderr."""
        limits, began = plan.limits(request), self.began or time.monotonic()
        asked = Asked(request.time or 0, limits.cpus, limits.memory)
        words = report(self.spec.id, result, time.monotonic() - began, asked, self.job.used())
        if self.output:
            user = self.spec.user._replace(confinement=self.job.provision.confinement)
            await append_as(self.context, user, self.output, b"\n" + words)
        else:
            console.write(words)

    def context_for(self, console: Observer, inherited: Inherited) -> Context:
        """Returns the context for a step, which may have another caller."""
        return self.context._replace(observer=self._beside(console), inherited=inherited)

    @asynccontextmanager
    async def life(self, request: EndRequest) -> AsyncIterator[Job]:
        """The job's steps are played inside this. `request` cancels it."""
        request.ending.add_done_callback(lambda _: self.job.tell(Event.RELEASE))
        request.hurry.add_done_callback(lambda _: self.job.hasten())
        self._watch.open(self.spec.id, self.spec.user.uid, self._sight)
        with ExitStack() as afterwards:
            afterwards.callback(self._watch.close)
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

    async def limit_processes(self, most: int) -> None:
        assert self.scope.group
        self.scope.group.limit_processes(most, beneath=self.scope.group.parent.parent)

    def cannot_honour(self, reason: str, error: Exception) -> None:
        self.was_not_honoured = True
        self.context.observer.notice(f"{self.config.path}: {reason}")

    async def end_steps(self) -> None:
        await first(self._steps_over)
        self.scope.thaw()

    async def clean_up(self) -> None:
        self.context.left_behind(await self.scope.destroy())

    def usage(self) -> Usage:
        return self.scope.usage()
