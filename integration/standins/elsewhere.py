"""The rest of a job of two nodes, as node1 sees it: node2's craned, and what cranectld tells users of its steps."""

from pathlib import Path

from .messages import Server, pb, unary

HOSTS = Path("/etc/hosts")


class Elsewhere:
    def __init__(self):
        self.steps = {}  # The status of each step that runs on node2 alone, by job and step.
        self.terminated = []  # The job, step and source of each TerminateSteps.
        self.queries = 0
        self._craned, self._cranectld = Server(), Server()

    def __enter__(self):
        self._hosts = HOSTS.read_text()
        HOSTS.write_text(f"{self._hosts}127.0.0.2 node2\n")
        terminate, query = unary(self._terminate, pb.TerminateSteps), unary(self._query, pb.JobQuery)
        self._craned._listen("127.0.0.2:10010", "Craned", {"TerminateSteps": terminate})
        self._cranectld._listen("127.0.0.1:10011", "CraneCtld", {"QueryJobsInfo": query})
        return self

    def __exit__(self, *_):
        self._craned.stop()
        self._cranectld.stop()
        HOSTS.write_text(self._hosts)

    def _terminate(self, request, _):
        for job_id, ids in request.job_step_ids_map.items():
            self.terminated += [(job_id, step_id, request.terminate_source) for step_id in ids.steps]
        return pb.Ok(ok=True)

    def _query(self, request, _):
        self.queries += 1
        (wanted,) = request.filter_job_ids
        steps = [
            {"step_id": ids[1], "status": status}
            for ids, status in self.steps.items()
            if ids[0] == wanted.job_id
        ]
        return pb.Jobs(ok=True, job_info_list=[{"step_info_list": steps}])
