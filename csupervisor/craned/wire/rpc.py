"""gRPC, through grpclib: serving unary methods, and calling them."""

import asyncio
import socket
import struct
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from google.protobuf.message import DecodeError
from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler
from grpclib.encoding.proto import ProtoCodec
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol
from grpclib.server import Server, Stream

from ...procs.channel import Channel
from ...rules.errors import Problem
from .messages import kind, make

SUPERVISOR = "/crane.grpc.supervisor.Supervisor"
STATUS_SECONDS = 5
WARM_UP_CALLS = 10
CODEC = ProtoCodec()
GZIP = 16 + zlib.MAX_WBITS
# All that finding a peer in the config, dialling it and calling it can raise.
ERRORS = (Problem, OSError, GRPCError, ProtocolError, StreamTerminatedError, DecodeError, zlib.error)

# Request type, reply type, the reply's fields.
Method = tuple[str, str, Callable[[Any], Mapping[str, object]]]


class _Service:
    def __init__(self, methods: Mapping[str, Method]) -> None:
        self._methods = methods

    def __mapping__(self) -> dict[str, Handler]:
        return {path: self._handler(*method) for path, method in self._methods.items()}

    @staticmethod
    def _handler(request: str, reply: str, answer: Callable[[Any], Mapping[str, object]]) -> Handler:
        async def handle(stream: Stream[Any, Any]) -> None:
            received = await stream.recv_message()
            await stream.send_message(make(reply, **answer(make(request) if received is None else received)))

        return Handler(handle, Cardinality.UNARY_UNARY, kind(request), kind(reply))


class _Server(Server):
    def __init__(self, methods: Mapping[str, Method], alone: Callable[[float], None]) -> None:
        super().__init__([_Service(methods)], codec=CODEC, config=Configuration(_keepalive_time=None))
        self._alone, self._connections = alone, 0

    def _protocol_factory(self) -> H2Protocol:
        protocol, accepted = super()._protocol_factory(), time.monotonic()
        lose = protocol.connection_lost

        def connection_lost(exc: BaseException | None) -> None:
            lose(exc)
            self._connections -= 1
            if not self._connections:
                self._alone(time.monotonic() - accepted)

        self._connections += 1
        protocol.connection_lost = connection_lost  # type: ignore[method-assign]
        return protocol


async def serve(
    listener: socket.socket, methods: Mapping[str, Method], alone: Callable[[float], None] = lambda _: None
) -> Server:
    """Methods are plain functions, so no answer can wait for anything.

    `alone` is called whenever the last connection has closed, with the seconds for which that one was open.
    """
    await (server := _Server(methods, alone)).start(sock=listener)
    return server


async def ask(channel: Channel, path: str, request: Any, reply: str, timeout: float | None = None) -> Any:
    """Call a method, and return its reply as a message of the type named `reply`."""
    kinds = type(request), kind(reply)
    async with channel.request(path, Cardinality.UNARY_UNARY, *kinds, timeout=timeout) as stream:
        await stream.send_message(request, end=True)
        await stream.recv_initial_metadata()
        with stream._wrapper:  # grpclib's own reader refuses the gzip that CompressedRpc turns on
            compressed, size = struct.unpack(">?I", await stream._stream.recv_data(5) or bytes(5))
            body = await stream._stream.recv_data(size)
    return kind(reply).FromString(zlib.decompress(body, GZIP) if compressed else body)


async def call(channel: Channel, path: str, request: Any, timeout: float | None = None) -> bool:
    """Call a method whose reply begins with `ok`, and return that."""
    return bool((await ask(channel, path, request, "Ok", timeout)).ok)


async def check_status(path: str) -> Any:
    """Returns the reply of the supervisor at that socket to CheckStatus, or None if there is none."""
    with closing(Channel(path=path, codec=CODEC)) as channel, suppress(*ERRORS):
        reply = await ask(channel, f"{SUPERVISOR}/CheckStatus", make("Empty"), "StatusReply", STATUS_SECONDS)
        return reply if reply.ok else None
    return None


def warm_up(path: str) -> None:
    """Call ourselves at `path`, so that the libraries have made what they make at their first call."""

    async def calls() -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        method: Method = ("Empty", "StatusReply", lambda _: {"ok": True})
        server = await serve(listener, {f"{SUPERVISOR}/CheckStatus": method})
        for _ in range(WARM_UP_CALLS):
            await check_status(path)
        server.close()
        await server.wait_closed()

    asyncio.run(calls())


def explain(error: BaseException) -> str:
    if isinstance(error, GRPCError):
        return f"{error.status.name}: {error.message}"
    return str(error) or type(error).__name__
