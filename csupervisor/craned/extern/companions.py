"""The Prolog and Epilog of a site without RunInJob, whose config names `csupervisor-prolog` or `-epilog`.

The job runs them as it would under RunInJob, but outside its cgroup and when craned calls: the Prolog at the
first step, and the Epilog after the front has exited. craned keeps the job's resources until that call returns.
"""

import asyncio
import os
from contextlib import ExitStack, suppress

from ...config import document
from ...config.companions import NAMES, is_companion
from ...config.hooks import interpret
from ...engine.job import Job
from ...procs.scopes import Scope
from ...procs.waiting import Backoff, first, resolve
from ...rules.errors import Problem
from ...rules.hooks import Hook, HookConfig
from ...rules.lifecycle import Event, Phase
from .. import files, sockets
from ..parts import Node

CALL_SECONDS = 300  # for craned to call the Epilog's companion
MARGIN_SECONDS = 2  # before craned's own timeout, at which it would kill the companion and drain the node
DRAIN_SECONDS = 0.5  # for cranectld to take the drain of a script that hangs


class Companions:
    def __init__(self, node: Node, job_id: int, sent: HookConfig) -> None:
        """`sent` are the hooks in craned's frame, which has a Prolog or Epilog only under RunInJob."""
        self._node, self._job_id = node, job_id
        chosen = document.chosen_path(None, os.environ)
        self.config_path = chosen or document.DEFAULT_PATH
        self.hooks = HookConfig() if any(map(sent.scripts, NAMES)) else self._configured(chosen)
        loop = asyncio.get_running_loop()
        self.awaiting_craned: asyncio.Future[None] = loop.create_future()  # to call for the Epilog
        self._called: asyncio.Future[None] = loop.create_future()
        self._claims: dict[Hook, files.Own] = {}

    def __bool__(self) -> bool:
        return bool(self.hooks.paths)

    def _configured(self, path: str | None) -> HookConfig:
        try:
            hooks = interpret(document.load(path)).hooks
        except Problem as problem:
            self._node.log.notice(f"cannot tell whether the config names {NAMES[Hook.PROLOG]}: {problem}")
            return HookConfig()
        named = (hook for hook in NAMES if any(map(is_companion, hooks.scripts(hook))))
        return hooks._replace(paths={hook: (NAMES[hook],) for hook in named})

    def claim(self, stack: ExitStack) -> None:
        """Or each companion would run its scripts by itself."""
        stack.callback(self._remove_claims)
        for hook in self.hooks.paths:
            os.close(files.create(path := sockets.claim_path(self._job_id, hook), 0o600))
            self._claims[hook] = files.Own(path)

    def disclaim(self) -> None:
        """Leave each companion to run its scripts by itself."""
        self._remove_claims()
        self._claims, self.hooks = {}, HookConfig()

    def _remove_claims(self) -> None:
        for claim in self._claims.values():
            claim.remove()

    async def answer(self, job: Job, hook: Hook) -> None:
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
                    await self._node.ctld.settled()
            return
        resolve(self._called)
        job.tell(Event.RELEASE)
        try:
            await asyncio.wait_for(job.until(lambda: job.phase is Phase.ENDED), seconds - margin)
        except TimeoutError:
            # A script that hangs would time out just after craned had given its devices to the next job.
            await job.bring_timeout_forward(due_in=margin + MARGIN_SECONDS, to=margin - DRAIN_SECONDS)
        await self._node.ctld.settled()

    async def wait_for_epilog_call(self, job: Scope | None) -> None:
        """craned removes the job's cgroup after its Epilog list, so from then on no call can come."""
        if Hook.EPILOG not in self._claims:
            return
        resolve(self.awaiting_craned)
        async with asyncio.TaskGroup() as tasks:
            removal = tasks.create_task(_removed(job))
            await first(self._called, removal, timeout=CALL_SECONDS)
            if removal.cancel() and not self._called.done():
                del self._claims[Hook.EPILOG]  # it stays, for a companion that comes after us


async def _removed(job: Scope | None) -> None:
    async for _ in Backoff(shortest=0.25, longest=2):
        if job and job.lost:
            return
