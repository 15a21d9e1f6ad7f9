"""A directory that a step's user fills, and that goes with the step even if its supervisor is killed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from ..procs.launch import Launch
from ..procs.waiting import first
from ..rules.outcome import OK
from ..rules.spec import StepSpec
from ..store.ledger import Scratch
from .context import Context

REMOVAL_SECONDS = 30


@asynccontextmanager
async def scratch(context: Context, spec: StepSpec, path: str) -> AsyncIterator[None]:
    """One of the user's processes is to make it."""
    key, directory = f"scratch-{spec.id}", Scratch(path, spec.job.user)
    context.ledger.try_put(key, directory)
    try:
        yield
    finally:
        await remove(context, key, directory)


async def remove(context: Context, key: str, directory: Scratch) -> None:
    """As the user, who may have put anything in it."""
    child = context.reaper.spawn(
        Launch(("rm", "-rf", "--", directory.path), user=directory.user, search=True)
    )
    await first(child.ended, timeout=REMOVAL_SECONDS)
    if not (child.ended.done() and child.ended.result() == OK):
        context.observer.notice(f"cannot remove {directory.path}")
    context.ledger.drop(key)
