"""A crun step's streams, which go through cfored."""

from contextlib import AsyncExitStack

from ...engine.context import Context
from ...procs.ending import EndRequest
from ...rules.errors import Problem
from ...rules.spec import StepSpec
from ...rules.text import message
from ..setup import Worker
from ..wire.frame import X11, Frame, Io
from . import x11
from .inbox import Inbox, Sink
from .link import Link
from .outbox import Outbox, Type
from .tasks import ForwardedStreams


class Crun:
    def __init__(self, worker: Worker, frame: Frame, request: EndRequest) -> None:
        """Begin to register with cfored, which may send input before the step has its streams."""
        self._worker, self._outbox = worker, Outbox()
        self._inbox = Inbox(self._complain, has_eof=not frame.io.pty)
        self._inbox.tasks = {task_id: Sink(self._inbox) for task_id in frame.spec.tasks}
        self._streams: ForwardedStreams | None = None
        self.link = Link(worker, frame, request, self._outbox, self._inbox)

    def _complain(self, text: str) -> None:
        self._worker.log.notice(text)
        self._outbox.write(Type.STDERR, 0, message(text))

    def streams(self, spec: StepSpec, io: Io) -> ForwardedStreams:
        self._streams = ForwardedStreams(self._worker, spec, io, self._outbox, self._inbox)
        return self._streams

    async def set_up_x11(
        self, stack: AsyncExitStack, context: Context, spec: StepSpec, asked: X11
    ) -> dict[str, str]:
        """Returns variables for the tasks. Leaving `stack` closes the display and removes the cookie."""
        try:
            display = None
            if asked.forwarded:
                display = x11.Display(self._worker.tasks, self._outbox, self._inbox)
                stack.push_async_callback(display.close)
            return await x11.authorize(stack, context, spec.job.user, asked, display)
        except (OSError, ValueError) as error:
            raise Problem(f"cannot set up X11: {error}") from error

    async def close(self) -> None:
        """Flush the streams, and unregister."""
        if self._streams:
            await self._streams.flushed()
        await self.link.close()
