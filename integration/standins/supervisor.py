"""One supervisor process, as craned sees it: the handshake, the calls, the reports and the 2 s limit."""

import os
import select
import signal
import socket
import struct
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import grpc

from . import cgroups, processes
from .messages import pb
from .waiting import PATIENCE, SLOWDOWN, until

READY = b"\x02\x08\x01"
CALL_DEADLINE = 5 * SLOWDOWN
EXIT_LIMIT = 2 * SLOWDOWN


@dataclass(frozen=True)
class Report:
    """A StepStatusChange. Two compare equal when they say the same, whenever they arrived."""

    status: str
    final: str | None
    code: int
    reason: str
    timestamp: float
    at: float = field(compare=False)

    @classmethod
    def of(cls, change):
        return cls(
            at=time.monotonic(),
            status=pb.Status.Name(change.new_status),
            final=pb.Status.Name(change.final_status) if change.HasField("final_status") else None,
            code=change.exit_code,
            reason=change.reason,
            timestamp=change.timestamp.seconds + change.timestamp.nanos / 1e9,
        )

    def __str__(self):
        return f"Completing({self.final}, {self.code})" if self.status == "Completing" else self.status


class Supervisor:
    def __init__(self, frame, pool):
        self.frame, self._pool = frame, pool
        self.name = f"{frame.job_id}.{frame.step_id}"
        self.socket = Path(f"/tmp/crane/step_{self.name}.sock")
        self.script = Path(frame.crane_script_dir, f"Crane-{self.name}.sh")
        self.log = Path(frame.log_dir, f"{self.name}.log")
        self.cgroup = f"{frame.job_cg_str}/step_{frame.step_id}"
        self.reports = []
        self.sent = {}
        self.leftovers = []  # What craned found, and had to clear, once the process was gone.
        self.pid = self.answer = self.returncode = None
        self.spawned_at = self.ready_at = self.exited_at = None
        self.overran = self.killed = self.cleared = self.dropped = False
        self._changed = threading.Condition()
        self._channel = self._limit = None

    # Start-up

    def spawn(self, program, data, *, close_input=False, **popen):
        """Writes `data` to a new process and reads its answer. Like craned, sends no EOF first."""
        their_input, our_output = os.pipe()
        our_input, their_output = os.pipe()
        self.spawned_at = time.monotonic()
        self._process = subprocess.Popen(
            [f"csupervisor: [{self.name}]", "--input-fd", str(their_input), "--output-fd", str(their_output)],
            executable=program,
            pass_fds=(their_input, their_output),
            restore_signals=False,  # craned leaves SIGPIPE ignored
            **popen,
        )
        self.pid = self._process.pid
        os.close(their_input)
        os.close(their_output)
        with open(our_output, "wb", buffering=0) as output, open(our_input, "rb", buffering=0) as answers:
            with suppress(BrokenPipeError):
                output.write(data)
            if close_input:
                output.close()
            if select.select([answers], [], [], PATIENCE)[0]:
                self.answer = answers.read(64)
            self.ready_at = time.monotonic()
        threading.Thread(target=self._reap, daemon=True).start()

    def _reap(self):
        returncode = self._process.wait()
        with self._changed:
            self.exited_at, self.returncode = time.monotonic(), returncode
            self._changed.notify_all()

    # Calls

    def call(self, method, request=b"", reply=pb.Empty):
        """Calls the supervisor with craned's deadline. The request is a message or its bytes."""
        with self._changed:
            self._channel = self._channel or grpc.insecure_channel(
                f"unix://{self.socket}", [("grpc.use_local_subchannel_pool", 1)]
            )
        stub = self._channel.unary_unary(f"/crane.grpc.supervisor.Supervisor/{method}")
        body = request if isinstance(request, bytes) else request.SerializeToString()
        self.sent.setdefault(method, time.monotonic())
        return reply.FromString(stub(body, timeout=CALL_DEADLINE, wait_for_ready=True))

    def disconnect(self):
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    @property
    def executed_at(self):
        return self.sent.get("ExecuteStep")

    def execute(self):
        return self.call("ExecuteStep", reply=pb.Code).code

    def terminate(self, source="USER_CANCEL"):
        cgroups.freeze(self.frame.job_cg_str, False)
        return self.call("TerminateStep", pb.Terminate(terminate_source=source), pb.Ok).ok

    def change_time(self, *, limit=None, deadline=None):
        request = pb.TimeConstraint(time_limit_seconds=limit, deadline_time=deadline)
        return self.call("ChangeStepTimeConstraint", request, pb.Ok).ok

    def check(self):
        return self.call("CheckStatus", reply=pb.Checked)

    def status(self):
        return pb.Status.Name(self.check().status)

    def environment(self):
        reply = self.call("QueryEnvMap", reply=pb.Environment)
        return dict(reply.env) if reply.ok else None

    def adopt(self, pid):
        return self.call("MigrateSshProcToCgroup", pb.Pid(pid=pid), pb.Code).code

    def shut_down(self):
        """The limit runs while the call waits for one of craned's threads."""
        self._start_limit()
        until(lambda: self._pool.acquire(blocking=False) or self.overran, "a thread of craned's")
        if not self.overran:
            try:
                self.call("ShutdownSupervisor")
            finally:
                self._pool.release()

    # Processes

    @cached_property
    def worker_pid(self):
        """Whoever listens on the step's socket. For a supervisor of one process, that is `pid`."""
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(CALL_DEADLINE)
            client.connect(str(self.socket))
            return struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]

    def kill(self):
        """SIGKILL to the front. Whatever that leaves for craned to clear is not held against it."""
        self.killed = True
        self._process.send_signal(signal.SIGKILL)
        self.wait_for_exit()

    def kill_worker(self):
        self.killed = True
        processes.end(self.worker_pid)

    def kill_both(self):
        """Neither lives to act on the other's death."""
        os.kill(self.worker_pid, signal.SIGSTOP)
        self.kill()
        self.kill_worker()

    def peak_memory(self):
        """The most bytes that have been resident in the worker so far."""
        status = Path(f"/proc/{self.worker_pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    # Reports

    def receive(self, report):
        with self._changed:
            self.reports.append(report)
            self._changed.notify_all()
        if report.status == "Completing":
            self._start_limit()

    @property
    def sequence(self):
        """Such as `["Starting", "Completing(Failed, 3)"]`."""
        return [str(report) for report in self.reports]

    def wait_for(self, status, within=PATIENCE):
        """Returns the first report of that status. Fails at once if the process exits without sending it."""

        def found():
            return next((report for report in self.reports if report.status == status), None)

        with self._changed:
            self._changed.wait_for(lambda: found() or self.exited_at, within)
        if not found():
            state = f"exited with {self.returncode}" if self.exited_at else f"took over {within} s"
            raise TimeoutError(f"supervisor {self.name} {state} without {status}; it sent {self.sequence}")
        return found()

    def wait_for_exit(self, within=PATIENCE):
        with self._changed:
            if not self._changed.wait_for(lambda: self.exited_at, within):
                raise TimeoutError(f"supervisor {self.name} is still running; it sent {self.sequence}")
        return self.returncode

    # The end

    def _start_limit(self):
        with self._changed:
            if not self._limit and not self.cleared:
                self._limit = threading.Timer(EXIT_LIMIT, self._overrun)
                self._limit.daemon = True
                self._limit.start()

    def _overrun(self):
        if not self.exited_at:
            self.overran = True
            self._process.send_signal(signal.SIGKILL)

    def forget(self):
        """Without a word to it: unlinks its socket, and never calls it again."""
        self.dropped = self.killed = self.cleared = True
        if self._limit:
            self._limit.cancel()
        self.disconnect()
        self.socket.unlink(missing_ok=True)

    def drop(self):
        """Forgets the step, and removes its cgroup."""
        self.forget()
        cgroups.remove(f"{self.cgroup}/system")
        cgroups.remove(self.cgroup)

    def finish(self, within=PATIENCE):
        """Waits for the report and the exit, clears the step, and returns craned's (status, code)."""
        if self.dropped:
            return ("Failed", 326)
        try:
            report = self.wait_for("Completing", within)
        except TimeoutError:
            if not self.overran:
                raise
        self.clear()
        return ("Failed", 328) if self.overran or not report.final else (report.final, report.code)

    def free(self):
        """Sees an extern step out, and returns its result unless it was killed or had gone.

        Like craned, sends one ShutdownSupervisor. Another, or one to a killed step, could cross its exit.
        """
        result = None
        if not (self.exited_at or self.killed):
            if "ShutdownSupervisor" not in self.sent:
                self.shut_down()
            result = self.finish()
        self.clear()
        return result

    def clear(self):
        """Waits for the exit, then does what craned does to a step whose supervisor has gone."""
        if self.cleared:
            return
        self.wait_for_exit()
        self.cleared = True
        if self._limit:
            self._limit.cancel()
        self.disconnect()
        survivors = cgroups.remove(f"{self.cgroup}/system")
        if self.overran:
            self.leftovers.append(f"supervisor {self.name} overran craned's {EXIT_LIMIT} s limit")
        if not self.killed:
            self.leftovers += [f"process {pid} in {self.cgroup}/system" for pid in survivors]
            self.leftovers += [f"cgroup {path}" for path in cgroups.subtree(f"{self.cgroup}/user")]
            if self.returncode and self.answer == READY:
                self.leftovers.append(f"supervisor {self.name} exited with {self.returncode}")
        if cgroups.V2:
            with suppress(OSError):
                cgroups.directory(self.cgroup).rmdir()
