"""gRPC, through grpclib: serving unary methods, and calling them."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from grpclib.config import Configuration
from grpclib.const import Cardinality, Handler
from grpclib.encoding.proto import ProtoCodec
from grpclib.exceptions import GRPCError
from grpclib.server import Server, Stream

from ...procs.channel import Channel
from .messages import kind, make

SUPERVISOR = "/crane.grpc.supervisor.Supervisor"
STATUS_SECONDS = 5
WARM_UP_CALLS = 10
CODEC = ProtoCodec()

Method = tuple[
    str, str, Callable[[Any], Mapping[str, object]]
]  # request type, reply type, the reply's fields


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


async def serve(listener: socket.socket, methods: Mapping[str, Method]) -> Server:
    """Methods are plain functions, so no answer can wait for anything."""
    server = Server([_Service(methods)], codec=CODEC, config=Configuration(_keepalive_time=None))
    await server.start(sock=listener)
    return server


async def call(channel: Channel, path: str, request: Any, timeout: float | None = None) -> bool:
    """Call a method whose reply begins with `ok`, and return that."""
    try:
        async with channel.request(
            path, Cardinality.UNARY_UNARY, type(request), kind("Ok"), timeout=timeout
        ) as stream:
            await stream.send_message(request, end=True)
            reply = await stream.recv_message()
    except NotImplementedError:
        return True  # a gzip body, which grpclib cannot read; but it was answered, and must not be repeated
    return bool(reply and reply.ok)


async def status_of(path: str) -> int | None:
    """What the supervisor at that socket says to CheckStatus."""
    with closing(Channel(path=path, codec=CODEC)) as channel, suppress(Exception):
        async with channel.request(
            f"{SUPERVISOR}/CheckStatus",
            Cardinality.UNARY_UNARY,
            kind("Empty"),
            kind("StatusReply"),
            timeout=STATUS_SECONDS,
        ) as stream:
            await stream.send_message(make("Empty"), end=True)
            if (reply := await stream.recv_message()) and reply.ok:
                return int(reply.status)
    return None


def warm_up(path: str) -> None:
    """Call ourselves at `path`, so that the libraries have made what they make at their first call."""

    async def calls() -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        server = await serve(
            listener, {f"{SUPERVISOR}/CheckStatus": ("Empty", "StatusReply", lambda _: {"ok": True})}
        )
        for _ in range(WARM_UP_CALLS):
            await status_of(path)
        server.close()
        await server.wait_closed()

    asyncio.run(calls())


def explain(error: BaseException) -> str:
    if isinstance(error, GRPCError):
        return f"{error.status.name}: {error.message}"
    return str(error) or type(error).__name__
