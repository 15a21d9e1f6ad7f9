"""One container, from its creation to its exit.

Signals go to the processes of its cgroup, and its exit is seen on a pidfd, so neither needs the runtime. Only
the exit status does.
"""

import asyncio
import math
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

from cgroup import Cgroup, CgroupError

from ..procs import linux
from ..procs.ending import EndRequest, end, send
from ..procs.waiting import Backoff, first, readable
from ..rules.errors import Problem
from ..rules.outcome import EXIT_FAILURE, Code, Ending, Exited, Outcome, Signalled, Status, failure
from .cgroups import OomWatch
from .cri import CONTAINER_EXITED, CriError, Runtime, verbose
from .pod import FINISH_SECONDS, abandon

KILLED_SECONDS = 1  # to hear from the runtime what we know already
Start = Callable[[], Awaitable[str | None]]  # gives the container's id, or None if the step ended first


def outcome_of(exit_code: int) -> Outcome:
    """CRI gives a shell's number, so `exit 137` cannot be told from SIGKILL."""
    return Signalled(exit_code - 128) if 0 < exit_code - 128 < signal.NSIG else Exited(exit_code)


class RunningContainer:
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        runtime: Runtime,
        group: Cgroup,
        start: Start,
        flush_log: Callable[[], Awaitable[str]],
        request: EndRequest,
    ) -> None:
        """The container's cgroup is to be beneath `group`."""
        self._runtime, self._group, self._request = runtime, group, request
        self._flush_log = flush_log
        self._leader: set[int] = set()
        self._out_of_memory = False
        self._started = asyncio.get_running_loop().create_future()
        self.ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._task = tasks.create_task(self._run(start))

    def signal(self, number: int, *, root_only: bool) -> None:
        if self._started.done():
            send(self._leader if root_only else self._pids(), number)

    def _pids(self) -> set[int]:
        return self._group.pids() | self._leader  # craned moves out what is in a cgroup that it removes

    def _kill(self) -> None:
        send(self._leader, signal.SIGKILL)
        self._group.kill()

    async def end(self, ending: Ending, hurry: asyncio.Future[None]) -> None:
        await first(self._started, self._task, timeout=FINISH_SECONDS)
        if started := self._started.done():
            await end(self._pids, ending.signal, ending.grace, hurry=hurry, kill=self._kill)
        await abandon(self._task, FINISH_SECONDS if started and ending.grace else KILLED_SECONDS)
        await end(self._pids, kill=self._kill)  # a start that failed, or was cut short, may have run it

    def out_of_memory(self) -> bool:
        return self._out_of_memory

    def largest_process(self) -> int:
        return 0  # not known, since it is the runtime that waits for them

    def peak_memory(self) -> int | None:
        return self._group.usage().peak_memory

    async def _run(self, start: Start) -> None:
        try:
            with closing(OomWatch(self._group)) as watch:
                if not (container_id := await start()):
                    return
                self._started.set_result(None)
                outcome = await self._wait(container_id, watch)
            if (loss := await self._flush_log()) and outcome == Exited(0):
                raise Problem(loss)
        except Exception as error:  # whatever it was, the step must end
            reason = str(error) if isinstance(error, Problem | CgroupError) else f"internal error: {error!r}"
            result = failure(Code.SPAWN, reason)
            self._request.end(Ending(Status.Failed, signal.SIGKILL, 0, reason, result=result))
            outcome = Exited(EXIT_FAILURE)
        self.ended.set_result(outcome)

    async def _wait(self, container_id: str, watch: OomWatch) -> Outcome:
        reply = await self._status(container_id)
        pid = verbose(reply.info, "info").get("pid", 0)
        exited = reply.status.state == CONTAINER_EXITED or await self._wait_for_leader(pid)
        self._out_of_memory = watch.killed()
        # The runtime hears of the exit a little later. Without a pidfd, this is the whole wait.
        async for _ in Backoff(self._runtime.timeout if exited else math.inf, shortest=0.01, longest=1):
            if (status := (await self._status(container_id)).status).state == CONTAINER_EXITED:
                self._out_of_memory |= status.reason == "OOMKilled" or (not exited and watch.killed())
                return outcome_of(status.exit_code)
        raise Problem("the container's exit status is lost: the container runtime has not noticed its exit")

    async def _wait_for_leader(self, pid: int) -> bool:
        """Returns False, at once, where there is no pidfd to be had."""
        if (pidfd := linux.open_pidfd(pid)) is None:
            return False
        try:
            self._leader = {pid} & self._group.pids()  # or it is exiting, and in no cgroup
            await asyncio.wait_for(readable(pidfd), None if self._leader else FINISH_SECONDS)
        except TimeoutError:
            raise Problem("the container runtime started the container outside its cgroup") from None
        finally:
            self._leader = set()
            os.close(pidfd)
        return True

    async def _status(self, container_id: str) -> Any:
        """A runtime that restarts still knows how the container ended, so it is waited for."""
        async for _ in Backoff(self._runtime.timeout, shortest=0.05, longest=1):
            try:
                return await self._runtime.call("ContainerStatus", id=container_id, verbose=True)
            except CriError as error:
                failed = error
                if error.not_found:
                    break
        raise Problem(f"the container's exit status is lost: {failed}")
