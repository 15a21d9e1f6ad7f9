"""Running hooks outside tasks: one at a time under `Serial`, and epilogs from what was written down."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..procs.containment import Container
from ..procs.offload import lock
from ..rules.errors import Problem
from ..store.ledger import Debt
from ..store.state import State
from .context import Context
from .hooks import Failure, Runner, Setting


@asynccontextmanager
async def turn(
    context: Context, state: State | None, cancel: asyncio.Future[Any] | None = None
) -> AsyncIterator[None]:
    """Wait until no other process with this state directory runs a node hook. None does not wait."""
    fd = None
    try:
        if state:
            fd = state.open_lock("serial.lock")
            await lock(context.reaper, fd, fcntl.LOCK_EX, cancel)
    except (Problem, OSError) as error:  # out of turn is better than not at all
        context.observer.notice(f"Serial is not in force: {error}")
    try:
        yield
    finally:
        if fd is not None:
            os.close(fd)


def setting_for(debt: Debt, container: Container | None) -> Setting:
    return Setting(debt.user, debt.cwd, debt.umask, container, debt.step_id)


async def pay(
    context: Context, state: State, key: str, debt: Debt, container: Container | None
) -> Failure | None:
    """Run a list of epilogs, then strike it from the ledger."""
    if not debt.scripts:
        return None
    async with turn(context, state if debt.serial else None):
        failed = await Runner(context).run(debt.scripts, setting_for(debt, container), lambda _: debt.env)
    context.ledger.drop(key)
    return failed
