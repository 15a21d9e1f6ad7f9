"""Drains of the cluster's node: a file for each that still matters, in one of two directories, and the last sent."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from ..rules.errors import Problem
from ..rules.events import Observer
from .directory import Blank
from .records import next_order
from .state import State

OWED = "drains"  # until cranectld has taken them
BY_EPILOGS = "epilog-drains"  # until a job finds that the node has been resumed
SENT, MOST_SENT = "sent-drains.json", 10


class Drain(NamedTuple):
    node: str
    reason: str


class Drains:
    def __init__(self, state: State | None, directory: str, log: Observer) -> None:
        self._directory, self._log = state and state.child(directory), log
        self.unstored: dict[str, Drain] = {}  # these die with us
        self._struck: set[str] = set()

    def add(self, drain: Drain) -> None:
        """It comes after all that are stored, whatever has happened to the clock."""
        last = max((int(name.removesuffix(".json")) for name in self._stored()), default=0)
        name = f"{max(time.time_ns(), last + os.getpid()):020}.json"
        try:
            if self._directory:
                return self._directory.write(name, drain, durable=True)
        except Problem as problem:
            self._log.notice(str(problem))
        self.unstored[name] = drain

    def add_or_mark(self, drain: Drain) -> None:
        """Others must learn of it. An empty file, which fits on a full disk, tells them all but the reason."""
        self.add(drain)
        with suppress(Problem):
            if self._directory and self.unstored:
                self._directory.touch(max(self.unstored))

    def finish_drafts(self) -> None:
        """A worker may have been killed as it stored one."""
        with suppress(Problem):  # they stay for the next recovery
            if directory := self._directory:
                for draft in (name for name in directory.names() if name.endswith(".json.tmp")):
                    if content := directory.read_bytes(draft):
                        directory.write_bytes(draft.removesuffix(".tmp"), content, durable=True)
                    directory.remove(draft)

    def pending(self) -> dict[str, Drain]:
        """Returns the oldest first, since cranectld keeps the first reason. An unreadable one still drains."""
        found = dict(self.unstored)
        for name in set(self._stored()) - self._struck:
            try:
                drain = self._directory and self._directory.read(name, Drain)
            except Problem as problem:
                drain = Drain("", "its reason is lost" if isinstance(problem, Blank) else str(problem))
            if drain:
                found[name] = drain
        return dict(sorted(found.items()))

    def _stored(self) -> list[str]:
        with suppress(Problem):  # `add` tells of it
            names = self._directory.standing() if self._directory else []
            return [name for name in names if name.removesuffix(".json").isdecimal()]
        return []

    def strike(self, name: str) -> None:
        """A file that cannot be read is kept, as it may be a later release's."""
        self.unstored.pop(name, None)
        self._struck.add(name)
        if directory := self._directory:
            try:
                if directory.read_bytes(name):
                    directory.read(name, Drain)
                directory.strike(name)
            except Problem:
                directory.strike(name, keep=True)


class Sent(NamedTuple):
    """A drain that cranectld has taken, for `csupervisor node`."""

    node: str
    reason: str
    time: float
    order: int  # as of records
    by_administrator: bool = False


class LastSent(NamedTuple):
    drains: tuple[Sent, ...] = ()  # the oldest first
    resumed: int = 0  # drains of a lower order are known to stand no longer


def last_sent(state: State) -> LastSent:
    return state.read(SENT, LastSent) or LastSent()


def note_sent(state: State, node: str, reason: str, *, by_administrator: bool = False) -> None:
    """A health checker that sends its drain every minute must not push out a hook's."""
    with _changing_sent(state) as last:
        drains = [*last.drains, Sent(node, reason, time.time(), next_order(state), by_administrator)]
        oldest = [sent for sent in drains if sent.by_administrator == by_administrator][:-MOST_SENT]
        kept = tuple(sent for sent in drains if sent not in oldest)
        state.write(SENT, last._replace(drains=kept), durable=True)


def note_resumed(state: State, since: Sent) -> None:
    with _changing_sent(state) as last:
        state.write(SENT, last._replace(resumed=since.order + 1), durable=True)


@contextmanager
def _changing_sent(state: State) -> Iterator[LastSent]:
    with state.locked(f"{SENT}.lock") as held:
        if not held:
            raise Problem(f"{state.path}/{SENT} is being written by another process, and is left as it is")
        yield last_sent(state)
