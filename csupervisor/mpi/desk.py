"""What only some of a step's ranks share: the names that they publish, and their meetings.

The root node keeps the one desk, and every request travels there. A meeting is a fence among some of the nodes,
such as those of a new group, or of the two sides of an MPI_Comm_connect.
"""

import asyncio
import struct
from collections.abc import Callable
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from .connection import MAX_DATA

HEAD = struct.Struct("!BII")  # a verb, its number, and the length of the key; then the key and a value
SERIAL = struct.Struct("!I")
ENTRY_COST = 512  # what a request that is kept takes of our memory, beside its text


class Verb(IntEnum):
    """As `pmix_server.py` numbers them."""

    PUBLISH = 0  # with the number 1, the first to read the name removes it
    UNPUBLISH = 1
    LOOK_UP = 2
    WAIT_FOR = 3  # a look-up that waits that many seconds for the name; 0 is no limit
    MEET = 4  # of that many nodes. Each gets a serial number of the meeting, and the values of all


class Answer(IntEnum):
    """As PMIx numbers them."""

    DONE = 0
    TIMED_OUT = -24
    MALFORMED = -27
    FULL = -29
    NOT_FOUND = -46
    DUPLICATE = -53


Reply = Callable[[int, bytes], None]


class Request(NamedTuple):
    number: int
    key: bytes
    value: bytes
    reply: Reply

    @property
    def cost(self) -> int:
        return len(self.key) + len(self.value) + ENTRY_COST


def request(verb: Verb, key: bytes, value: bytes = b"", number: int = 0) -> bytes:
    return HEAD.pack(verb, number, len(key)) + key + value


def is_meeting(data: bytes) -> bool:
    return data.startswith(bytes([Verb.MEET]))


class Desk:
    def __init__(self) -> None:
        self._names: dict[bytes, Request] = {}
        self._waiting: dict[bytes, list[Request]] = {}
        self._timers: dict[Request, asyncio.TimerHandle] = {}
        self._meetings: dict[bytes, list[Request]] = {}
        self._serials = count(1)
        self._room = MAX_DATA

    def serve(self, data: bytes, reply: Reply) -> None:
        """`data` comes from a process of the user's. `reply` is called once, now or later."""
        if len(data) < HEAD.size:
            return reply(Answer.MALFORMED, b"")
        verb, number, length = HEAD.unpack_from(data)
        asked = Request(number, data[HEAD.size : HEAD.size + length], data[HEAD.size + length :], reply)
        match verb:
            case Verb.UNPUBLISH | Verb.LOOK_UP if asked.key not in self._names:
                reply(Answer.NOT_FOUND, b"")
            case Verb.UNPUBLISH:
                self._room += self._names.pop(asked.key).cost
                reply(Answer.DONE, b"")
            case Verb.LOOK_UP | Verb.WAIT_FOR if asked.key in self._names:
                self._read(asked)
            case Verb.PUBLISH if asked.key in self._names:
                reply(Answer.DUPLICATE, b"")
            case _ if asked.cost > self._room:
                reply(Answer.FULL, b"")
            case Verb.PUBLISH:
                self._publish(asked)
            case Verb.WAIT_FOR:
                self._wait(asked)
            case Verb.MEET:
                self._meet(asked)
            case _:
                reply(Answer.MALFORMED, b"")

    def _publish(self, asked: Request) -> None:
        self._room -= asked.cost
        self._names[asked.key] = asked
        asked.reply(Answer.DONE, b"")
        while asked.key in self._names and asked.key in self._waiting:
            self._stop_waiting(reader := self._waiting[asked.key][0])
            self._read(reader)

    def _read(self, asked: Request) -> None:
        published = self._names[asked.key]
        if published.number:
            self._room += self._names.pop(asked.key).cost
        asked.reply(Answer.DONE, published.value)

    def _wait(self, asked: Request) -> None:
        self._room -= asked.cost
        self._waiting.setdefault(asked.key, []).append(asked)
        if asked.number:
            self._timers[asked] = asyncio.get_running_loop().call_later(asked.number, self._give_up, asked)

    def _give_up(self, asked: Request) -> None:
        self._stop_waiting(asked)
        asked.reply(Answer.TIMED_OUT, b"")

    def _stop_waiting(self, asked: Request) -> None:
        self._room += asked.cost
        if timer := self._timers.pop(asked, None):
            timer.cancel()
        self._waiting[asked.key].remove(asked)
        if not self._waiting[asked.key]:
            del self._waiting[asked.key]

    def _meet(self, asked: Request) -> None:
        self._room -= asked.cost
        present = self._meetings.setdefault(asked.key, [])
        present.append(asked)
        if len(present) >= asked.number:
            del self._meetings[asked.key]
            data = SERIAL.pack(next(self._serials)) + b"".join(one.value for one in present)
            # Each node is sent a copy of its own, and one link may have to carry them all.
            answer = (Answer.DONE, data) if len(data) * len(present) <= MAX_DATA else (Answer.FULL, b"")
            for one in present:
                self._room += one.cost
                one.reply(*answer)
