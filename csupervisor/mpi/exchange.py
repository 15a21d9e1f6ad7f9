"""What a step's nodes say to each other, along the edges of their tree.

A fence gathers up the tree and spreads down it, so a node sends at most three messages for one, however many
nodes there are. The root chooses among failures, so that all nodes end for the same one. No node leaves before
all are done or the step is ending: a link that closes at any other time is a failure.
"""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from itertools import count
from typing import Protocol

from ..rules.text import size
from . import tree
from .connection import MAX_DATA, Messages, Violation
from .desk import Answer, Desk, Reply, is_meeting
from .layout import Layout

PARTING_SECONDS = 1
MAX_REQUESTS = 4096  # of one node, that the desk has yet to answer


class Fence(IntEnum):
    """Fences of one kind happen in the same order on all nodes."""

    JOINED = 0
    PMI = 1
    PMIX = 2
    DONE = 3


class Type(IntEnum):
    GATHER = 0  # fence; data
    SPREAD = 1  # fence; data
    PROPOSE = 2  # an ending, on its way to the root
    END = 3  # an ending, on its way to all
    LEFT = 4  # rank, how often it had initialized
    ASK = 5  # rank, the asking node, its tag
    ANSWER = 6  # status, the asking node, its tag; data
    REQUEST = 7  # -, the asking node, its tag; a request, on its way to the root's desk
    REPLY = 8  # status, the asking node, its tag; data


class Listener(Protocol):
    def broken(self, reason: str) -> None:
        """The exchange cannot go on."""

    def ended(self, ending: bytes) -> None:
        """The step ends everywhere. Called at most once."""

    def left(self, rank: int, inits: int) -> None:
        """A rank has exited well, having initialized fewer times than any before it."""

    def asked(self, rank: int, node: int, tag: int) -> None:
        """A node wants the data of one of our ranks."""

    def answered(self, status: int, tag: int, data: bytes) -> None: ...


class Exchange:
    def __init__(self, layout: Layout, listener: Listener) -> None:
        self._layout, self._listener = layout, listener
        self._parent = tree.parent(layout.here) if layout.here else None
        self._children = tree.children(layout.here, len(layout.nodes))
        self._links: dict[int, Messages] = {}
        self._parts: defaultdict[int, dict[int, bytes]] = defaultdict(dict)  # by fence and node
        self._released: dict[int, Callable[[bytes], None]] = {}
        self._ending: bytes | None = None
        self._fewest_inits: int | None = None
        self._done = False
        self._desk = Desk()  # only the root's is used
        self._tags = count()
        self._requests: dict[int, Reply] = {}

    def attach(self, node: int, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link = self._links[node] = Messages(sock, partial(self._receive, node), partial(self._lost, node))
        if self._ending is not None:
            link.send(Type.END, data=self._ending)

    async def close(self) -> None:
        links = list(self._links.values())
        self._done = True
        try:
            for link in links:
                link.finish()
            if links:
                await asyncio.wait([link.closed for link in links], timeout=PARTING_SECONDS)
        finally:
            for link in links:
                link.close()

    def fence(self, fence: Fence, data: bytes, released: Callable[[bytes], None]) -> None:
        """`released` gets the data of all nodes, end to end. Only then may the next of its kind begin."""
        self._released[fence] = released
        self._gather(fence, self._layout.here, data)

    def barrier(self, fence: Fence, data: bytes = b"") -> asyncio.Future[bytes]:
        passed: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self.fence(fence, data, passed.set_result)
        return passed

    def propose(self, ending: bytes) -> None:
        """End the step so, unless another node was first."""
        if self._parent in self._links:
            self._links[self._parent].send(Type.PROPOSE, data=ending)
        else:
            self.end(ending)

    def end(self, ending: bytes, source: int | None = None) -> None:
        """End the step so, at once."""
        if self._ending is None:
            self._ending = ending
            for link in self._links_but(source):
                link.send(Type.END, data=ending)
            self._listener.ended(ending)

    def leave(self, rank: int, inits: int, source: int | None = None) -> None:
        """Only news travels, so a link carries this once or twice and not once for each rank."""
        if self._fewest_inits is None or inits < self._fewest_inits:
            self._fewest_inits = inits
            for link in self._links_but(source):
                link.send(Type.LEFT, rank, inits)
            self._listener.left(rank, inits)

    def ask(self, rank: int, node: int, tag: int) -> None:
        if (there := self._layout.node_of[rank]) == self._layout.here:
            self._listener.asked(rank, node, tag)
        elif link := self._links.get(tree.towards(self._layout.here, there)):
            link.send(Type.ASK, rank, node, tag)

    def answer(self, status: int, node: int, tag: int, data: bytes) -> None:
        if node == self._layout.here:
            self._listener.answered(status, tag, data)
        elif link := self._links.get(tree.towards(self._layout.here, node)):
            link.send(Type.ANSWER, status, node, tag, data)

    def request(self, data: bytes, reply: Reply) -> None:
        """Put a request to the step's desk."""
        if is_meeting(data):
            reply = partial(self._met, reply)
        if len(self._requests) >= MAX_REQUESTS:
            return reply(Answer.FULL, b"")
        self._requests[tag := next(self._tags)] = reply
        self._pass_request(self._layout.here, tag, data)

    def _met(self, reply: Reply, status: int, data: bytes) -> None:
        """If one node were turned away with an error, the others would wait for it for ever."""
        if status == Answer.FULL:
            limit = f"{size(MAX_DATA)} over all its nodes, and {MAX_REQUESTS} open requests from each"
            self._listener.broken(f"no room for a fence among listed ranks; the limits are {limit}")
        else:
            reply(status, data)

    def _pass_request(self, node: int, tag: int, data: bytes) -> None:
        if self._parent is None:
            self._desk.serve(data, partial(self._pass_reply, node, tag))
        elif link := self._links.get(self._parent):
            link.send(Type.REQUEST, 0, node, tag, data)

    def _pass_reply(self, node: int, tag: int, status: int, data: bytes) -> None:
        if node == self._layout.here:
            self._requests.pop(tag)(status, data)
        elif link := self._links.get(tree.towards(self._layout.here, node)):
            link.send(Type.REPLY, status, node, tag, data)

    def _links_but(self, source: int | None) -> list[Messages]:
        return [link for node, link in self._links.items() if node != source]

    def _gather(self, fence: int, node: int, data: bytes) -> None:
        parts = self._parts[fence]
        parts[node] = data
        if len(parts) <= len(self._children):
            return
        del self._parts[fence]
        if (total := sum(map(len, parts.values()))) > MAX_DATA:
            fault = f"the ranks put {size(total)} into one fence"
            self._listener.broken(f"{fault}; the limit is {size(MAX_DATA)}")
        elif self._parent is None:
            self._spread(fence, b"".join(parts.values()))
        elif link := self._links.get(self._parent):
            link.send(Type.GATHER, fence, data=b"".join(parts.values()))

    def _spread(self, fence: int, data: bytes) -> None:
        self._done |= fence == Fence.DONE
        for link in self._links_but(self._parent):
            link.send(Type.SPREAD, fence, data=data)
        self._released.pop(fence)(data)

    def _receive(self, source: int, type: int, a: int, b: int, c: int, data: bytes) -> None:
        match type:
            case Type.GATHER:
                self._gather(a, source, data)
            case Type.SPREAD:
                self._spread(a, data)
            case Type.PROPOSE:
                self.propose(data)
            case Type.END:
                self.end(data, source)
            case Type.LEFT:
                self.leave(a, b, source)
            case Type.ASK:
                self.ask(a, b, c)
            case Type.ANSWER:
                self.answer(a, b, c, data)
            case Type.REQUEST:
                self._pass_request(b, c, data)
            case Type.REPLY:
                self._pass_reply(b, c, a, data)

    def _lost(self, node: int, violation: Violation | None) -> None:
        del self._links[node]
        if not self._done and self._ending is None:
            what = violation or f"lost its connection with {self._layout.host}"
            self._listener.broken(f"the supervisor on {self._layout.nodes[node]} {what}")
