"""Talking to cranectld as craned does, for what craned has no call for: draining, and failing a new job."""

import asyncio
import os
import time
from typing import Any

from ...config.cluster import controller
from ...procs.reaper import Reaper
from ...rules.events import Observer
from ...rules.outcome import Result, Status
from ...rules.text import printable
from ..log import Log
from .settings import NodeSettings, retry_seconds

SERVICE = "/crane.grpc.CraneCtldForInternal"
CALL_SECONDS = 5
LONGEST_PAUSE_SECONDS = 5


class Ctld(Observer):
    """Nothing is read or imported until there is something to say."""

    def __init__(self, reaper: Reaper, node: NodeSettings, log: Log) -> None:
        self._reaper, self._node, self._log = reaper, node, log
        self._last: asyncio.Task[None] | None = None
        self._give_up_at = 0.0
        self.undelivered: list[str] = []

    def drain(self, reason: str) -> None:
        self._give_up_at = time.monotonic() + retry_seconds()
        self.undelivered.append(reason)
        if self._last is None or self._last.done():
            self._last = asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        from .messages import make

        while self.undelivered:  # in order: cranectld keeps the first reason
            reason = printable(self.undelivered[0])
            request = make("Drain", craned_id=self._node.craned_id, drain=True, reason=reason)
            if not await self._call("UpdateNodeDrainState", request):
                self._log.write("error", f"the node was NOT drained; drain it by hand: {reason}")
            del self.undelivered[0]

    def hand_over(self) -> tuple[str, ...]:
        """Stop trying, and return the reasons that cranectld has not had."""
        if self._last:
            self._last.cancel()
        reasons, self.undelivered, self._last = tuple(self.undelivered), [], None
        return reasons

    async def settled(self) -> None:
        """Until every drain has been delivered or given up."""
        if self._last:
            await asyncio.shield(self._last)

    async def fail_job(self, job_id: int, result: Result) -> bool:
        """In place of the extern step's `Running`. craned would not pass this on."""
        from .reporter import status_change

        if not self.undelivered:
            self._give_up_at = time.monotonic() + retry_seconds()
        await self.settled()  # or the scheduler could send the next job here first
        change = status_change(job_id, 0, Status.Failed, result)
        change.craned_id = self._node.craned_id
        # A long deadline: a slow cranectld would take a repeat for the end of the job's clean-up.
        return await self._call("StepStatusChange", change, max(CALL_SECONDS, retry_seconds()))

    async def _call(self, method: str, request: Any, timeout: float = CALL_SECONDS) -> bool:
        from . import rpc
        from .dial import dial

        pause, logged = 0.25, ""
        while True:
            try:
                name, address, port = controller(os.environ)
                channel = await dial(self._reaper, name, port, self._node.tls, address)
                try:
                    accepted = await rpc.call(channel, f"{SERVICE}/{method}", request, timeout)
                finally:
                    channel.close()
            except Exception as error:  # a bad config too: it may be mended while we try
                why = rpc.explain(error)
            else:
                self._log.write(
                    "info" if accepted else "error", f"cranectld answered {method}: ok={accepted}"
                )
                return accepted
            left = self._give_up_at - time.monotonic()
            if left <= 0:
                self._log.write("error", f"cannot reach cranectld for {method}; giving up: {why}")
                return False
            if why != logged:
                self._log.write(
                    "error", f"cannot reach cranectld for {method}; trying for {left:.0f} s: {why}"
                )
            await asyncio.sleep(min(pause, left))
            pause, logged = min(pause * 2, LONGEST_PAUSE_SECONDS), why
