"""What a job's steps say to its extern step, which owns the job: one line of JSON each way, on a socket of root's.

A step starts only on proof that its job's Prolog has succeeded, or that there is none.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from ..engine.survivors import Survivor
from ..procs.waiting import Backoff
from ..rules.hooks import Hook
from ..rules.outcome import Code, Result, Status, failure
from ..rules.report import Asked, Used
from ..rules.spec import EXTERN, JOB_SOCKET, Provision
from ..rules.usage import StepPeak
from ..store import schema
from . import sockets
from .orders import Order
from .wire import rpc

MAX_LINE_BYTES = 64 << 20
# From `companion`. It is not JSON, so that the worker of a job that began under 0.2.0 does nothing.
ANY_EPILOG = b"any Epilog\n"
NO_PROOF = failure(Code.PROLOG, "the job is not running on this node: its extern step has ended")


class Message(NamedTuple):
    """With no result, it asks whether a step may start. With a hook, it is from `companion`."""

    step_id: int = 0
    result: Result | None = None
    cpu_seconds: float | None = None
    peak: StepPeak | None = None
    hook: Hook | None = None
    cpu_seconds_elsewhere: float = 0.0  # the part of `cpu_seconds` that the job's cgroup has not counted
    wants_use: bool = False  # it asks what the job has used, for its report
    survivors: tuple[Survivor, ...] = ()  # of the step, to be judged at the job's end
    may_be_for_another: bool = False  # the companion does not know its job


class Answer(NamedTuple):
    refusal: Result | None = None
    provision: Provision = Provision()
    devices: Mapping[str, tuple[str, ...]] = {}  # a step's own frame has only its share of these
    comment: str = ""
    nodes: tuple[str, ...] = ()  # the job's, from its main node; none once the job is over
    orders: tuple[Order, ...] = ()  # that other nodes have sent so far
    pids_cgroup: str = ""  # for its processes to join, on v1
    asked: Asked = Asked()
    used: Used | None = None
    takes_survivors: bool = False


def _line(value: Message | Answer) -> bytes:
    return json.dumps(schema.dump(value)).encode() + b"\n"


async def send(job_id: int, message: Message) -> Answer | None:
    """Returns None if no extern step of ours answers."""
    with suppress(OSError, ValueError):
        reader, writer = await asyncio.open_unix_connection(JOB_SOCKET.format(job_id), limit=MAX_LINE_BYTES)
        with closing(writer):
            writer.write(_line(message))
            return schema.load(Answer, json.loads(await reader.readline()))
    return None


async def ask(job_id: int) -> Answer:
    """An answer with no refusal is the proof. This waits for a Prolog that is still running."""
    async for _ in Backoff(shortest=0.01, longest=1):
        if answer := await send(job_id, Message()):
            return answer
        # It is upstream's, whose Running follows its Prolog; or it has only just started, or has no such socket.
        reply = await rpc.check_status(sockets.path_of(job_id, EXTERN))
        if reply and reply.status == Status.Running and not reply.withholds:
            return Answer()
        if not reply or reply.status != Status.Configuring:
            break
    return Answer(NO_PROOF)


def _message(line: bytes) -> Message:
    if line == ANY_EPILOG:
        return Message(hook=Hook.EPILOG, may_be_for_another=True)
    return schema.load(Message, json.loads(line))


def handler(
    answer: Callable[[Message], Awaitable[Answer]],
) -> Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]:
    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, ValueError):
            writer.write(_line(await answer(_message(await reader.readline()))))

    return handle
