"""Signals as callbacks on the event loop.

asyncio's own handling queues a byte per signal in a small buffer and drops the overflow, so a burst of
SIGCHLD could hide a cancel. Here the byte only wakes the loop.
"""

import asyncio
import os
import signal
from collections.abc import Callable

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)  # these mean something only to the user's program


def job_signals() -> list[int]:
    """Returns those that `run` and `alloc` take for their job."""
    return cancel_signals() + [number for number in PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]


def cancel_signals() -> list[int]:
    """HUP is not among them under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, *hangup]


class Signals:
    def __init__(self) -> None:
        self._callbacks: dict[int, Callable[[int], None]] = {}
        self._arrived: dict[int, None] = {}
        self._wakeup, write_end = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        asyncio.get_running_loop().add_reader(self._wakeup, self._dispatch)

    def handle(self, number: int, callback: Callable[[int], None]) -> None:
        self._callbacks[number] = callback
        signal.signal(number, lambda arrived, _: self._arrived.setdefault(arrived))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def _dispatch(self) -> None:
        os.read(self._wakeup, 65536)
        # SIGCHLD last: when Ctrl-C reaches a task and us together, the cancel is the cause of its end.
        for number in sorted(self._arrived, key=lambda number: number == signal.SIGCHLD):
            del self._arrived[number]
            self._callbacks[number](number)
