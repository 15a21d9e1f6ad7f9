"""Two FIFOs, through which a companion calls its job's extern step once, with no interpreter of its own.

It opens `.answer`, writes a line to `.call`, and reads. We hold `.answer` open for writing, so a companion reads
its end if we have died or have already answered. It then goes on as `craned.companion`.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from ...engine.owed import File
from ...procs.waiting import readable
from .. import files


class Bell:
    def __init__(self, flag: str, stack: ExitStack) -> None:
        """The FIFOs are beside that flag, until the stack unwinds. A companion that has them open is still answered."""
        self._call = self._make(f"{flag}.call", stack)
        try:
            self._answer = self._make(f"{flag}.answer", stack)  # last, since a companion looks for this one
        except OSError:
            os.close(self._call)
            raise

    @staticmethod
    def _make(path: str, stack: ExitStack) -> int:
        files.clear(path)
        os.mkfifo(path, 0o600)
        stack.callback(File.just_made(path).remove, whatever_its_time=True)  # a write changes its time
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)

    async def serve(self, work: Callable[[], Awaitable[object]]) -> None:
        """Wait for the call, and answer it once the work is done."""
        try:
            await readable(self._call)
            with suppress(OSError, ValueError):  # as for a call through the socket
                await work()
                os.write(self._answer, b"\n")
        finally:
            os.close(self._call)
            os.close(self._answer)
