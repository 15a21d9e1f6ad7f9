"""A daemon that goes away at any moment of a call is out of reach, and no fault of ours."""

import asyncio
import socket

import pytest

from csupervisor.containers.cri import CriError, Runtime


@pytest.mark.parametrize("turns", range(8))
def test_a_runtime_that_stops_while_it_is_being_called_cannot_be_reached(tmp_path, turns):
    path = str(tmp_path / "socket")

    async def main():
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen()
            call = asyncio.create_task(Runtime(path, "", 60).call("ContainerStatus", id="a"))
            for _ in range(turns):
                await asyncio.sleep(0)
        await call

    with pytest.raises(CriError, match="cannot reach the container runtime"):
        asyncio.run(main())
