"""Our own lines on the caller's stderr."""

import asyncio
from collections.abc import Callable

from ..rules.events import Activity, Observer
from ..rules.text import message

SLOW_SECONDS = 2


class Console(Observer):
    def __init__(
        self, write: Callable[[bytes], None], *, verbose: bool = False, terminal: bool = False
    ) -> None:
        self._write, self._verbose, self._terminal = write, verbose, terminal
        self._slow: dict[Activity, asyncio.TimerHandle] = {}
        self._named: set[str] = set()

    def notice(self, text: str) -> None:
        self._write(message(text))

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
        elif activity.hook and activity.failed:
            self.notice(activity.summary())
        for line in activity.output if self._verbose else activity.errors if activity.failed else ():
            self._write(f"    {line}\n".encode())

    def drain(self, reason: str) -> None:
        self.notice(f"node drained: {reason}")
