"""The request to end a step or job."""

import asyncio

from ..rules.outcome import Ending


class Stop:
    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[Ending] = loop.create_future()
        self.hurry: asyncio.Future[None] = loop.create_future()  # cuts the ending's grace short

    def end(self, ending: Ending) -> None:
        """The first ending is the cause. A later one with no grace only hastens the kill."""
        if not self.ending.done():
            self.ending.set_result(ending)
        elif not ending.grace:
            self.hasten()

    def hasten(self) -> None:
        if not self.hurry.done():
            self.hurry.set_result(None)
