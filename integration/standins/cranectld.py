"""cranectld's internal service: the drain flag, and statuses sent past craned."""

from .messages import Server, pb, unary


class Cranectld(Server):
    def __init__(self):
        super().__init__()
        self.calls = []  # pb.Drain and pb.StatusChange, in the order heard

    def start(self, *, port=10013, tls=None):
        methods = {
            "UpdateNodeDrainState": unary(self._hear, pb.Drain),
            "StepStatusChange": unary(self._hear, pb.StatusChange),
        }
        credentials = tls and tls.server_credentials(mutual=True)
        self._listen(f"127.0.0.1:{port}", "CraneCtldForInternal", methods, credentials=credentials)

    def _hear(self, request, context):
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
