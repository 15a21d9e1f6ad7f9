"""cranectld's internal service: the drain flag, and statuses sent past craned."""

import math
from contextlib import contextmanager

import grpc

from .craned import REGISTRATION
from .messages import Server, pb, unary

IDLE, DOWN, POWER_IDLE = 0, 3, 1


class Cranectld(Server):
    def __init__(self, craned):
        super().__init__()
        self.calls = []  # pb.Drain and pb.StatusChange, in the order taken
        self.refused = []  # Each pb.Drain that came while the node was down.
        self.drained = False  # An administrator resumes the node by clearing this.
        self.reason = ""  # Of the call that last changed `drained`.
        self._craned = craned

    def start(self, *, port=10013, tls=None, register=True, gzip=False):
        """It forgets any drain. Without `register`, the node stays down until `craned.register()`."""
        self.drained = False
        self._craned.register(REGISTRATION if register else math.inf)
        methods = {
            "UpdateNodeDrainState": unary(self._hear, pb.Drain),
            "StepStatusChange": unary(self._hear, pb.StatusChange),
            "QueryCranedInfo": unary(self._describe, pb.NodeQuery),
        }
        credentials = tls and tls.server_credentials(mutual=True)
        options = {"credentials": credentials, "compression": grpc.Compression.Gzip if gzip else None}
        self._listen(f"127.0.0.1:{port}", "CraneCtldForInternal", methods, **options)

    def _describe(self, request, _):
        # The real reply is long enough for gRPC to compress it.
        node = {"hostname": "node1".ljust(400), "resource_state": self._resource_state}
        node["control_state"] = int(self.drained)
        return pb.Nodes(craned_info_list=[node] if request.craned_name == "node1" else [])

    @property
    def _resource_state(self):
        return IDLE if self._craned.registered else DOWN

    @contextmanager
    def answering_cinfo(self):
        """Serves the port for users' commands, which alone tells a drain's reason."""

        def query(request, _):
            wanted = [
                "node1" in request.filter_nodes,
                self._resource_state in request.filter_craned_resource_states,
                int(self.drained) in request.filter_craned_control_states,
                POWER_IDLE in request.filter_craned_power_states,
            ]
            return pb.Cluster(ok=True, partitions=[{"craned_lists": [{"reason": self.reason}] * all(wanted)}])

        public = Server()
        public._listen("127.0.0.1:10011", "CraneCtld", {"QueryClusterInfo": unary(query, pb.ClusterQuery)})
        try:
            yield
        finally:
            public.stop()

    def _hear(self, request, context):
        if isinstance(request, pb.Drain) and not self._craned.registered:
            self.refused.append(request)
            return pb.Ok(ok=False)
        self.calls.append(request)
        if isinstance(request, pb.Drain) and request.craned_id == "node1" and self.drained != request.drain:
            self.drained, self.reason = request.drain, request.reason
        return pb.Ok(ok=isinstance(request, pb.StatusChange) or request.craned_id == "node1")

    @property
    def drains(self):
        """The reason of each call that drained this node."""
        return [
            c.reason for c in self.calls if isinstance(c, pb.Drain) and c.drain and c.craned_id == "node1"
        ]

    @property
    def statuses(self):
        """(job, step, status, code) of each status that names this node. The real one ignores the others."""
        return [
            (c.job_id, c.step_id, pb.Status.Name(c.new_status), c.exit_code)
            for c in self.calls
            if isinstance(c, pb.StatusChange) and c.craned_id == "node1"
        ]
