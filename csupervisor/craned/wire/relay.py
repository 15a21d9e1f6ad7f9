"""The daemons' relay, through which the supervisors of an MPI step learn how to reach each other.

cranectld keeps each node's first card. Whenever a call names as many nodes as it has cards, it sends all the
cards to those nodes, once and with no retry. So repeating a call repeats a delivery that was lost, and calls
that name ever fewer nodes tell which ones never came.
"""

import asyncio
import os
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from ...config.document import READ_SECONDS
from ...config.hosts import Host, hosts
from ...mpi.layout import Layout
from ...procs.channel import Channel
from ...procs.offload import compute
from ...procs.reaper import Reaper
from ...procs.waiting import first
from ...rules.text import printable
from . import dial, rpc
from .frame import Frame
from .messages import make

METHOD = "/crane.grpc.Craned/BroadcastPmixPort"
CALL_SECONDS = 10
REPEAT_SECONDS = 10
RETRY_SECONDS = 0.5
ROLL_CALL_SECONDS = 5


class CranedRelay:
    address = ""

    def __init__(self, reaper: Reaper, frame: Frame, layout: Layout) -> None:
        self._reaper, self._path = reaper, frame.craned_socket
        self._ids = {"job_id": frame.spec.job.id, "step_id": frame.spec.id}
        nodes, here = layout.nodes, layout.here
        self._here, self._nodes = here, [*nodes[here:], *nodes[:here]]  # ourselves first
        self._cards: asyncio.Future[dict[str, bytes]] = asyncio.get_running_loop().create_future()

    def deliver(self, request: Any) -> None:
        """craned's ReceivePmixPort."""
        if not self._cards.done():
            self._cards.set_result({printable(entry.craned_id): entry.port for entry in request.ports})

    async def resolve(self, node: str) -> list[str]:
        host = await compute(self._reaper, lambda: hosts(os.environ).get(node, Host(node)), READ_SECONDS)
        return await dial.resolve(self._reaper, [host.address or host.name])

    async def trade(self, card: bytes, seconds: float) -> Mapping[str, bytes]:
        loop = asyncio.get_running_loop()
        end = loop.time() + seconds
        while True:
            refused = await self._publish(card, len(self._nodes))
            pause = RETRY_SECONDS if refused else REPEAT_SECONDS
            await first(self._cards, timeout=min(pause, end - loop.time()))
            if self._cards.done() or loop.time() >= end:
                break
        if not (self._cards.done() or refused):
            await self._call_roll(card)
        if not self._cards.done():
            raise OSError(f"craned's relay failed: {refused or 'it delivered nothing'}")
        return self._cards.result()

    async def _call_roll(self, card: bytes) -> None:
        # One node's call answers most of the others too, so they take turns.
        await first(self._cards, timeout=ROLL_CALL_SECONDS * self._here / len(self._nodes))
        for count in range(len(self._nodes), 0, -1):
            if self._cards.done() or await self._publish(card, count):
                break
        await first(self._cards, timeout=ROLL_CALL_SECONDS)

    async def _publish(self, card: bytes, count: int) -> str:
        """Returns why it failed, if it did."""
        nodes = self._nodes[:count]
        request = make("PmixBroadcast", craned_id=nodes[0], craned_ids=nodes, port=card, **self._ids)
        try:
            with closing(Channel(path=self._path, codec=rpc.CODEC)) as channel:
                return "" if await rpc.call(channel, METHOD, request, CALL_SECONDS) else "it refused"
        except rpc.ERRORS as error:
            return rpc.explain(error)
