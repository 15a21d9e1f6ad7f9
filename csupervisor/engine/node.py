"""Draining the node that `run` and `alloc` play."""

from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.text import printable
from ..store.node import Node
from ..store.state import State


class LocalNode(Observer):
    def __init__(self, state: State, console: Observer) -> None:
        self._node, self._console = Node(state), console

    def drain(self, reason: str) -> None:
        try:
            self._node.drain(printable(reason))
        except Problem as problem:
            self._console.notice(f"the drain could not be stored: {problem}")
