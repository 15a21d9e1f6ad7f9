"""A gRPC channel to a daemon that may stop at any moment."""

import asyncio
import errno
import os
from typing import Any

from grpclib import client, utils
from grpclib.protocol import H2Protocol


class _Wrapper(utils.Wrapper):
    """grpclib ends a call that is late or cut off by cancelling its task, and does not withdraw the cancel.

    From Python 3.13 on, the task's next `owned_tasks` would then cancel it for good. So this withdraws it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._woken: list[asyncio.Task[Any]] = []

    def cancel(self, error: Exception) -> None:
        self._woken += self._tasks
        super().cancel(error)

    def __exit__(self, *raised: Any) -> None:
        while (task := asyncio.current_task()) and task in self._woken:
            self._woken.remove(task)
            task.uncancel()
        super().__exit__(*raised)


class _DeadlineWrapper(_Wrapper, utils.DeadlineWrapper):
    pass


# Each call makes its wrapper by one of these names.
vars(client).update(Wrapper=_Wrapper, DeadlineWrapper=_DeadlineWrapper)


class Channel(client.Channel):
    async def __connect__(self) -> H2Protocol:
        """grpclib returns a connection that was lost as it was made, and then raises AttributeError on it."""
        protocol = await super().__connect__()
        if protocol.connection.is_closing():
            raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        return protocol
