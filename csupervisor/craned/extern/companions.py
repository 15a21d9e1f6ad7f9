"""The Prolog and Epilog of a site without RunInJob, whose config names `csupervisor-prolog` or `-epilog`.

The job runs them as it would under RunInJob, but outside its cgroup and when craned calls: the Prolog at the
first step, and the Epilog after the front has exited. craned keeps the job's resources until that call returns.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial

from ...config import document
from ...config.companions import expanded
from ...config.document import READ_SECONDS
from ...config.scripts import read_head, why_passed_over
from ...engine.job import Job
from ...engine.owed import File
from ...procs.offload import NoAnswer, compute
from ...procs.scopes import Scope
from ...procs.waiting import Backoff, first, owned_tasks, resolve
from ...rules.header import parse_header
from ...rules.hooks import Hook, HookConfig, policy
from ...rules.lifecycle import Event, Phase
from .. import files, sockets
from ..admission import Message
from ..setup import Worker
from .bell import Bell

MARGIN_SECONDS = 2  # before craned's own timeout, at which it would kill the companion and drain the node
DRAIN_SECONDS = 0.5  # for cranectld to take the drain of a script that hangs


class Companions:
    def __init__(self, worker: Worker, job_id: int) -> None:
        self._worker, self._job_id, self.hooks = worker, job_id, HookConfig()
        self.chosen = document.chosen_path(None, os.environ)
        self.config_path = self.chosen or document.DEFAULT_PATH
        loop = asyncio.get_running_loop()
        self.awaiting_craned: asyncio.Future[None] = loop.create_future()  # to call for the Epilog
        self.call_seconds = 300  # for craned to call the Epilog's companion
        self._called: asyncio.Future[None] = loop.create_future()
        self._perhaps_called: asyncio.Future[None] = loop.create_future()  # by a companion with no job id
        self._flags: dict[Hook, File] = {}  # no entries of the ledger: they hold for our recovery too
        self._flag_left: File | None = None  # for a companion that we have stopped waiting for
        self._bells: dict[Hook, Bell] = {}

    def __bool__(self) -> bool:
        return bool(self.hooks.paths)

    def take_on(self, hooks: HookConfig, stack: ExitStack) -> None:
        """Tell those in the config that we run their scripts. After an OSError they would lack our variables."""
        self.hooks = hooks
        stack.callback(self._remove_flags)
        for hook in self.hooks.paths:
            os.close(files.create(path := sockets.flag_path(self._job_id, hook), 0o600))
            self._flags[hook] = File.just_made(path)
            with suppress(OSError):  # its companion then calls through the job's socket
                self._bells[hook] = Bell(path, stack)

    def serve(self, answer: Callable[[Message], Awaitable[object]]) -> None:
        """Take a call through the FIFOs as one through the job's socket."""
        for hook, bell in self._bells.items():
            self._worker.tasks.create_task(bell.serve(partial(answer, Message(hook=hook))))

    async def prolog_may_requeue(self) -> bool:
        """Returns whether a script of the Prolog has that rule now."""

        def look() -> bool:
            scripts = expanded(self.hooks.scripts(Hook.PROLOG), self.config_path)
            live = (script for script in scripts if not why_passed_over(script))
            return any(policy(script, parse_header(read_head(script.path))).requeues for script in live)

        try:
            return await compute(self._worker.reaper, look, READ_SECONDS)
        except NoAnswer:  # the Prolog will say what is wrong
            return True

    def leave_epilog_to_companion_if_we_die(self) -> None:
        """It could not be written down, so no recovery would run it."""
        if flag := self._flags.get(Hook.EPILOG):
            with suppress(OSError):  # it is then lost with us
                os.truncate(flag.path, 1)
                self._flags[Hook.EPILOG] = File.just_made(flag.path)

    def _remove_flags(self) -> None:
        for flag in self._flags.values():
            flag.remove()

    async def answer(self, job: Job, hook: Hook, *, may_be_for_another: bool = False) -> None:
        """Keep craned waiting until the hook is over and its drain taken.

        craned's timeout is for all the scripts together, and ours for each. So scripts that are within their
        time may outlast this. Steps and later jobs still wait for them.
        """
        seconds = self.hooks.timeout(hook)
        margin = min(MARGIN_SECONDS, seconds / 2)
        if hook is Hook.PROLOG:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds - margin):
                    await job.admit()
                    await self._worker.ctld.settled()
            return
        if may_be_for_another:
            resolve(self._perhaps_called)
        else:
            resolve(self._called)
            if self._flag_left:  # its companion has come after all
                self._flag_left.remove()
            job.tell(Event.RELEASE)
        try:
            async with asyncio.timeout(seconds - margin):
                await job.until(lambda: job.phase is Phase.ENDED)
        except TimeoutError:
            # A script that hangs would time out just after craned had given its devices to the next job.
            await job.bring_timeout_forward(due_in=margin + MARGIN_SECONDS, to=margin - DRAIN_SECONDS)
        await self._worker.ctld.settled()

    async def wait_for_epilog_call(self, job: Scope | None) -> None:
        if Hook.EPILOG in self._flags:
            resolve(self.awaiting_craned)
            await self._keep_flag(job, self._called, self._perhaps_called)

    async def outlast_epilog_call(self, job: Scope | None) -> None:
        """If the call was another job's, this job's companion is yet to come, and must not run the scripts again."""
        if Hook.EPILOG in self._flags and self._perhaps_called.done():
            await self._keep_flag(job, self._called)

    async def _keep_flag(self, job: Scope | None, *calls: asyncio.Future[None]) -> None:
        """craned removes the job's cgroup after its Epilog list, so from then on no call can come."""
        async with owned_tasks() as tasks:
            removal = tasks.create_task(_removed(job))
            await first(*calls, removal, timeout=self.call_seconds)
            if not any(future.done() for future in (removal, *calls)):
                with suppress(OSError):  # it stays, and tells a companion that comes after us to run nothing
                    os.truncate(path := self._flags.pop(Hook.EPILOG).path, 0)
                    self._flag_left = File.just_made(path)


async def _removed(job: Scope | None) -> None:
    async for _ in Backoff(shortest=0.25, longest=2):
        if job and job.lost:
            return
