"""Calls that get no answer, and what they leave of the task that made them."""

import asyncio
from contextlib import closing

import pytest
from grpclib.exceptions import StreamTerminatedError

from csupervisor.craned.wire import rpc
from csupervisor.craned.wire.messages import make
from csupervisor.procs.channel import Channel
from csupervisor.procs.waiting import race


@pytest.mark.parametrize(
    ("patience", "timeout", "error"),
    [(60, 0.05, TimeoutError), (0.05, 60, StreamTerminatedError), (0.05, None, StreamTerminatedError)],
    ids=["silent", "hangs-up", "hangs-up-with-no-timeout"],
)
def test_a_task_is_not_cancelled_later_for_a_call_that_has_failed(tmp_path, patience, timeout, error):
    async def ignore(_, writer):
        with closing(writer):
            await asyncio.sleep(patience)

    async def main():
        server = await asyncio.start_unix_server(ignore, path := str(tmp_path / "peer"))
        with closing(server), closing(Channel(path=path, codec=rpc.CODEC)) as channel, pytest.raises(error):
            await rpc.call(channel, f"{rpc.SUPERVISOR}/CheckStatus", make("Empty"), timeout)
        await race(asyncio.sleep(0))  # On Python 3.13, this renews a cancel that has not been withdrawn.
        await asyncio.sleep(0)
        return asyncio.current_task().cancelling()

    assert asyncio.run(main()) == 0
