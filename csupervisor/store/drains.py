"""Drains of the cluster's node that still matter: one file each, in one of two directories."""

import time
from typing import NamedTuple

from ..rules.errors import Problem
from ..rules.events import Observer
from .state import State

OWED = "drains"  # until cranectld has taken them
BY_EPILOGS = "epilog-drains"  # until a job finds that the node has been resumed


class Drain(NamedTuple):
    node: str
    reason: str


class Drains:
    def __init__(self, state: State | None, directory: str, log: Observer) -> None:
        self._state, self._directory, self._log = state, directory, log
        self.unstored: dict[str, Drain] = {}  # these die with us

    def add(self, drain: Drain) -> None:
        name = f"{time.monotonic_ns():020}.json"
        try:
            if self._state:
                return self._state.child(self._directory).write(name, drain, durable=True)
        except Problem as problem:
            self._log.notice(str(problem))
        self.unstored[name] = drain

    def pending(self) -> dict[str, Drain]:
        """Oldest first, since cranectld keeps the first reason. One that cannot be read still drains."""
        found = dict(self.unstored)
        for name in self._stored():
            try:
                drain = self._state.child(self._directory).read(name, Drain) if self._state else None
            except Problem as problem:
                drain = Drain("", str(problem))
            if drain:
                found[name] = drain
        return dict(sorted(found.items()))

    def _stored(self) -> list[str]:
        try:
            names = self._state.child(self._directory).names() if self._state else []
        except Problem:  # `add` has told of it
            return []
        return [name for name in names if name.removesuffix(".json").isdecimal()]

    def strike(self, name: str) -> None:
        if not self.unstored.pop(name, None) and self._state:
            self._state.child(self._directory).remove(name)
