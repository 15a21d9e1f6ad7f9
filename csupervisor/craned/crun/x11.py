"""X11 for a crun step: an authority file for the user and, when forwarding, a display on loopback."""

import asyncio
import os
import socket
from contextlib import AsyncExitStack, ExitStack, suppress
from itertools import count

from ...engine.context import Context
from ...engine.owed import Scratch, owe
from ...procs.launch import Launch, write_all
from ...procs.offload import call
from ...rules.spec import Inherited, User
from ..wire.frame import X11
from .inbox import Inbox, Sink
from .outbox import Item, Outbox, Type

BASE_PORT = 6000
DISPLAYS = range(20, 100)
MAX_CONNECTIONS = 256  # as many as an X server takes
HOME_SECONDS = 30
FAMILY_LOCAL, FAMILY_ANY = 256, 65535


async def authorize(
    stack: AsyncExitStack, context: Context, user: User, x11: X11, display: "Display | None"
) -> dict[str, str]:
    """Write the cookie, until `stack` is left. Returns the tasks' variables."""
    if display:
        host, number, family, address = "", display.number, FAMILY_LOCAL, os.uname().nodename
    else:
        host, number, family, address = x11.target, x11.port - BASE_PORT, FAMILY_ANY, ""
    parts = (address.encode(), b"%d" % number, b"MIT-MAGIC-COOKIE-1", _cookie(x11.cookie))
    entry = family.to_bytes(2) + b"".join(len(part).to_bytes(2) + part for part in parts)
    path = f"{user.home}/.crane/xauth/.Xauthority-{os.urandom(3).hex()}"

    def write() -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_all(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), entry)

    await stack.enter_async_context(owe(context, Scratch(path, user, durable=True)))
    try:
        await call(context.reaper, write, Launch(user=user, inherited=Inherited(0o077)), HOME_SECONDS)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    return {"DISPLAY": f"{host}:{number}", "XAUTHORITY": path}


def _cookie(text: str) -> bytes:
    with suppress(ValueError):
        if len(text) < 4096:
            return bytes.fromhex(text)
    raise ValueError("the cookie is not hexadecimal")


class _SocketSink(Sink):
    def _shut(self, fd: int) -> None:
        with socket.socket(fileno=fd) as connection, suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)  # the reading side has its own descriptor


class Display:
    def __init__(self, tasks: asyncio.TaskGroup, outbox: Outbox, inbox: Inbox) -> None:
        self._tasks, self._outbox, self._inbox = tasks, outbox, inbox
        self._loop = asyncio.get_running_loop()
        self._over = self._loop.create_future()
        self._ids = count()
        self._connections: set[asyncio.Task[None]] = set()
        self.number, self._listeners = _listen()
        for listener in self._listeners:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError), listener.accept()[0] as connection:
            if len(self._connections) < MAX_CONNECTIONS and not self._outbox.full:
                task = self._tasks.create_task(self._serve(os.dup(connection.fileno()), connection.detach()))
                self._connections.add(task)
                task.add_done_callback(self._connections.discard)

    async def _serve(self, reading: int, writing: int) -> None:
        connection_id = next(self._ids)
        sink = self._inbox.x11[connection_id] = _SocketSink(self._inbox)
        sink.attach(writing)
        self._outbox.put(Item(Type.X11_OPEN, connection_id))
        await self._outbox.pump(reading, Type.X11_DATA, connection_id, self._over)
        self._outbox.put(Item(Type.X11_CLOSE, connection_id))
        self._inbox.x11.pop(connection_id).close()

    async def close(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener)
            listener.close()
        self._over.set_result(None)
        await asyncio.gather(*self._connections)


def _listen() -> tuple[int, list[socket.socket]]:
    """Given `:N`, clients try an abstract socket first. It is ours too, or a stranger's would get the cookie."""
    for number in DISPLAYS:
        with suppress(OSError), ExitStack() as undo:
            tcp = undo.enter_context(socket.socket(socket.AF_INET))
            local = undo.enter_context(socket.socket(socket.AF_UNIX))
            tcp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            tcp.bind(("127.0.0.1", BASE_PORT + number))
            local.bind(f"\0/tmp/.X11-unix/X{number}")
            for listener in (tcp, local):
                listener.listen()
                listener.setblocking(False)
            undo.pop_all()
            return number, [tcp, local]
    raise OSError(f"no display from {DISPLAYS[0]} to {DISPLAYS[-1]} is free")
