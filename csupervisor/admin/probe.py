"""Asking a program a question for `check`: a shell to parse a script, or the supervisor for its version."""

import asyncio
import signal
from functools import cache

from ..procs import marks
from ..procs.capture import Capture
from ..procs.ending import send
from ..procs.launch import Launch
from ..procs.reaper import Reaper
from ..procs.waiting import first
from ..rules.outcome import Outcome, TimedOut
from ..rules.text import lines

SECONDS = 10
_loop = cache(asyncio.new_event_loop)


def probe(*argv: str) -> tuple[Outcome, list[str]]:
    """How it ended, and the last lines of its stderr."""
    return _loop().run_until_complete(_run(argv))


@cache
def _reaper() -> Reaper:
    return Reaper(marks.new_owner().id)


async def _run(argv: tuple[str, ...]) -> tuple[Outcome, list[str]]:
    capture = Capture(_reaper(), Launch(argv=argv, env={"PATH": "/usr/bin:/bin"}))
    child = capture.child
    await first(child.ended, timeout=SECONDS)
    send(child.live, signal.SIGKILL)
    capture.finish()
    return child.ended.result() if child.ended.done() else TimedOut(SECONDS), lines(capture.error_tail, 300)
