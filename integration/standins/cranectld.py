"""cranectld's internal service: the drain flag, and statuses sent past craned."""

import math

import grpc

from .craned import REGISTRATION
from .messages import Server, pb, unary


class Cranectld(Server):
    def __init__(self, craned):
        super().__init__()
        self.calls = []  # pb.Drain and pb.StatusChange, in the order taken
        self.refused = []  # Each pb.Drain that came while the node was down.
        self.drained = False  # An administrator resumes the node by clearing this.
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
        node = {"hostname": "node1".ljust(400), "control_state": int(self.drained)}
        return pb.Nodes(craned_info_list=[node] if request.craned_name == "node1" else [])

    def _hear(self, request, context):
        if isinstance(request, pb.Drain) and not self._craned.registered:
            self.refused.append(request)
            return pb.Ok(ok=False)
        self.calls.append(request)
        if isinstance(request, pb.Drain) and request.craned_id == "node1":
            self.drained = request.drain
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
