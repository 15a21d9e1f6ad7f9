"""PMI-1 and PMI-2, which MPICH and its relatives speak on the descriptor named by PMI_FD.

PMI-1 is a line each way: `cmd=get key=K`. After an `init` that asks for version 2, a message is six characters
of length and `cmd=kvs-get;key=K;`. Every node holds all keys: a barrier brings the others' new ones.
"""

import re
import socket
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from ..rules.text import printable, size
from .connection import MAX_DATA, Connection, Violation
from .desk import Answer, Verb, request
from .exchange import Exchange, Fence
from .layout import Layout
from .ranks import Ranks

MAX_KEY = 64
MAX_VALUE = 1024
MAX_REQUEST = 4096
MAX_UNREAD = 16 << 10
MAX_SPAWN_LINES = 64  # that are kept; the counts come first
ENTRY_COST = 160  # what an entry takes of our memory, beside its text
LENGTHS = struct.Struct("!HH")
LENGTH_DIGITS = 6
PMI2_FIELD = re.compile(rb"([^=;]*)=((?>(?:[^;]|;;)*));")
NAME_VERBS = {
    b"publish_name": Verb.PUBLISH,
    b"unpublish_name": Verb.UNPUBLISH,
    b"lookup_name": Verb.LOOK_UP,
    b"name-publish": Verb.PUBLISH,
    b"name-unpublish": Verb.UNPUBLISH,
    b"name-lookup": Verb.LOOK_UP,
}

Fields = Mapping[bytes, bytes]


class Store:
    def __init__(self) -> None:
        self.values: dict[bytes, bytes] = {}
        self._cost = 0

    def put(self, key: bytes, value: bytes) -> None:
        old = self.values.get(key)
        self._cost += len(value) + (len(key) + ENTRY_COST if old is None else -len(old))
        if self._cost > MAX_DATA:
            raise Violation(f"put more than the {size(MAX_DATA)} that PMI holds for a step")
        self.values[key] = value


def _pack(values: Mapping[bytes, bytes]) -> bytes:
    return b"".join(LENGTHS.pack(len(key), len(value)) + key + value for key, value in values.items())


def _unpack(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = 0
    while end < len(data):
        key_length, value_length = LENGTHS.unpack_from(data, end)
        value = (key := end + LENGTHS.size) + key_length
        end = value + value_length
        yield data[key:value], data[value:end]


class Pmi:
    """What a node's ranks share."""

    def __init__(self, name: str, layout: Layout, exchange: Exchange, ranks: Ranks) -> None:
        self.name, self.layout, self.ranks, self.exchange = name.encode(), layout, ranks, exchange
        self._local = len(layout.local_ranks())
        self._clients: dict[int, Client] = {}
        self._store = Store()
        self._fresh: dict[bytes, bytes] = {}  # put here since the last barrier
        self._in_barrier: list[Client] = []
        self._awaiting: dict[Client, bytes] = {}
        # With none, MPICH compares host names.
        if len(mapping := layout.pmi_mapping().encode()) < MAX_VALUE:
            self._store.put(b"PMI_process_mapping", mapping)

    def connect(self, rank: int) -> socket.socket:
        """Returns the rank's end of a new connection."""
        ours, theirs = socket.socketpair()
        self._clients[rank] = Client(ours, self, rank)
        return theirs

    def disconnect(self, rank: int) -> None:
        """Its last words are heard first."""
        if client := self._clients.pop(rank, None):
            client.read()
            client.close()

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()

    def get(self, key: bytes) -> bytes | None:
        return self._store.values.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        self._store.put(key, value)
        self._fresh[key] = value

    # A node's attributes stay on it. They share the store and its limit, under keys too long for any other.

    def put_attribute(self, key: bytes, value: bytes) -> None:
        self._store.put(bytes(MAX_KEY) + key, value)
        for client in [client for client, awaited in self._awaiting.items() if awaited == key]:
            del self._awaiting[client]
            client.resume(0, found=b"TRUE", value=value)

    def get_attribute(self, key: bytes) -> bytes | None:
        return self.get(bytes(MAX_KEY) + key)

    def await_attribute(self, client: "Client", key: bytes) -> None:
        self._awaiting[client] = key

    def barrier(self, client: "Client") -> None:
        self._in_barrier.append(client)
        if len(self._in_barrier) == self._local:
            fresh, self._fresh = self._fresh, {}
            self.exchange.fence(Fence.PMI, _pack(fresh), self._release)

    def _release(self, data: bytes) -> None:
        try:
            for key, value in _unpack(data):
                self._store.put(key, value)
        except Violation as violation:
            return self.ranks.broken(f"the ranks {violation}")
        waiting, self._in_barrier = self._in_barrier, []
        for client in waiting:
            client.resume()


class Client(Connection):
    """One rank's connection. It may have one request open at a time."""

    def __init__(self, sock: socket.socket, pmi: Pmi, rank: int) -> None:
        super().__init__(sock, MAX_UNREAD, self._report)
        self._pmi, self._rank = pmi, rank
        self._version = 1
        self._open: Callable[..., None] | None = None  # sends the reply to a request that waits
        self._spawn: dict[bytes, bytes] | None = None  # in the midst of that request, which has many lines

    def _report(self, violation: Violation | None) -> None:
        if violation:
            self._pmi.ranks.misbehaved(self._rank, f"broke off PMI: it {violation}")

    def resume(self, rc: int = 0, **fields: bytes) -> None:
        reply, self._open = self._open, None
        if reply:
            reply(rc, **fields)

    def take(self, received: bytearray) -> bool:
        fields = _take_line(received) if self._version == 1 else _take_counted(received)
        if fields is None:
            return False
        command = fields.get(b"cmd") or fields.get(b"mcmd", b"")
        if self._spawn is not None:
            self._read_spawn(self._spawn, fields)
        elif command == b"abort":
            code = _number(fields.get(b"exitcode", b"1"))
            words = fields.get(b"message") or fields.get(b"msg", b"")
            self._pmi.ranks.aborted(self._rank, code, b"" if words == b"abort" else words)  # MPICH 5's blank
        elif self._open:
            raise Violation("sent a request before the last was answered")
        elif not re.fullmatch(rb"[\w-]{1,64}", command):
            raise Violation(f"sent '{printable(command, MAX_KEY)}' for a command")
        elif self._version == 1:
            self._serve_1(command, fields)
        else:
            self._serve_2(command, fields)
        return True

    def _read_spawn(self, seen: dict[bytes, bytes], line: Fields) -> None:
        """There is a request for each program, and only the last is answered."""
        if len(seen) < MAX_SPAWN_LINES:
            seen |= line
        if line == {b"endcmd": b""}:
            self._spawn = None
            is_last = seen.get(b"totspawns") == seen.get(b"spawnssofar")
            if is_last and self._pmi.ranks.tried_to_spawn(self._rank, b" ".join(seen.values())):
                self._reply_1("spawn_result", -1, msg=b"not_supported")

    def _ask_desk(self, verb: Verb, name: bytes, port: bytes, reply: Callable[..., None]) -> None:
        def answered(status: int, value: bytes) -> None:
            if status:
                field = "msg" if self._version == 1 else "errmsg"
                self.resume(-1, **{field: Answer(status).name.lower().encode()})
            elif verb is Verb.LOOK_UP and self._version == 1:
                self.resume(0, port=value)
            elif verb is Verb.LOOK_UP:
                self.resume(0, port=value, **_found(value))
            else:
                self.resume()

        self._open = reply
        self._pmi.exchange.request(request(verb, b"pmi " + name, port), answered)

    def _reply_1(self, command: str, rc: int = 0, **fields: bytes) -> None:
        pairs = b"".join(b" %b=%b" % (name.encode(), value) for name, value in fields.items())
        self.write(b"cmd=%b rc=%d%b\n" % (command.encode(), rc, pairs))

    def _serve_1(self, command: bytes, fields: Fields) -> None:
        pmi, reply = self._pmi, self._reply_1
        match command:
            case b"init" if fields.get(b"pmi_version") == b"2":
                reply("response_to_init", pmi_version=b"2", pmi_subversion=b"0")
                self._version = 2
            case b"init":
                pmi.ranks.initialized(self._rank)
                reply("response_to_init", pmi_version=b"1", pmi_subversion=b"1")
            case b"get_maxes":
                reply("maxes", kvsname_max=b"256", keylen_max=b"%d" % MAX_KEY, vallen_max=b"%d" % MAX_VALUE)
            case b"get_appnum":
                reply("appnum", appnum=b"0")
            case b"get_universe_size":
                reply("universe_size", size=b"%d" % pmi.layout.size)
            case b"get_my_kvsname":
                reply("my_kvsname", kvsname=pmi.name)
            case b"put":
                pmi.put(_key(fields), _value(fields))
                reply("put_result")
            case b"get" if (value := pmi.get(_key(fields))) is not None:
                reply("get_result", value=value)
            case b"get":
                reply("get_result", -1, msg=b"not_found")
            case b"barrier_in":
                self._open = partial(reply, "barrier_out")
                pmi.barrier(self)
            case b"publish_name" | b"unpublish_name" | b"lookup_name":
                result = partial(reply, f"{command.decode().removesuffix('_name')}_result")
                self._ask_desk(
                    NAME_VERBS[command], fields.get(b"service", b""), fields.get(b"port", b""), result
                )
            case b"spawn":
                self._spawn = {}
            case b"finalize":
                pmi.ranks.finalized(self._rank)
                reply("finalize_ack")
            case _:
                reply(f"{command.decode()}_result", -1, msg=b"not_supported")

    def _reply_2(self, request: Fields, rc: int = 0, **fields: bytes) -> None:
        if b"thrid" in request:
            fields["thrid"] = request[b"thrid"]
        pairs = b"".join(b"%b=%b;" % (name.encode(), v.replace(b";", b";;")) for name, v in fields.items())
        body = b"cmd=%b-response;%brc=%d;" % (request[b"cmd"], pairs, rc)
        self.write(b"%-*d%b" % (LENGTH_DIGITS, len(body), body))

    def _serve_2(self, command: bytes, fields: Fields) -> None:
        pmi, reply = self._pmi, partial(self._reply_2, {**fields, b"cmd": command})
        match command:
            case b"fullinit":
                pmi.ranks.initialized(self._rank)
                place = {"rank": b"%d" % self._rank, "size": b"%d" % pmi.layout.size, "appnum": b"0"}
                reply(0, **{"pmi-version": b"2", "pmi-subversion": b"0"}, **place)
            case b"job-getid":
                reply(jobid=pmi.name)
            case b"info-getjobattr" if _key(fields) == b"universeSize":
                reply(0, **_found(b"%d" % pmi.layout.size))
            case b"info-getjobattr" | b"kvs-get":
                reply(0, **_found(pmi.get(_key(fields))))
            case b"kvs-put":
                pmi.put(_key(fields), _value(fields))
                reply()
            case b"kvs-fence":
                self._open = reply
                pmi.barrier(self)
            case b"info-putnodeattr":
                pmi.put_attribute(_key(fields), _value(fields))
                reply()
            case b"info-getnodeattr":
                value = pmi.get_attribute(_key(fields))
                if value is None and fields.get(b"wait", b"").upper() == b"TRUE":
                    self._open = reply
                    pmi.await_attribute(self, _key(fields))
                else:
                    reply(0, **_found(value))
            case b"name-publish" | b"name-unpublish" | b"name-lookup":
                self._ask_desk(NAME_VERBS[command], fields.get(b"name", b""), fields.get(b"port", b""), reply)
            case b"ring":
                self._join_ring(fields, reply)
            case b"spawn":
                if pmi.ranks.tried_to_spawn(self._rank, b" ".join(fields.values())):
                    reply(-1, errmsg=b"not supported")
            case b"finalize":
                pmi.ranks.finalized(self._rank)
                reply()
                self._version = 1  # the task's next program starts afresh
            case _:
                reply(-1, errmsg=b"not supported")

    def _join_ring(self, fields: Fields, reply: Callable[..., None]) -> None:
        """Each rank gives a value for either neighbour, and gets theirs. The keys are too long for any other."""
        pmi, rank = self._pmi, self._rank

        def key(side: bytes, of: int) -> bytes:
            return b"%*b %d" % (MAX_KEY, side, of % pmi.layout.size)

        def closed(rc: int) -> None:
            left, right = pmi.get(key(b"right", rank - 1)), pmi.get(key(b"left", rank + 1))
            reply(rc, **{"ring-count": b"%d" % rank, "ring-left": left or b"", "ring-right": right or b""})

        for side in ("left", "right"):
            pmi.put(key(side.encode(), rank), _bounded(fields, f"ring-{side}", 0, MAX_VALUE))
        self._open = closed
        pmi.barrier(self)


def _found(value: bytes | None) -> dict[str, bytes]:
    return {"found": b"FALSE"} if value is None else {"found": b"TRUE", "value": value}


def _take_line(received: bytearray) -> Fields | None:
    if (end := received.find(b"\n", 0, MAX_REQUEST)) < 0:
        if len(received) >= MAX_REQUEST:
            raise Violation(f"sent a request of more than {MAX_REQUEST} bytes")
        return None
    # A value or a message comes last, and may hold spaces.
    head, *last = re.split(rb" (value|message)=", bytes(received[:end]), maxsplit=1)
    del received[: end + 1]
    fields = dict(word.partition(b"=")[::2] for word in head.split())
    return fields | {last[0]: last[1]} if last else fields


def _take_counted(received: bytearray) -> Fields | None:
    if len(received) < LENGTH_DIGITS:
        return None
    if not 0 < (length := _number(bytes(received[:LENGTH_DIGITS]))) <= MAX_REQUEST:
        raise Violation(f"sent a request of {length} bytes; the limit is {MAX_REQUEST}")
    if len(received) < (end := LENGTH_DIGITS + length):
        return None
    body, fields, at = bytes(received[LENGTH_DIGITS:end]), {}, 0
    del received[:end]
    while field := PMI2_FIELD.match(body, at):
        fields[field[1]], at = field[2].replace(b";;", b";"), field.end()
    return fields


def _number(text: bytes) -> int:
    if not re.fullmatch(rb" *-?[0-9]{1,10} *", text):
        raise Violation(f"sent '{printable(text, MAX_KEY)}' for a number")
    return int(text)


def _bounded(fields: Fields, name: str, least: int, most: int) -> bytes:
    if not least <= len(text := fields.get(name.encode(), b"")) <= most:
        raise Violation(f"sent a {name} of {len(text)} bytes; the limit is {least} to {most}")
    return text


_key = partial(_bounded, name="key", least=1, most=MAX_KEY)
_value = partial(_bounded, name="value", least=0, most=MAX_VALUE)
