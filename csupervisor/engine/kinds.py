"""What a task is, between its prologs and its epilogs. This kind is a plain process; others extend it."""

import asyncio
import signal
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Protocol

from ..procs import linux
from ..procs.ending import EndRequest, end, send
from ..procs.launch import Launch
from ..procs.scopes import Scope
from ..rules.outcome import Ending, Outcome, Result
from ..rules.spec import StepSpec
from .context import Context


class RunningTask(Protocol):
    ended: asyncio.Future[Outcome]

    def signal(self, number: int, *, root_only: bool) -> None: ...

    async def end(self, ending: Ending, hurry: asyncio.Future[None]) -> None: ...

    def out_of_memory(self) -> bool: ...

    def peak_memory(self) -> int | None: ...

    def largest_process(self) -> int: ...


class TaskKind:
    async def prepare(
        self, stack: AsyncExitStack, context: Context, spec: StepSpec, user: Scope, request: EndRequest
    ) -> None:
        """Set the step up before any task prolog, or raise Refusal. `stack` unwinds after the last task."""

    def environment(self, task_id: int) -> Mapping[str, str]:
        """Returns more variables for the task and its hooks."""
        return {}

    async def start(self, context: Context, task_id: int, launch: Launch, scope: Scope) -> RunningTask:
        """The descriptors in `launch` are closed when this returns."""
        return Process(context, launch, scope)

    async def task_ended(self, task_id: int, own: Result) -> None:
        """It is called when the process has ended, and again when the task is over. An ending made here counts."""

    def cpu_seconds_elsewhere(self) -> float:
        """Returns the CPU time of tasks that are neither our children nor counted by the step's cgroup."""
        return 0.0


class Process:
    def __init__(self, context: Context, launch: Launch, scope: Scope) -> None:
        self._reaper, self._scope = context.reaper, scope
        self._earlier_kills = self._oom_kills()
        self._child = context.reaper.spawn(scope.place(launch))
        self.ended = self._child.ended

    def _oom_kills(self) -> int:
        return self._scope.group.oom_kills() if self._scope.group else 0

    def _pids(self) -> set[int]:
        return self._scope.pids(self._child.live)

    def _cruns(self) -> set[int]:
        return {pid for pid in self._pids() if linux.command_of(pid) == b"crun"}

    def _kill(self) -> None:
        send(self._child.live, signal.SIGKILL)  # it may not have joined yet
        self._scope.kill()

    def signal(self, number: int, *, root_only: bool) -> None:
        if self._child.live:
            send(self._child.live if root_only else self._pids(), number)

    async def end(self, ending: Ending, hurry: asyncio.Future[None]) -> None:
        if self._scope.group:  # without cgroups, tasks that end together share one scan of the machine
            await self._reaper.turn()
        spared = self._cruns() if ending.spares_crun else set()
        grace = ending.signal, ending.grace
        await end(self._pids, *grace, spared=spared, hurry=hurry, leader=self.ended, kill=self._kill)

    def out_of_memory(self) -> bool:
        return self._oom_kills() > self._earlier_kills

    def peak_memory(self) -> int | None:
        return self._scope.usage().peak_memory

    def largest_process(self) -> int:
        return self._child.peak_resident
