"""A crun step's streams, which go through cfored."""

from contextlib import AsyncExitStack

from ...engine.context import Context
from ...engine.streams import Streams
from ...procs.ending import EndRequest
from ...rules.errors import Problem
from ...rules.outcome import Code, Result, failure
from ...rules.spec import StepSpec
from ...rules.text import message
from ..wire.frame import Io
from ..wire.settings import NodeSettings
from .inbox import Inbox
from .link import Link
from .outbox import Outbox, Type
from .tasks import ForwardedStreams
from .x11 import set_up


async def attach(
    stack: AsyncExitStack, context: Context, spec: StepSpec, io: Io, node: NodeSettings, request: EndRequest
) -> tuple[Link, Streams, dict[str, str], Result | None]:
    """Returns variables for the tasks too, and why the step cannot run. Leaving `stack` flushes and closes."""
    outbox = Outbox()

    def complain(text: str) -> None:
        context.observer.notice(text)
        outbox.write(Type.STDERR, 0, message(text))

    inbox = Inbox(complain)
    env: dict[str, str] = {}
    refusal = None
    try:
        streams = ForwardedStreams(context.reaper, spec, io, outbox, inbox)
    except Problem as problem:
        refusal = failure(Code.PREPARATION, str(problem))
        streams = ForwardedStreams(
            context.reaper, spec, io._replace(input="", output="", error=""), outbox, inbox
        )
    link = Link(context, spec, io, node, request, outbox, inbox)
    stack.push_async_callback(link.close)
    stack.push_async_callback(streams.flushed)
    if io.x11 and not (spec.refusal or refusal):
        try:
            env = await set_up(stack, context.reaper, spec.job.user, io.x11, outbox, inbox)
        except (OSError, ValueError) as error:
            refusal = failure(Code.PREPARATION, f"cannot set up X11: {error}")
    return link, streams, env, refusal
