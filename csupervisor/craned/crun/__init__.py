"""A crun step's streams, which go through cfored."""

from contextlib import AsyncExitStack

from ...engine.context import Context
from ...procs.ending import EndRequest
from ...rules.errors import Problem
from ...rules.outcome import Code, Refusal, Result, failure
from ...rules.spec import StepSpec
from ...rules.text import message
from ..wire.frame import Frame
from .inbox import Inbox
from .link import Link
from .outbox import Outbox, Type
from .tasks import ForwardedStreams
from .x11 import set_up


class Crun:
    def __init__(self, stack: AsyncExitStack, context: Context, frame: Frame, request: EndRequest) -> None:
        """Begins to register with cfored. Leaving `stack` flushes the streams and unregisters."""
        self._stack, self._context, self._x11 = stack, context, frame.io.x11
        self._outbox, self._inbox = Outbox(), Inbox(self._complain)
        self.refusal: Result | None = None  # why the step cannot run
        reaper, spec, io = context.reaper, frame.spec, frame.io
        try:
            self.streams = ForwardedStreams(reaper, spec, io, self._outbox, self._inbox)
        except Problem as problem:
            self.refusal = failure(Code.PREPARATION, str(problem))
            plain = io._replace(input="", output="", error="")
            self.streams = ForwardedStreams(reaper, spec, plain, self._outbox, self._inbox)
        self.link = Link(context, spec, io, frame.node, request, self._outbox, self._inbox)
        stack.push_async_callback(self.link.close)
        stack.push_async_callback(self.streams.flushed)

    def _complain(self, text: str) -> None:
        self._context.observer.notice(text)
        self._outbox.write(Type.STDERR, 0, message(text))

    async def set_up_x11(self, spec: StepSpec) -> dict[str, str]:
        """Returns variables for the tasks, or raises Refusal. It needs the home that a Prolog may mount."""
        if not self._x11 or spec.refusal:
            return {}
        reaper, user = self._context.reaper, spec.job.user
        try:
            return await set_up(self._stack, reaper, user, self._x11, self._outbox, self._inbox)
        except (OSError, ValueError) as error:
            raise Refusal(failure(Code.PREPARATION, f"cannot set up X11: {error}")) from error
