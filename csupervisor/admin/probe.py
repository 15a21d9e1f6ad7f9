"""Asking a program a question for `check`: a shell to parse a script, or the supervisor for its version."""

import asyncio
from functools import cache

from ..procs import marks
from ..procs.launch import Launch
from ..procs.offload import NoAnswer, output_of
from ..procs.reaper import Reaper
from ..rules.outcome import OK, Outcome
from ..rules.text import printable

SECONDS = 10
_loop = cache(asyncio.new_event_loop)
_reaper = cache(lambda: Reaper(marks.new_owner().id))


def probe(*argv: str) -> tuple[Outcome, list[str]]:
    """Returns how it ended and, if it failed, the last lines of what it said."""

    async def run() -> None:
        await output_of(_reaper(), Launch(argv, {"PATH": "/usr/bin:/bin"}), SECONDS)

    try:
        _loop().run_until_complete(run())
    except NoAnswer as error:
        return error.outcome, [printable(line, 300) for line in error.words.splitlines()]
    return OK, []
