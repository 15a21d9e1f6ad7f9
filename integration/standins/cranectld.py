"""cranectld's internal service: the drain flag, and statuses sent past craned."""

import math

from .craned import REGISTRATION
from .messages import Server, pb, unary


class Cranectld(Server):
    def __init__(self, craned):
        super().__init__()
        self.calls = []  # pb.Drain and pb.StatusChange, in the order taken
        self.refused = []  # Each pb.Drain that came while the node was down.
        self._craned = craned

    def start(self, *, port=10013, tls=None, register=True):
        """Without `register`, the node stays down until `craned.register()`."""
        self._craned.register(REGISTRATION if register else math.inf)
        methods = {
            "UpdateNodeDrainState": unary(self._hear, pb.Drain),
            "StepStatusChange": unary(self._hear, pb.StatusChange),
        }
        credentials = tls and tls.server_credentials(mutual=True)
        self._listen(f"127.0.0.1:{port}", "CraneCtldForInternal", methods, credentials=credentials)

    def _hear(self, request, context):
        if isinstance(request, pb.Drain) and not self._craned.registered:
            self.refused.append(request)
            return pb.Ok(ok=False)
        self.calls.append(request)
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
