"""Taking cards between the supervisors of an MPI step, through the craned of the node that is to have each.

cranectld has a relay for this too. But it keeps a step's first cards for good unless the step had `--mpi`, and
would give them to the job's next run.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ...config.cluster import craned_port
from ...config.document import READ_SECONDS
from ...config.hosts import Host, hosts
from ...procs.offload import compute
from ...procs.reaper import Reaper
from ...rules.text import printable
from . import dial, rpc
from .frame import Frame
from .messages import make

METHOD = "/crane.grpc.Craned/ReceivePmixPort"
CALL_SECONDS = 10


class CranedRelay:
    address = ""

    def __init__(self, reaper: Reaper, frame: Frame) -> None:
        self._reaper, self._node, self._port = reaper, frame.node, 0
        self._ids = {"job_id": frame.spec.job.id, "step_id": frame.spec.id}
        self._hosts: dict[str, Host] = {}
        self._addresses: dict[str, list[str]] = {}
        self._cards: dict[str, asyncio.Future[bytes]] = defaultdict(asyncio.get_running_loop().create_future)

    def deliver(self, request: Any) -> None:
        """craned's ReceivePmixPort."""
        for entry in request.ports:
            if not (card := self.card_of(printable(entry.craned_id))).done():
                card.set_result(entry.port)

    def card_of(self, node: str) -> asyncio.Future[bytes]:
        return self._cards[node]

    async def find(self, nodes: Sequence[str]) -> dict[str, list[str]]:
        def look() -> tuple[int, dict[str, Host], dict[str, list[str]]]:
            known = hosts(os.environ)
            found = {node: known.get(node, Host(node)) for node in nodes}
            addresses = {
                node: dial.addresses_of(host.name, self._node.tls, host.address)
                for node, host in found.items()
            }
            return craned_port(os.environ), found, addresses

        seconds = READ_SECONDS + dial.RESOLVE_SECONDS
        self._port, self._hosts, self._addresses = await compute(self._reaper, look, seconds)
        return self._addresses

    async def send(self, node: str, card: bytes) -> bool:
        host, ports = self._hosts[node], [{"craned_id": self._node.craned_id.encode(), "port": card}]
        try:
            channel = await dial.connect(
                self._addresses[node], host.name, self._port, self._node.tls, host.address
            )
            with closing(channel):
                return await rpc.call(
                    channel, METHOD, make("PmixDelivery", ports=ports, **self._ids), CALL_SECONDS
                )
        except rpc.ERRORS as error:
            raise OSError(f"craned on {node}: {rpc.explain(error)}") from error
