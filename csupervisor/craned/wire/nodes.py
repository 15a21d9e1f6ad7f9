"""What `csupervisor node` asks of cranectld. Each call is made once, and a Problem says why it has failed."""

from contextlib import suppress
from typing import Any

from ...procs.reaper import Reaper
from ...rules.errors import Problem
from ...rules.node import NodeReport
from ...rules.text import printable
from . import rpc
from .ctld import DRAINED, PUBLIC_SERVICE, SERVICE, ask, node_name
from .messages import make

ACTIVITIES = dict(enumerate(["IDLE", "MIX", "ALLOC", "DOWN"]))
POWER_STATES = range(8)
PUBLIC_QUERY = f"{PUBLIC_SERVICE}/QueryClusterInfo"


class RemoteNode:
    def __init__(self, reaper: Reaper, host_name: str) -> None:
        self._reaper, self._host_name = reaper, host_name

    async def report(self) -> NodeReport:
        name = await node_name(self._reaper, self._host_name)
        reply = await self._ask(f"{SERVICE}/QueryCranedInfo", make("NodeQuery", craned_id=name), "Nodes")
        if not reply.nodes:
            raise Problem(f"cranectld has no node named {name}")
        node = reply.nodes[0]
        activity, drained = ACTIVITIES.get(node.resource_state, "UNKNOWN"), node.control_state == DRAINED
        return NodeReport(activity, drained, await self._reason(name) if drained else "")

    async def _reason(self, name: str) -> str:
        """Only the port for users' commands tells it."""
        states = {"resource_states": ACTIVITIES, "control_states": [DRAINED], "power_states": POWER_STATES}
        with suppress(Problem):
            reply = await self._ask(PUBLIC_QUERY, make("ClusterQuery", nodes=[name], **states), "Partitions")
            return next((printable(group.reason) for one in reply.partitions for group in one.groups), "")
        return ""

    async def set_drained(self, drained: bool, reason: str) -> bool:
        """Returns whether cranectld has taken it."""
        name = await node_name(self._reaper, self._host_name)
        request = make("Drain", craned_id=name, drain=drained, reason=reason)
        return bool((await self._ask(f"{SERVICE}/UpdateNodeDrainState", request, "Ok")).ok)

    async def _ask(self, path: str, request: Any, reply: str) -> Any:
        try:
            return await ask(self._reaper, path, request, reply)
        except rpc.ERRORS as error:
            raise Problem(f"cannot reach cranectld: {rpc.explain(error)}") from error
