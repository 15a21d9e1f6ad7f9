"""The measures that are taken from a csupervisor binary by playing craned."""

import os
import time
from contextlib import contextmanager

import grpc

from integration.standins import MIB, SUCCESS, Node, resources, until

from .hooks import Failure, Hooks
from .processes import idle_figures, others, reaped_cpu_seconds, settle

COMPLETED = ("Completed", 0)
STAMP = Node.scratch / "stamp"
RELEASE = Node.scratch / "release"
# Builtins only. The clock is read before the file is opened.
WRITE_STAMP = f"now=$EPOCHREALTIME; echo $now >{STAMP}"


class UnderCraned:
    def __init__(self, program: str, hooks: Hooks, idle_seconds: float) -> None:
        self._program, self._hooks, self._idle_seconds = program, hooks, idle_seconds

    @contextmanager
    def _job(self, *, task_prolog=False, task_epilog=False, **settings):
        """A job that has yet to start, on a fresh node. The task hooks that it has must each run once."""
        prolog, epilog = self._hooks.task_prolog, self._hooks.task_epilog
        with (
            Node(self._program) as node,
            prolog.expected(int(task_prolog)),
            epilog.expected(int(task_epilog)),
        ):
            job = node.job(
                task_prologs=[prolog.path] * task_prolog, task_epilogs=[epilog.path] * task_epilog, **settings
            )
            try:
                yield job
                if not job.ended:
                    job.end()
            except grpc.RpcError as error:
                raise Failure(f"a call ended with {error.code().name}") from error

    def step(self):
        with self._job(task_prolog=True, task_epilog=True) as job:
            frame = job.start().batch("true")
            settle()
            cpu = reaped_cpu_seconds()
            step = job.launch(frame)
            step.wait_for_exit()
            cpu = reaped_cpu_seconds() - cpu
            _expect(step.finish(), COMPLETED, "the step")
        return {
            "ready": step.ready_at - step.spawned_at,
            "step": step.exited_at - step.spawned_at,
            "step_cpu": cpu,
        }

    def launch(self):
        with self._job(task_prolog=True) as job:
            step = job.start().start_step(job.batch(WRITE_STAMP))
            settle()
            _expect(step.execute(), SUCCESS, "ExecuteStep")
            _expect(step.finish(), COMPLETED, "the step")
            return {"launch": _stamp() - step.executed_at}

    def status(self):
        with self._job(task_epilog=True) as job:
            os.mkfifo(RELEASE)
            step = job.start().launch(job.batch(f"read <{RELEASE}; {WRITE_STAMP}"))
            with open(until(_open_release, "the task to start"), "wb"):
                settle()
            _expect(step.finish(), COMPLETED, "the step")
            return {"status": step.wait_for("Completing").at - _stamp()}

    def idle(self):
        with self._job(task_prolog=True, task_epilog=True, epilogs=[self._hooks.epilog.path]) as job:
            earlier = others()
            job.start()
            settle()
            watchers = others() - earlier - {job.extern.pid}
            step = job.launch(job.batch(f"{WRITE_STAMP}; exec sleep 3000"))
            until(STAMP.exists, "the task to start")
            roles = {"step": {step.pid}, "extern": {job.extern.pid}, "watcher": watchers}
            figures = idle_figures({role: pids for role, pids in roles.items() if pids}, self._idle_seconds)
            step.terminate()
            step.finish()
        return figures

    def tight(self):
        calls = []

        def call(method):
            started = time.monotonic()
            method()
            calls.append(time.monotonic() - started)

        with self._job(task_prolog=True, task_epilog=True, res=resources(0.1, 64 * MIB)) as job:
            extern = job.start(wait=False).extern
            call(extern.check)
            running = extern.wait_for("Running")
            step = job.start_step(job.batch(WRITE_STAMP), wait=False)
            call(step.check)
            starting = step.wait_for("Starting")
            call(step.execute)
            _expect(step.finish(), COMPLETED, "the step")
            call(extern.shut_down)
            _expect(extern.finish(), COMPLETED, "the extern step")
            return {
                "tight_running": running.at - extern.spawned_at,
                "tight_starting": starting.at - step.spawned_at,
                "tight_launch": _stamp() - step.executed_at,
                "tight_completing": step.wait_for("Completing").at - step.executed_at,
                "tight_shutdown": extern.wait_for("Completing").at - extern.sent["ShutdownSupervisor"],
                "tight_call": max(calls),
                "tight_ran": True,
            }


def _expect(found, wanted, what: str) -> None:
    if found != wanted:
        raise Failure(f"{what} gave {found}, not {wanted}")


def _open_release() -> int | None:
    """Succeeds once the task has opened the other end. Closing it lets the task go on."""
    try:
        return os.open(RELEASE, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return None


def _stamp() -> float:
    """The moment that the task noted, on the monotonic clock."""
    return float(STAMP.read_text()) - time.time() + time.monotonic()
