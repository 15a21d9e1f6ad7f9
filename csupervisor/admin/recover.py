"""`csupervisor recover`."""

import asyncio
import os
from collections.abc import Callable
from typing import Protocol

from ..engine.console import Console
from ..engine.node import recover_local_jobs
from ..engine.recovery import Recovery
from ..procs import inheritance
from ..procs.reaper import Reaper
from ..procs.signals import cancel_signals
from ..procs.stderr import to_stderr
from ..procs.waiting import owned_tasks
from ..store.state import State


class Cluster(Protocol):
    """This node as a part of its cluster, which is another door's business."""

    async def recover(self) -> list[bool]: ...

    async def drains_taken(self) -> bool: ...


async def recover(state: State, join_cluster: Callable[[Recovery, asyncio.TaskGroup], Cluster]) -> int:
    inherited, console = inheritance.take(), Console(to_stderr, terminal=os.isatty(2))
    recovery = Recovery(reaper := Reaper(state.owner.id), state, inherited, console)
    for number in cancel_signals():
        reaper.signals.handle(number, lambda _: console.notice("epilogs are never cut short; please wait"))
    async with owned_tasks() as tasks:
        cluster = join_cluster(recovery, tasks)
        if not (results := await cluster.recover() + await recover_local_jobs(recovery)):
            console.notice("nothing to recover")
        for number in cancel_signals():
            reaper.signals.handle(number, lambda arrived: os._exit(128 + arrived))
        if not await cluster.drains_taken():
            console.notice("cranectld has not taken the node's drain; it stays owed, for the next job")
            return 1
    return 0 if all(results) else 1
