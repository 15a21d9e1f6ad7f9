"""Work that could block on a user's file system, or must be done as the user, and so goes to a child."""

import json
import os
from collections.abc import Callable
from typing import Any

from ..procs.launch import DEFAULT_PATH, Launch
from ..procs.offload import call
from ..procs.reaper import Reaper
from ..rules.errors import Problem

WAIT_SECONDS = 60
AS_ROOT = Launch()


async def in_child(
    reaper: Reaper, doing: str, function: Callable[[], object], launch: Launch = AS_ROOT
) -> Any:
    """What `function` returns, as JSON carries it. A failure is the Problem "cannot `doing`: why"."""

    def answer() -> bytes:
        try:
            return json.dumps(function()).encode()
        except (OSError, Problem, ValueError) as error:
            raise OSError(getattr(error, "strerror", None) or error) from error

    try:
        return json.loads(await call(reaper, answer, launch, WAIT_SECONDS) or "null")
    except OSError as error:
        raise Problem(f"cannot {doing}: {str(error).strip()}") from None


async def run(reaper: Reaper, doing: str, argv: list[str], launch: Launch = AS_ROOT) -> None:
    """Run a program that prints nothing unless it fails."""
    path = f"{DEFAULT_PATH}:/usr/sbin:/sbin"
    await in_child(reaper, doing, lambda: os.execvpe(argv[0], argv, {"PATH": path}), launch)
