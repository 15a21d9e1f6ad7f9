"""Drains of the cluster's node that cranectld has not yet taken: one file each, in `drains/`."""

import time
from typing import NamedTuple

from ..rules.errors import Problem
from ..rules.events import Observer
from .state import State


class Drain(NamedTuple):
    node: str
    reason: str


class OwedDrains:
    def __init__(self, state: State | None, log: Observer) -> None:
        self._state, self._log = state, log
        self.unstored: dict[str, Drain] = {}  # these die with us

    def add(self, drain: Drain) -> None:
        name = f"{time.monotonic_ns():020}.json"
        try:
            if self._state:
                return self._state.child("drains").write(name, drain, durable=True)
        except Problem as problem:
            self._log.notice(str(problem))
        self.unstored[name] = drain

    def pending(self) -> dict[str, Drain]:
        """Oldest first, since cranectld keeps the first reason. One that cannot be read still drains."""
        found = dict(self.unstored)
        for name in self._stored():
            try:
                drain = self._state.child("drains").read(name, Drain) if self._state else None
            except Problem as problem:
                drain = Drain("", str(problem))
            if drain:
                found[name] = drain
        return dict(sorted(found.items()))

    def _stored(self) -> list[str]:
        try:
            names = self._state.child("drains").names() if self._state else []
        except Problem:  # `add` has told of it
            return []
        return [name for name in names if name.removesuffix(".json").isdecimal()]

    def strike(self, name: str) -> None:
        if not self.unstored.pop(name, None) and self._state:
            self._state.child("drains").remove(name)
