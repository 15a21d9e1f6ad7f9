"""This host as a cluster's node: what cranectld says of it, and the drains that were sent from here."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

from ..config import document as siteconfig
from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.events import Observer
from ..rules.node import NodeReport
from ..rules.text import message, printable
from ..store import records
from ..store.drains import OWED, Drains, LastSent, Sent, last_sent, note_resumed, note_sent
from ..store.state import State
from .cluster import this_node
from .output import local_time, timestamp

IN_FLIGHT_NS = 5 * 10**9  # a job that was placed before a drain may arrive just after it
NO_REASON = "cranectld has this node drained; `cinfo -R` shows why"


class Remote(Protocol):
    """The node at cranectld, which is another door's business. Both raise Problem if it cannot be reached."""

    async def report(self) -> NodeReport: ...

    async def set_drained(self, drained: bool, reason: str) -> bool: ...


Connect = Callable[[str], Remote]  # by the node's name


class ClusterView:
    def __init__(self, state: State, connect: Connect) -> None:
        self._state, self._connect, self._drains = state, connect, Drains(state, OWED, Observer())
        self._name = os.uname().nodename  # as craned has it
        self._report: NodeReport | None = None
        self._error = ""  # why there is no report

    @cached_property
    def _remote(self) -> Remote:
        return self._connect(self._name)

    @cached_property
    def _sent(self) -> LastSent:
        try:
            return last_sent(self._state)
        except Problem as problem:
            to_stderr(message(str(problem)))
            return LastSent()

    @cached_property
    def _last_arrival(self) -> int:
        return max(
            (one.order for one in records.listing(self._state) if one.part == records.EXTERN_PART), default=0
        )

    def has_this_host(self, env: Mapping[str, str]) -> bool:
        if self._sent.drains or self._drains.pending() or self._last_arrival:
            return True
        with suppress(Problem):  # `check` tells of that
            return this_node(siteconfig.load(siteconfig.chosen_path(None, env))) is not None
        return False

    async def ask(self) -> None:
        sent = self._sent  # first, so that a drain which is sent meanwhile is not taken to be over
        try:
            self._report = await self._remote.report()
        except Problem as problem:
            self._error = str(problem)
        if (
            self._report
            and not self._report.drained
            and sent.drains
            and sent.drains[-1].order >= sent.resumed
        ):
            self._keep(lambda: note_resumed(self._state, sent.drains[-1]))

    async def drain(self, reason: str) -> None:
        await self._set_drained(True, reason)
        self._keep(lambda: note_sent(self._state, self._name, reason, by_administrator=True))

    async def resume(self) -> None:
        """A drain that is still owed would undo it, and so is given up."""
        owed = self._drains.pending()
        await self._set_drained(False, "resumed by csupervisor node")
        for name, drain in owed.items():
            self._drains.strike(name)
            to_stderr(message(f"a drain that cranectld had not yet taken is given up: {drain.reason}"))

    async def _set_drained(self, drained: bool, reason: str) -> None:
        failed = f"node {self._name} was not {'drained' if drained else 'resumed'}"
        if os.geteuid():
            raise Problem(f"{failed}: --cluster needs root")
        try:
            if not await self._remote.set_drained(drained, reason):
                is_down = (await self._remote.report()).activity == "DOWN"
                raise Problem(
                    "cranectld refuses" + (" while the node is down; start craned" if is_down else "")
                )
        except Problem as problem:
            raise Problem(f"{failed}: {problem}") from problem

    def _keep(self, write: Callable[[], None]) -> None:
        """A sick node's disk is no reason to say that cranectld has refused."""
        try:
            write()
        except Problem as problem:
            to_stderr(message(str(problem)))

    def _stands(self, sent: Sent) -> bool:
        """Without cranectld's word, a job that has arrived since is the sign of a resume."""
        if self._report and not self._report.drained:
            return False
        return sent.order >= max(self._sent.resumed, self._last_arrival - IN_FLIGHT_NS)

    @property
    def has_jobs(self) -> bool:
        return bool(self._report and self._report.activity in ("MIX", "ALLOC"))

    def reasons(self) -> list[str]:
        """Returns why the node is drained, or is about to be. cranectld's own reason comes first."""
        found = [sent.reason for sent in self._sent.drains if self._stands(sent)]
        if self._report and self._report.drained:
            found = [self._report.reason, *found] if self._report.reason else found or [NO_REASON]
        found += [drain.reason for drain in self._drains.pending().values()]
        return list(dict.fromkeys(map(printable, found)))

    def as_json(self) -> dict[str, Any]:
        drains = [
            {
                "reason": printable(sent.reason),
                "sent": timestamp(sent.time),
                "resumed": not self._stands(sent),
            }
            for sent in self._sent.drains
        ]
        for drain in self._drains.pending().values():
            drains.append({"reason": printable(drain.reason), "sent": None, "resumed": False})
        report, told = self._report, dict[str, Any](state=None, drained=None, reason=None)
        if report:
            told = {"state": report.state, "drained": report.drained, "reason": report.reason or None}
        return {"node": self._name, **told, "error": self._error or None, "drains": drains}

    def as_text(self) -> Iterator[str]:
        if not (report := self._report):
            yield f"The state of the cluster's node {self._name} is not known: {self._error}"
        else:
            also = ", and drained" if report.drained and report.state != "DRAIN" else ""
            yield f"The cluster's node {self._name} is {report.state}{also}, cranectld says."
            if report.drained:
                yield f"  reason: {report.reason or 'not told; `cinfo -R` shows it'}"
        for sent in self._sent.drains:
            over = "" if self._stands(sent) else ", since resumed or forgotten"  # by a restart of cranectld
            yield f"  sent {local_time(sent.time)}{over}: {sent.reason}"
        yield from (f"  not yet taken: {drain.reason}" for drain in self._drains.pending().values())
        if self.reasons():
            yield "  To resume it: csupervisor node resume --cluster"
        else:
            yield "  To drain it: csupervisor node drain --cluster --reason TEXT"
