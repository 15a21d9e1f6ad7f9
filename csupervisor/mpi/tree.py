"""Connecting a step's nodes in a binary tree, in the order of its node list.

Each node gives its neighbours a card through the door's relay: a port, and a secret that only they get to
see. A child connects to its parent and shows its own secret; the parent answers with its own. Each secret opens
one connection, and the port closes once the children are in.
"""

import asyncio
import hmac
import os
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

from ..procs.waiting import Backoff, first, readable
from .layout import Layout

VERSION = b"csupervisor-mpi-2"
SECRET_BYTES = 32
CARD = struct.Struct(f"!{len(VERSION)}sH{SECRET_BYTES}s")
MAX_STRANGERS = 64  # connections that have yet to show a secret
CONNECT_SECONDS = 20  # for each of a node's addresses


class Relay(Protocol):
    """How a door reaches the step's other nodes."""

    address: str  # to listen on; empty for all of this node's

    async def find(self, nodes: Sequence[str]) -> Mapping[str, list[str]]:
        """Returns the addresses of the only nodes that we will send to, or raises OSError."""

    async def send(self, node: str, card: bytes) -> bool:
        """Returns whether the step's supervisor on that node has taken our card. May raise OSError."""

    def card_of(self, node: str) -> asyncio.Future[bytes]: ...


class JoinError(Exception):
    pass


class Card(NamedTuple):
    port: int
    secret: bytes


def parent(node: int) -> int:
    return (node - 1) // 2


def children(node: int, nodes: int) -> range:
    return range(2 * node + 1, min(2 * node + 3, nodes))


def towards(here: int, there: int) -> int:
    """Returns the neighbour through which another node is reached."""
    while there > here:
        if parent(there) == here:
            return there
        there = parent(there)
    return parent(here)


Connected = Callable[[int, socket.socket], None]


async def join(layout: Layout, relay: Relay, seconds: float, connected: Connected) -> None:
    """Hand over a socket to each neighbour as it comes, so that it hears if another does not."""
    await _Joining(layout, relay, connected).run(seconds)


class _Joining:
    def __init__(self, layout: Layout, relay: Relay, connected: Connected) -> None:
        self._layout, self._relay, self._hand_over = layout, relay, connected
        self._below = children(layout.here, len(layout.nodes))
        neighbours = [parent(layout.here), *self._below] if layout.here else self._below
        self._awaited = {node: layout.nodes[node] for node in neighbours}
        self._secret = os.urandom(SECRET_BYTES)
        self._faults: dict[int, OSError] = {}  # of the last attempt to send our card

    async def run(self, seconds: float) -> None:
        host = self._layout.host
        with ExitStack() as stack:
            try:
                listener = stack.enter_context(_listen(self._relay.address)) if self._below else None
                addresses = await self._relay.find(list(self._awaited.values()))
            except OSError as error:
                raise JoinError(f"{host} cannot look for the step's other nodes: {error}") from error
            ours = CARD.pack(VERSION, listener.getsockname()[1] if listener else 0, self._secret)
            try:
                async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                    for node, name in self._awaited.items():
                        group.create_task(self._meet(node, ours, addresses[name]))
                    if listener:
                        group.create_task(_admit(listener, len(self._below), self._let_in))
            except TimeoutError:
                if self._awaited:  # or only the answer to a card is outstanding
                    raise JoinError(self._why_late(seconds)) from None
            except ExceptionGroup as errors:
                cause = errors.exceptions[0]
                raise JoinError(str(cause) if isinstance(cause, JoinError) else f"{host} {cause}") from errors

    async def _meet(self, node: int, ours: bytes, addresses: Sequence[str]) -> None:
        """A parent has a child's card before the child connects."""
        name = self._layout.nodes[node]
        async for _ in Backoff(shortest=0.05, longest=2):
            try:
                is_taken = await self._relay.send(name, ours)
            except OSError as error:
                is_taken, self._faults[node] = False, error
            else:
                self._faults.pop(node, None)
            if is_taken or node not in self._awaited:  # only the answer may have been lost
                break
        await first(self._relay.card_of(name))
        if not (card := self._card(node)):
            raise JoinError(f"the supervisor on {name} cannot work with the one on {self._layout.host}")
        if node not in self._below:
            self._connected(node, await _call(name, addresses, card, self._secret))

    def _card(self, node: int) -> Card | None:
        come = self._relay.card_of(self._layout.nodes[node])
        if come.done() and len(card := come.result()) == CARD.size and card.startswith(VERSION):
            return Card(*CARD.unpack(card)[1:])
        return None

    def _let_in(self, link: socket.socket, shown: bytes) -> bool:
        for node in self._awaited.keys() & self._below:
            if (card := self._card(node)) and hmac.compare_digest(card.secret, shown):
                link.send(self._secret, socket.MSG_NOSIGNAL)
                self._connected(node, link.dup())
                return True
        return False

    def _connected(self, node: int, link: socket.socket) -> None:
        del self._awaited[node]
        self._hand_over(node, link)

    def _why_late(self, seconds: float) -> str:
        host, late = self._layout.host, self._awaited
        if fault := next((self._faults[node] for node in late if node in self._faults), None):
            return f"{host} could not reach, within {seconds:g} s, {fault}"
        if missing := [name for name in late.values() if not self._relay.card_of(name).done()]:
            return f"{', '.join(missing)} did not join the step within {seconds:g} s"
        return f"{host} had no connection with {', '.join(late.values())} after {seconds:g} s"


def _listen(address: str) -> socket.socket:
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


async def _read_secret(link: socket.socket) -> bytes:
    secret = b""
    while len(secret) < SECRET_BYTES:
        if not (part := await asyncio.get_running_loop().sock_recv(link, SECRET_BYTES - len(secret))):
            raise OSError("it closed the connection")
        secret += part
    return secret


async def _admit(
    listener: socket.socket, awaited: int, let_in: Callable[[socket.socket, bytes], bool]
) -> None:
    """Accept until that many have been let in. A silent stranger holds up no one, and the oldest makes room."""
    complete = asyncio.get_running_loop().create_future()

    async def examine(link: socket.socket) -> None:
        nonlocal awaited
        with link, suppress(OSError):
            link.setblocking(False)
            if let_in(link, await _read_secret(link)) and not (awaited := awaited - 1):
                complete.set_result(None)

    strangers: list[asyncio.Task[None]] = []
    async with asyncio.TaskGroup() as group:
        while awaited:
            with suppress(BlockingIOError, ConnectionError):
                strangers = [task for task in strangers if not task.done()]
                strangers.append(group.create_task(examine(listener.accept()[0])))
                if len(strangers) > MAX_STRANGERS:
                    strangers.pop(0).cancel()
            await readable(listener.fileno(), complete)
        for task in strangers:
            task.cancel()


async def _call(name: str, addresses: Sequence[str], card: Card, secret: bytes) -> socket.socket:
    loop = asyncio.get_running_loop()
    why = "it has no address"
    for address in addresses:
        try:
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as link:
                link.setblocking(False)
                await asyncio.wait_for(loop.sock_connect(link, (address, card.port)), CONNECT_SECONDS)
                await loop.sock_sendall(link, secret)
                if not hmac.compare_digest(await _read_secret(link), card.secret):
                    raise OSError("what answered is not the step's supervisor")
                return link.dup()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno else str(error) or "no answer"
    raise OSError(f"cannot connect to {name}, port {card.port}: {why}")
