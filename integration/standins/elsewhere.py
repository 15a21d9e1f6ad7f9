"""The rest of a job of two nodes, as node1 sees it: node2's craned, and what cranectld tells users of its steps."""

from pathlib import Path

from .messages import Server, pb, unary

HOSTS = Path("/etc/hosts")


class Elsewhere:
    def __init__(self):
        self.steps = {}  # The status of each step that runs on node2 alone, by job and step.
        self.deliveries = []  # Each ReceivePmixPort for a supervisor on node2; see `deliver`.
        self.takes_them = True
        self.queries = 0
        self._craned, self._cranectld = Server(), Server()

    def __enter__(self):
        self._hosts = HOSTS.read_text()
        HOSTS.write_text(f"{self._hosts}127.0.0.2 node2\n")
        receive, query = unary(self._receive, pb.PmixDelivery), unary(self._query, pb.JobQuery)
        self._craned._listen("127.0.0.2:10010", "Craned", {"ReceivePmixPort": receive})
        self._cranectld._listen("127.0.0.1:10011", "CraneCtld", {"QueryJobsInfo": query})
        return self

    def __exit__(self, *_):
        self._craned.stop()
        self._cranectld.stop()
        HOSTS.write_text(self._hosts)

    def _receive(self, request, _):
        self.deliveries.append(request)
        return pb.Ok(ok=self.takes_them)

    def deliver(self, job):
        """Hands the last one on as craned would, to a job of this node that plays node2's part."""
        request = self.deliveries[-1]
        ports = [{"craned_id": entry.craned_id, "port": entry.port} for entry in request.pmix_ports]
        assert job.steps[request.step_id].call("ReceivePmixPort", pb.PmixPorts(pmix_ports=ports), pb.Ok).ok

    def _query(self, request, _):
        self.queries += 1
        (wanted,) = request.filter_job_ids
        steps = [
            {"step_id": ids[1], "status": status}
            for ids, status in self.steps.items()
            if ids[0] == wanted.job_id
        ]
        return pb.Jobs(ok=True, job_info_list=[{"step_info_list": steps}])
