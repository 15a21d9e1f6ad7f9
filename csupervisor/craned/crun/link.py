"""The stream to cfored: registering, pacing, reconnecting, and leaving.

cfored passes messages to crun through a queue of two and silently drops the overflow, exit statuses
included. Nothing tells us, so messages are few, large and spaced.
"""

import asyncio
import time
from contextlib import suppress
from enum import IntEnum
from typing import Any

from grpclib.client import Stream
from grpclib.const import Cardinality

from ...procs.ending import EndRequest
from ...procs.waiting import Backoff, first, owned_tasks, resolve
from ..endings import Source, for_source
from ..setup import Worker
from ..wire import rpc
from ..wire.dial import dial
from ..wire.frame import Frame
from ..wire.messages import kind, make
from ..wire.settings import retry_seconds
from .inbox import Inbox
from .outbox import Item, Outbox, Type
from .turns import GAP_SECONDS, turns_for

PORT = 10012
METHOD = "/crane.grpc.CraneForeD/StepIOStream"
STATUS_GAP_SECONDS = 0.010
LINGER_SECONDS = 0.8
REPLY_SECONDS = 10
STALL_SECONDS = 10  # once the step has been told to end
LONGEST_PAUSE_SECONDS = 8


class Reply(IntEnum):
    REGISTERED = 0
    STDIN = 1
    UNREGISTERED = 2
    X11_DATA = 3


def _attempts() -> Backoff:
    return Backoff(retry_seconds(), shortest=0.25, longest=LONGEST_PAUSE_SECONDS)


class Link:
    def __init__(
        self, worker: Worker, frame: Frame, request: EndRequest, outbox: Outbox, inbox: Inbox
    ) -> None:
        self._worker, self._frame, self._io, self._node = worker, frame, frame.io, frame.node
        self._ids = {"craned_id": frame.node.craned_id, "job_id": frame.spec.job.id, "step_id": frame.spec.id}
        self._request, self._outbox, self._inbox = request, outbox, inbox
        self._turns = turns_for(frame.io.nodes, frame.spec.node_index)
        if self._turns:  # turns are few, and crun does nothing with a status of 0
            outbox.message_bytes, outbox.skips_successes = self._turns.message_bytes, True
        self._last_heard = time.monotonic()  # when cfored last took something
        self._registered = self._leaving = self.given_up = False
        self._registrations = 0
        loop = asyncio.get_running_loop()
        self._joined: asyncio.Future[None] = loop.create_future()
        self._lingering, self._released = loop.create_future(), loop.create_future()
        self._running = worker.tasks.create_task(self._run())
        self._guard = worker.tasks.create_task(self._guard_against_stall())

    async def wait_for_registration(self, cancel: asyncio.Future[Any]) -> None:
        """Returns when cfored has taken this node as one of the step's, or has been given up."""
        await first(self._joined, self._running, cancel)

    async def close(self) -> None:
        """Returns when everything has been sent, or cfored has been given up."""
        self._outbox.close()
        await first(self._running, self._lingering)
        self._guard.cancel()

    async def leave_late(self) -> None:
        """Unregister after the step's last report, if that was put off; see `_send`."""
        if self._lingering.done():
            await first(self._running, timeout=LINGER_SECONDS)
            self._released.set_result(None)
            await first(self._running, timeout=0.2)

    async def _run(self) -> None:
        notice, attempts = self._worker.log.notice, _attempts()
        try:
            while True:
                try:
                    await self._connection()
                except Exception as error:  # whatever broke it, a new connection is the remedy
                    why = rpc.explain(error)
                if self._leaving:
                    return
                if self._registered:
                    self._registered, attempts = False, _attempts()
                if attempts.left <= 0:
                    notice(f"giving cfored up, and the output that it has not had: {why}")
                    self.given_up = True
                    return self._request.end(for_source(Source.FRONTEND_DISCONNECT, self._frame))
                notice(f"no stream to cfored; trying for {attempts.left:.0f} s: {why}")
                await attempts.pause()
        finally:
            self._outbox.discard()

    async def _guard_against_stall(self) -> None:
        """A step that was told to end must end, even if its output cannot be delivered."""
        await first(self._request.ending)
        waiting_since = time.monotonic()
        seconds = STALL_SECONDS + (self._turns.round_seconds if self._turns else 0)
        while time.monotonic() - max(waiting_since, self._last_heard) < seconds:
            await asyncio.sleep(1)
            if not (self._outbox.items or self._outbox.closed):
                waiting_since = time.monotonic()
        if self._running.cancel():
            self.given_up = not self._leaving
            self._worker.log.notice(f"cfored took nothing for {STALL_SECONDS} s; its output is abandoned")

    async def _connection(self) -> None:
        channel = await dial(self._worker.reaper, self._io.cfored, PORT, self._node.tls)
        kinds = kind("ToCfored"), kind("FromCfored")
        try:
            async with (
                asyncio.timeout(REPLY_SECONDS) as limit,
                channel.request(METHOD, Cardinality.STREAM_STREAM, *kinds) as stream,
            ):
                await stream.send_message(make("ToCfored", type=Type.REGISTER, register=self._ids))
                await self._receive(stream, until=Reply.REGISTERED)  # crun can crash on output before this
                limit.reschedule(None)
                self._registered = True
                self._registrations += 1
                resolve(self._joined)
                async with owned_tasks() as tasks:
                    receiver = tasks.create_task(self._receive(stream, until=Reply.UNREGISTERED))
                    await first(receiver, sender := tasks.create_task(self._send(stream)))
                    if not sender.done():
                        raise ConnectionError("cfored ended the stream")
                    limit.reschedule(asyncio.get_running_loop().time() + REPLY_SECONDS)
                    await receiver
        finally:
            with suppress(Exception):
                channel.close()

    async def _receive(self, stream: Stream[Any, Any], until: Reply) -> None:
        while (reply := await stream.recv_message()) is not None:
            if reply.type == until:
                return
            if reply.type == Reply.STDIN:
                task_id = reply.stdin.id if reply.stdin.HasField("id") else None
                await self._inbox.to_tasks(task_id, reply.stdin.data, reply.stdin.eof)
            elif reply.type == Reply.X11_DATA:
                await self._inbox.to_x11(reply.x11_data.id, reply.x11_data.data, reply.x11_data.eof)
        raise ConnectionError("cfored ended the stream")

    async def _send(self, stream: Stream[Any, Any]) -> None:
        outbox, previous = self._outbox, Type.REGISTER
        sharers, turns = self._io.nodes, self._turns  # a step's nodes share the queue
        self._last_heard = time.monotonic()
        if sharers > 1 and not turns:
            await outbox.peek()
            await asyncio.sleep(GAP_SECONDS * (self._frame.spec.node_index % sharers))
        while True:
            item = await outbox.peek()
            gap = STATUS_GAP_SECONDS if item and item.type is previous is Type.EXIT else GAP_SECONDS
            if turns:
                await asyncio.sleep(turns.seconds_to_next(time.time()) if item else gap)
            else:
                await asyncio.sleep(self._last_heard + gap * sharers - time.monotonic())
            if item is None:
                break
            outbox.seal(item)
            await stream.send_message(self._message(item))
            outbox.sent()
            previous, self._last_heard = item.type, time.monotonic()
        self._leaving = True  # registering again after this could crash cfored
        if self._registrations > 1 and self._request.ending.done():
            # cfored saw our first stream break, and had the step cancelled. It survives the end of a second
            # stream only once it has forgotten the step, which is after our last report.
            self._lingering.set_result(None)
            await first(self._released)
        await stream.send_message(make("ToCfored", type=Type.UNREGISTER, unregister={}), end=True)

    def _message(self, item: Item) -> Any:
        payload: dict[str, object] = {"id": item.id}
        if item.type is Type.EXIT:
            payload = {"task_id": item.id, "exit_code": item.exit_code, "signaled": item.signalled}
        elif item.data:
            payload["data"] = bytes(item.data)
        if item.type in (Type.X11_OPEN, Type.X11_DATA, Type.X11_CLOSE):
            payload["craned_id"] = self._node.craned_id
        return make("ToCfored", type=item.type, **{item.type.name.lower(): payload})
