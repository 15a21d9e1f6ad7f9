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
        stack.callback(self._disclaim)
        for hook in self.hooks.paths:
            os.close(files.create(path := sockets.claim_path(self._job_id, hook), 0o600))
            self._claims[hook] = files.Own(path)

    def _disclaim(self) -> None:
        for claim in self._claims.values():
            claim.remove()

    async def answer(self, job: Job, hook: Hook) -> None:
        """Until the hook is over and its drain taken, or craned's patience is. Steps and later jobs still wait."""
        seconds = self.hooks.timeout(hook)
        with suppress(TimeoutError):
            async with asyncio.timeout(max(seconds - MARGIN_SECONDS, seconds / 2)):
                if hook is Hook.PROLOG:
                    await job.admit()
                else:
                    resolve(self._called)
                    job.tell(Event.RELEASE)
                    await job.until(lambda: job.phase is Phase.ENDED)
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
