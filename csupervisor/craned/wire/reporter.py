"""Status reports to craned: one at a time, in order, and repeated unchanged until it has them."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from ...procs.channel import Channel
from ...procs.waiting import Backoff
from ...rules.outcome import Result, Status
from ...rules.text import printable
from ..log import Log
from . import rpc
from .messages import make

METHOD = "/crane.grpc.Craned/StepStatusChange"
# A restarted craned may free the step as soon as it has asked for our status, and 2 s later it kills us.
LONGEST_PAUSE_SECONDS = 0.5


def status_change(job_id: int, step_id: int, status: Status, result: Result | None = None) -> Any:
    change = make("StatusChange", job_id=job_id, step_id=step_id, new_status=status)
    change.timestamp.seconds, change.timestamp.nanos = divmod(time.time_ns(), 10**9)
    if result:
        change.exit_code, change.reason = result.code, printable(result.reason)
    if result and status is Status.Completing:
        change.final_status = result.status
    return change


class Reporter:
    def __init__(self, path: str, job_id: int, step_id: int, log: Log, tasks: asyncio.TaskGroup) -> None:
        self._channel = Channel(path=path, codec=rpc.CODEC)
        self._ids, self._log, self._tasks = (job_id, step_id), log, tasks
        self.last: asyncio.Task[None] | None = None
        self.unheard: Status | None = None  # a report that craned has failed to take, between attempts

    def send(self, status: Status, result: Result | None = None) -> asyncio.Task[None]:
        """Returns a task that ends when craned has this report."""
        change = status_change(*self._ids, status, result)
        self.last = self._tasks.create_task(self._deliver(change, self.last))
        return self.last

    async def _deliver(self, change: Any, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        status, logged = Status(change.new_status), False
        async for _ in Backoff(shortest=0.05, longest=LONGEST_PAUSE_SECONDS):
            self.unheard = None
            try:
                # No deadline: after one, a craned that was only slow would hear `Running` twice.
                if await rpc.call(self._channel, METHOD, change):
                    self._log.write("debug", f"craned has the report {status.name}")
                    return
                why = "it refused"
            except Exception as error:  # whatever it is, the result must not be lost to it
                why = rpc.explain(error)
            if not logged:
                self._log.notice(f"cannot report {status.name} to craned, and will keep trying: {why}")
            with suppress(Exception):
                self._channel.close()
            self.unheard, logged = status, True

    def stop(self) -> None:
        if self.last:
            self.last.cancel()  # and so those that it waits for
