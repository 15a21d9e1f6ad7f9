"""`csupervisor recover`."""

import os
from collections.abc import Callable
from typing import Protocol

from ..containers.claims import Claims
from ..engine.console import Console
from ..engine.node import LocalNode
from ..engine.recovery import Recovery
from ..procs import inheritance
from ..procs.reaper import Reaper
from ..procs.signals import cancel_signals
from ..procs.stderr import to_stderr
from ..rules.events import Observer
from ..store.ledger import Head
from ..store.state import State


class Cluster(Protocol):
    """This node as a part of its cluster, which is another door's business."""

    def of(self, head: Head) -> Observer:
        """Whatever hears of that job's drains."""

    def remove_leftovers(self) -> int: ...

    async def drains_taken(self) -> bool: ...


async def recover(state: State, join_cluster: Callable[[Reaper, State, Observer], Cluster]) -> int:
    inherited, console = inheritance.take(), Console(to_stderr, terminal=os.isatty(2))
    reaper = Reaper(state.owner.id)
    recovery, cluster = Recovery(reaper, state, inherited, console), join_cluster(reaper, state, console)

    def node_of(head: Head) -> Observer | None:
        if not head.under_craned:
            return LocalNode(state, console)
        return None if recovery.is_live(head.job.id) else cluster.of(head)

    for number in cancel_signals():
        reaper.signals.handle(number, lambda _: console.notice("epilogs are never cut short; please wait"))
    containers = await Claims(state, reaper, console).sweep()
    recovered, stuck = await recovery.run(node_of)
    if not (cluster.remove_leftovers() or containers or recovered or stuck):
        console.notice("nothing to recover")
    for number in cancel_signals():
        reaper.signals.handle(number, lambda arrived: os._exit(128 + arrived))
    if not await cluster.drains_taken():
        console.notice(
            "cranectld has not taken the node's drain; it stays owed, for the next job or `recover`"
        )
        return 1
    return 1 if stuck or not all(containers) else 0
