"""craned: starts supervisors and hears their reports."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import grpc

from . import cgroups
from .messages import Server, delimited, pb, unary
from .supervisor import READY, Report, Supervisor

SOCKET = Path("/var/crane/craned/craned.sock")
OUTPUT = Path("/var/crane/craned/stdout")


class Craned(Server):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        self.popen = {"umask": 0o022}  # More arguments for Popen: how craned itself was started.
        self.supervisors = []
        self.strays = []  # Reports about steps that were never started.
        self.refusals = 0  # So many reports are heard but answered UNAVAILABLE, as by a stopping craned.
        self.refused = []
        self._by_id = {}

    def start(self, *, gzip=False):
        """With `gzip`, as under CompressedRpc."""
        SOCKET.parent.mkdir(parents=True, exist_ok=True)
        self._listen(
            f"unix://{SOCKET}",
            "Craned",
            {"StepStatusChange": unary(self._status_change, pb.StatusChange)},
            compression=grpc.Compression.Gzip if gzip else None,
        )

    def restart(self):
        """Starts afresh, and returns the CheckStatus reply of every socket that it finds, by `J.S`."""
        self.stop()
        for supervisor in self.supervisors:
            supervisor.disconnect()
        self.start()
        found = filter(
            None, (re.fullmatch(r"step_(\d+)\.(\d+)\.sock", name) for name in os.listdir("/tmp/crane"))
        )
        supervisors = [self._by_id[int(match[1]), int(match[2])] for match in found]
        return {supervisor.name: supervisor.check() for supervisor in supervisors}

    def _status_change(self, change, context):
        report = Report.of(change)
        if self.refusals:
            self.refusals -= 1
            self.refused.append(report)
            context.abort(grpc.StatusCode.UNAVAILABLE, "craned is not ready")
        if supervisor := self._by_id.get((change.job_id, change.step_id)):
            supervisor.receive(report)
        else:
            self.strays.append(f"{report} about unknown step {change.job_id}.{change.step_id}")
        return pb.Ok(ok=True)

    def spawn(self, frame, *, data=None, close_input=False):
        """Makes the step's cgroup, shakes hands and moves the process. `data` replaces the frame's bytes."""
        supervisor = self._by_id[frame.job_id, frame.step_id] = Supervisor(frame)
        system = f"{supervisor.cgroup}/system"
        cgroups.create(system, frame.step_spec.res)
        with OUTPUT.open("ab") as output:
            supervisor.spawn(
                self.program,
                delimited(frame.SerializeToString()) if data is None else data,
                close_input=close_input,
                cwd="/",
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **self.popen,
            )
        self.supervisors.append(supervisor)
        if supervisor.answer == READY:
            with suppress(ProcessLookupError):
                cgroups.move(supervisor.pid, system, frame.cpuset_cg_str)
        return supervisor

    @property
    def output(self):
        """What supervisors wrote to the stdout and stderr that they inherited."""
        return OUTPUT.read_text(errors="replace") if OUTPUT.exists() else ""
