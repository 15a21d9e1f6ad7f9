"""Whether the local node is drained, and why."""

from contextlib import AbstractContextManager
from typing import NamedTuple

from ..rules.errors import Problem
from .directory import Directory

MAX_REASONS = 10
FILE = "node.json"
UNWRITTEN = "drained."  # and the start of a reason: an empty file, which fits on a full disk


class Reason(NamedTuple):
    text: str
    by_administrator: bool


class NodeState(NamedTuple):
    reasons: tuple[Reason, ...]


class Node:
    def __init__(self, state: Directory) -> None:
        self._state = state

    def locked(self) -> AbstractContextManager[bool]:
        """Take the node's lock, which is only ever held across a few file operations."""
        return self._state.locked("node.lock", wait=True)

    def _load(self) -> tuple[Reason, ...]:
        return (self._state.read(FILE, NodeState) or NodeState(())).reasons

    def reasons(self) -> list[str]:
        """Returns why the node is drained, and nothing if it is not."""
        unwritten = [name.removeprefix(UNWRITTEN).replace("|", "/") for name in self._unwritten()]
        return [reason.text for reason in self._load()] + unwritten

    def _unwritten(self) -> list[str]:
        return [name for name in self._state.names() if name.startswith(UNWRITTEN)]

    def drain(self, text: str, *, by_administrator: bool = False) -> None:
        with self.locked():
            reasons = dict.fromkeys([*self._load(), Reason(text, by_administrator)])
            ordered = sorted(reasons, key=lambda reason: not reason.by_administrator)
            try:
                self._state.write(FILE, NodeState(tuple(ordered[:MAX_REASONS])), durable=True)
            except Problem:
                name = text.replace("/", "|").encode()[:240].decode(errors="ignore")
                self._state.touch(UNWRITTEN + name)

    def resume(self) -> None:
        with self.locked():
            if self._load():
                self._state.write(FILE, NodeState(()), durable=True)
            for name in self._unwritten():
                self._state.remove(name)
