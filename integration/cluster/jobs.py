"""Jobs, as their users see them through Crane's commands."""

import json
import select
import shlex
import subprocess
from pathlib import Path

from ..standins import HOME, until
from .machines import DEADLINE

UNDER_WAY = ("Pending", "Configuring", "Starting", "Running", "Suspended", "Completing")


def poll(condition, what):
    """`until`, for a condition that costs a command."""
    return until(condition, what, DEADLINE, every=0.2)


def accounted(login, *options):
    """What cacct says of the jobs."""
    return json.loads(login.run("cacct", "--json", "--max-lines", 1000, *options).stdout)["job_info_list"]


class Job:
    def __init__(self, login, id):
        self._login, self.id = login, id

    def info(self):
        return poll(lambda: accounted(self._login, "--job", self.id), f"cacct to know job {self.id}")[0]

    def wait_until(self, condition, what):
        poll(lambda: condition(self.info()), f"job {self.id}: {what}")

    def wait_for(self, *states):
        self.wait_until(lambda info: info["status"] in states, " or ".join(states))

    def result(self):
        """Waits for its end, and returns its state and code."""

        def ended():
            return (info := self.info())["status"] not in UNDER_WAY and (info["status"], info["exit_code"])

        return poll(ended, f"job {self.id} to end")

    def step_result(self, step_id):
        """Once the job has ended."""

        def ended():
            steps = (step for step in self.info()["step_info_list"] if step["step_id"] == step_id)
            return next(((s["status"], s["exit_code"]) for s in steps if s["status"] not in UNDER_WAY), None)

        self.result()
        return poll(ended, f"the result of step {self.id}.{step_id}")

    @property
    def nodes(self):
        return self.info()["craned_list"]

    @property
    def output(self):
        path = Path(HOME, f"Crane-{self.id}.out")
        return path.read_text() if path.exists() else ""

    def cancel(self):
        self._login.run("ccancel", self.id, user="alice")

    def control(self, action):
        self._login.run("ccontrol", action, self.id)

    def limit_time(self, seconds):
        """Set once the job runs, so that a slow start cannot use the limit up. Crane's least is 11."""
        self._login.run("ccontrol", "update", f"job={self.id}", f"timelimit=0:0:{seconds}")


class Interactive:
    """A crun, calloc or cattach of alice's on the login host. With `terminal`, its stdin is one."""

    def __init__(self, login, name, argv, terminal=False, **options):
        self._login, self._name = login, name
        if terminal:
            command = f"set -m; {shlex.join(map(str, argv))}; exit"  # calloc needs a shell with job control
            argv = ["script", "--quiet", "--return", "--command", command, "/dev/null"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process = login.popen(*argv, user="alice", bufsize=0, **pipes | options)

    @property
    def job(self):
        found = poll(lambda: accounted(self._login, "--name", self._name), f"the job of {self._name}")
        return Job(self._login, found[0]["job_id"])

    def type(self, text):
        self.process.stdin.write(text.encode())

    def read_line(self):
        assert select.select([self.process.stdout], [], [], DEADLINE)[0], "no output came"
        return self.process.stdout.readline().decode()

    def finish(self):
        """Waits for the command, whose stdin stays open as a terminal's would. Returns itself."""
        stdin, self.process.stdin = self.process.stdin, None
        self.stdout, self.stderr = (data.decode() for data in self.process.communicate(timeout=DEADLINE))
        self.returncode = self.process.returncode
        stdin.close()
        return self
