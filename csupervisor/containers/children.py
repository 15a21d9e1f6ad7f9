"""Work that could block on a user's file system, or must be done as the user, and so goes to a child."""

import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..procs.launch import DEFAULT_PATH, Launch
from ..procs.offload import NoAnswer, call, compute
from ..procs.reaper import Reaper
from ..rules.errors import Problem

WAIT_SECONDS = 60

T = TypeVar("T")


async def in_words(doing: str, work: Awaitable[T]) -> T:
    """A child's failure becomes the Problem "cannot `doing`: why"."""
    try:
        return await work
    except NoAnswer as error:
        raise Problem(f"cannot {doing}: {error}") from None


async def in_child(reaper: Reaper, doing: str, function: Callable[[], T]) -> T:
    return await in_words(doing, compute(reaper, function, WAIT_SECONDS))


async def as_launched(reaper: Reaper, doing: str, function: Callable[[], None], launch: Launch) -> None:
    await in_words(doing, call(reaper, function, launch, WAIT_SECONDS))


async def run(reaper: Reaper, doing: str, argv: list[str], launch: Launch) -> None:
    """Run a program that prints nothing unless it fails."""
    path = f"{DEFAULT_PATH}:/usr/sbin:/sbin"
    await as_launched(reaper, doing, lambda: os.execvpe(argv[0], argv, {"PATH": path}), launch)
