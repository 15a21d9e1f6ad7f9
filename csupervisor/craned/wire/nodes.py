"""What `csupervisor node` asks of cranectld. Each call is made once, and a Problem says why it has failed."""

import os
from contextlib import closing, suppress
from typing import Any

from ...config.cluster import Controller, Tls, controller, public_controller, tls
from ...config.document import READ_SECONDS
from ...procs.offload import compute
from ...procs.reaper import Reaper
from ...rules.errors import Problem
from ...rules.node import NodeReport
from ...rules.text import printable
from . import rpc
from .ctld import CALL_SECONDS, DRAINED, SERVICE
from .dial import dial
from .messages import make

ACTIVITIES = dict(enumerate(["IDLE", "MIX", "ALLOC", "DOWN"]))
POWER_STATES = range(8)
PUBLIC_QUERY = "/crane.grpc.CraneCtld/QueryClusterInfo"


class RemoteNode:
    def __init__(self, reaper: Reaper, name: str) -> None:
        self._reaper, self._name = reaper, name

    async def report(self) -> NodeReport:
        reply = await self._ask(
            f"{SERVICE}/QueryCranedInfo", make("NodeQuery", craned_id=self._name), "Nodes"
        )
        if not reply.nodes:
            raise Problem(f"cranectld has no node named {self._name}")
        node = reply.nodes[0]
        activity, drained = ACTIVITIES.get(node.resource_state, "UNKNOWN"), node.control_state == DRAINED
        return NodeReport(activity, drained, await self._reason() if drained else "")

    async def _reason(self) -> str:
        """Only the port for users' commands tells it."""
        states = {"resource_states": ACTIVITIES, "control_states": [DRAINED], "power_states": POWER_STATES}
        with suppress(Problem):
            reply = await self._ask(
                PUBLIC_QUERY, make("ClusterQuery", nodes=[self._name], **states), "Partitions"
            )
            return next((printable(group.reason) for one in reply.partitions for group in one.groups), "")
        return ""

    async def set_drained(self, drained: bool, reason: str) -> bool:
        """Returns whether cranectld has taken it."""
        request = make("Drain", craned_id=self._name, drain=drained, reason=reason)
        return bool((await self._ask(f"{SERVICE}/UpdateNodeDrainState", request, "Ok")).ok)

    async def _ask(self, path: str, request: Any, reply: str) -> Any:
        def read() -> tuple[Controller, Tls | None]:
            return (
                public_controller(os.environ)
                if path == PUBLIC_QUERY
                else (controller(os.environ), tls(os.environ))
            )

        try:
            where, certificate = await compute(self._reaper, read, READ_SECONDS)
            with closing(
                await dial(self._reaper, where.name, where.port, certificate, where.address)
            ) as channel:
                return await rpc.ask(channel, path, request, reply, CALL_SECONDS)
        except rpc.ERRORS as error:
            raise Problem(f"cannot reach cranectld: {rpc.explain(error)}") from error
