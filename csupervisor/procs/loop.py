"""The one event loop."""

import asyncio
import gc
from collections.abc import Coroutine

from . import helper


def run(main: Coroutine[None, None, int]) -> int:
    """Run to its end, for a process that then exits: nothing is cancelled or closed."""
    gc.freeze()  # what the imports made is never garbage, and looking through it dirties pages
    gc.enable()
    return asyncio.new_event_loop().run_until_complete(_leaving_no_helper(main))


async def _leaving_no_helper(main: Coroutine[None, None, int]) -> int:
    try:
        return await main
    finally:
        await helper.dismiss()
