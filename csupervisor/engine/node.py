"""The node that `run` and `alloc` play: draining it, and recovering its jobs."""

from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.text import printable
from ..store.node import Node
from ..store.state import State
from .recovery import Recovery


class LocalNode(Observer):
    def __init__(self, state: State, console: Observer) -> None:
        self._node, self._console = Node(state), console

    def drain(self, reason: str) -> None:
        try:
            self._node.drain(printable(reason))
        except Problem as problem:
            self._console.notice(f"the drain could not be stored: {problem}")


async def recover_local_jobs(recovery: Recovery, *, only_trials: bool = False) -> list[bool]:
    """What is owed under craned is left to those who can drain the cluster's node."""
    node = LocalNode(recovery.state, recovery.log)
    return await recovery.run(
        lambda head: None if head.under_craned or (only_trials and not head.trial) else node
    )
