"""A job's `--signal` without `B:`, for the steps inside the job.

Their frames name the signal, but with the step's own time limit. Only the primary step knows when the job ends.
"""

import asyncio
import math
import time
from collections.abc import Sequence

from ..rules.spec import Warn
from .peers import Peers


class JobWarnings:
    def __init__(self, warnings: Sequence[Warn], peers: Peers, tasks: asyncio.TaskGroup) -> None:
        self._warnings, self._peers, self._tasks = warnings, peers, tasks
        self._timers: list[asyncio.TimerHandle] = []

    def set_clock(self, start: float, limit: float | None, deadline: float | None) -> None:
        self.stop()
        end = min(math.inf if limit is None else start + limit, math.inf if deadline is None else deadline)
        if (left := end - time.time()) < math.inf:
            later = asyncio.get_running_loop().call_later
            self._timers = [
                later(left - w.seconds, self._send, w) for w in self._warnings if w.seconds < left
            ]

    def stop(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _send(self, warning: Warn) -> None:
        self._tasks.create_task(self._peers.warn_inner_steps(warning.number))
