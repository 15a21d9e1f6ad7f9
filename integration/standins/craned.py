"""craned: starts supervisors and hears their reports."""

import math
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import grpc

from . import cgroups, processes
from .messages import Server, delimited, pb, unary
from .supervisor import READY, Report, Supervisor
from .waiting import until

SOCKET = Path("/var/crane/craned/craned.sock")
OUTPUT = Path("/var/crane/craned/stdout")
REGISTRATION = 0.3  # Seconds for which cranectld holds the node down after either has started.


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
        self.leaked = []  # Its own cgroups that it could not remove, and would at its next start.
        self.finds_workers = True  # That costs each supervisor one more connection than craned's.
        self.methods = {"StepStatusChange": unary(self._status_change, pb.StatusChange)}
        self.pool = threading.Semaphore(64)  # Its Prologs, Epilogs and ShutdownSupervisor each take a thread.
        self._by_id = {}
        self._unanswered = []
        self._registers_at = math.inf

    def start(self, *, gzip=False, register=True):
        """With `gzip`, as under CompressedRpc. Without `register`, the node is down until `register()`."""
        self.register(REGISTRATION if register else math.inf)
        SOCKET.parent.mkdir(parents=True, exist_ok=True)
        self._listen(
            f"unix://{SOCKET}",
            "Craned",
            self.methods,
            compression=grpc.Compression.Gzip if gzip else None,
        )

    def stop(self):
        self.wait_for_answers()
        super().stop()

    def wait_for_answers(self):
        """Until every report that was heard has had its answer. One whose answer is lost comes again."""
        until(lambda: not self._unanswered, "craned's answers")

    def register(self, after=0):
        self._registers_at = time.monotonic() + after

    @property
    def registered(self):
        return self.running and time.monotonic() >= self._registers_at

    def restart(self, *, register=True):
        """Starts afresh, and returns the CheckStatus reply of each step that answers, by `J.S`.

        A step with no socket, or no answer in time, is lost and dropped. An extern step takes its job along,
        unless another step of the job has answered: then only its socket is removed, and it is forgotten.
        """
        self.stop()
        if template := processes.template():  # It follows craned's process, and the test's goes on.
            processes.end(template, signal.SIGTERM)
        replies = {}
        steps = [step for step in self._by_id.values() if not step.cleared]
        for step in steps:
            step.disconnect()
            if step.socket.exists():
                with suppress(grpc.RpcError):
                    replies[step.name] = step.check()
        for step in steps:
            if step.name not in replies and not (step.exited_at or step.dropped):
                if step.frame.step_id == 0 and any(r.job_id == step.frame.job_id for r in replies.values()):
                    step.forget()
                elif step.frame.step_id == 0:
                    self.drop(step.frame.job_id)
                else:
                    step.drop()
        self.start(register=register)
        return replies

    def drop(self, job_id):
        """Gives a job up with no call to any of its supervisors."""
        for step in self._by_id.values():
            if step.frame.job_id == job_id and not step.cleared:
                step.drop()
        self.remove_job_cgroup(self._by_id[job_id, 0].frame.job_cg_str)

    def remove_job_cgroup(self, name):
        """Returns the processes that were still in it."""
        survivors = cgroups.remove(name)
        # A pids cgroup is the supervisor's to remove, unless the site has made it.
        craneds = (path for path in cgroups.subtree(name) if cgroups.is_craneds(path))
        self.leaked += [path for path in craneds if "user" not in path.parts]
        return survivors

    def _status_change(self, change, context):
        self._unanswered.append(report := Report.of(change))
        if not context.add_callback(self._unanswered.pop):
            self._unanswered.pop()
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
        supervisor = self._by_id[frame.job_id, frame.step_id] = Supervisor(frame, self.pool)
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
            if self.finds_workers:
                with suppress(OSError):
                    _ = supervisor.worker_pid
        return supervisor

    @property
    def output(self):
        """What supervisors wrote to the stdout and stderr that they inherited."""
        return OUTPUT.read_text(errors="replace") if OUTPUT.exists() else ""
