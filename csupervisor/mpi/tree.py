"""Connecting a step's nodes in a binary tree, in the order of its node list.

Each node publishes a card through the door's relay: a port, and a secret that only the step's supervisors get to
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

from ..procs.waiting import readable
from .layout import Layout

VERSION = b"csupervisor-mpi-2"
SECRET_BYTES = 32
CARD = struct.Struct(f"!{len(VERSION)}sH{SECRET_BYTES}s")
MAX_STRANGERS = 64  # connections that have yet to show a secret
NAMES_SHOWN = 8
CONNECT_SECONDS = 20  # for each of a node's addresses


class Relay(Protocol):
    """How a door reaches the step's other nodes."""

    address: str  # to listen on; empty for all of this node's

    async def trade(self, card: bytes, seconds: float) -> Mapping[str, bytes]:
        """Publish our card, and return those of the other nodes that came in that time. May raise OSError."""

    async def resolve(self, node: str) -> list[str]:
        """Returns a node's addresses, or raises OSError."""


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
    """Hand over a socket to each neighbour. The cards may take `seconds`, and the neighbours as long again."""
    below = children(layout.here, len(layout.nodes))
    secret = os.urandom(SECRET_BYTES)
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(_listen(relay.address)) if below else None
            ours = CARD.pack(VERSION, listener.getsockname()[1] if listener else 0, secret)
            cards = _read_cards(layout, await relay.trade(ours, seconds), seconds)
        except OSError as error:
            raise JoinError(f"{layout.host} cannot look for the step's other nodes: {error}") from error
        awaited = {node: cards[node].secret for node in below}
        try:
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as group:
                if listener:
                    group.create_task(_admit(listener, awaited, secret, connected))
                if layout.here:
                    above = parent(layout.here)
                    await _call(relay, layout.nodes[above], above, cards[above], secret, connected)
        except TimeoutError:
            late = _names([layout.nodes[node] for node in awaited or [parent(layout.here)]])
            raise JoinError(f"{layout.host} had no connection with {late} after {seconds:g} s") from None
        except ExceptionGroup as errors:
            raise JoinError(f"{layout.host} {errors.exceptions[0]}") from errors


def _listen(address: str) -> socket.socket:
    both = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, dualstack_ipv6=both)
    listener.setblocking(False)
    return listener


def _names(nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - NAMES_SHOWN} more" if len(nodes) > NAMES_SHOWN else ""
    return ", ".join(nodes[:NAMES_SHOWN]) + more


def _read_cards(layout: Layout, cards: Mapping[str, bytes], seconds: float) -> dict[int, Card]:
    others = {node: name for node, name in enumerate(layout.nodes) if node != layout.here}
    if missing := [name for name in others.values() if name not in cards]:
        raise JoinError(f"{_names(missing)} did not join the step within {seconds:g} s")
    sound = {name for name, card in cards.items() if len(card) == CARD.size and card.startswith(VERSION)}
    if foreign := [name for name in others.values() if name not in sound]:
        raise JoinError(f"the supervisor on {_names(foreign)} cannot work with the one on {layout.host}")
    return {node: Card(*CARD.unpack(cards[name])[1:]) for node, name in others.items()}


async def _read_secret(link: socket.socket) -> bytes:
    secret = b""
    while len(secret) < SECRET_BYTES:
        if not (part := await asyncio.get_running_loop().sock_recv(link, SECRET_BYTES - len(secret))):
            raise OSError("it closed the connection")
        secret += part
    return secret


async def _admit(
    listener: socket.socket, awaited: dict[int, bytes], secret: bytes, connected: Connected
) -> None:
    """Accept until `awaited` is empty. A silent stranger holds up no one, and the oldest makes room."""
    complete = asyncio.get_running_loop().create_future()

    async def examine(link: socket.socket) -> None:
        with link, suppress(OSError):
            link.setblocking(False)
            shown = await _read_secret(link)
            for node in [node for node in awaited if hmac.compare_digest(awaited[node], shown)]:
                link.send(secret, socket.MSG_NOSIGNAL)
                connected(node, link.dup())
                del awaited[node]
                if not awaited:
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


async def _call(relay: Relay, name: str, node: int, card: Card, secret: bytes, connected: Connected) -> None:
    loop = asyncio.get_running_loop()
    why = "it has no address"
    for address in await relay.resolve(name):
        try:
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as link:
                link.setblocking(False)
                await asyncio.wait_for(loop.sock_connect(link, (address, card.port)), CONNECT_SECONDS)
                await loop.sock_sendall(link, secret)
                if not hmac.compare_digest(await _read_secret(link), card.secret):
                    raise OSError("what answered is not the step's supervisor")
                return connected(node, link.dup())
        except OSError as error:
            why = os.strerror(error.errno) if error.errno else str(error) or "no answer"
    raise OSError(f"cannot connect to {name}, port {card.port}: {why}")
