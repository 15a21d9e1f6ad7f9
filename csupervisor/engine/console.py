"""Our own lines on the caller's stderr."""

import asyncio
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from ..procs.stderr import to_stderr
from ..rules.events import Activity, Observer
from ..rules.outcome import CANCELLED
from ..rules.text import message

SLOW_SECONDS = 2


class Stderr:
    """Writes without waiting, so that a pager or a stopped terminal holds up no timeout and no epilog."""

    def __init__(self) -> None:
        self._waiting = bytearray()
        self._fd: int | None = None
        with suppress(OSError):
            if os.isatty(2) or stat.S_ISFIFO(os.fstat(2).st_mode):
                # Opened anew: O_NONBLOCK on the caller's own descriptor would reach the tasks.
                self._fd = os.open("/proc/self/fd/2", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)

    def write(self, data: bytes) -> None:
        if self._fd is None:
            to_stderr(data)
        else:
            self._waiting += data
            self._send(self._fd)

    def _send(self, fd: int) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting:
                del self._waiting[: os.write(fd, self._waiting)]
        except BlockingIOError:
            loop.add_writer(fd, self._send, fd)
            return
        except OSError:
            self._waiting.clear()
        loop.remove_writer(fd)

    def close(self) -> None:
        to_stderr(bytes(self._waiting))
        self._waiting.clear()


class Console(Observer):
    def __init__(
        self, write: Callable[[bytes], None], *, verbose: bool = False, terminal: bool = False
    ) -> None:
        self.write, self._verbose, self._terminal = write, verbose, terminal
        self._slow: dict[Activity, asyncio.TimerHandle] = {}
        self._named: set[str] = set()

    def notice(self, text: str) -> None:
        self.write(message(text))

    def began(self, activity: Activity) -> None:
        if self._verbose:
            self.notice(f"{activity.title}: started as {activity.user}")
        elif self._terminal and activity.hook:
            self._slow[activity] = asyncio.get_running_loop().call_later(SLOW_SECONDS, self._name, activity)

    def _name(self, activity: Activity) -> None:
        name = f"{activity.hook} {activity.script}"
        if name not in self._named:  # once, however many tasks run it
            self._named.add(name)
            self.notice(f"waiting for {name}")

    def ended(self, activity: Activity) -> None:
        if timer := self._slow.pop(activity, None):
            timer.cancel()
        if self._verbose:
            self.notice(f"{activity.summary()} ({activity.seconds:.3f} s)")
        elif activity.outcome == CANCELLED and activity.task is not None:
            return  # the step says why, once for all of its tasks
        elif activity.hook and activity.failed:
            self.notice(activity.summary())
        why = activity.errors or filter(None, [activity.quotation])
        for line in activity.output if self._verbose else why if activity.failed else ():
            self.write(f"    {line}\n".encode())

    def drain(self, reason: str) -> None:
        self.notice(f"node drained: {reason}")
