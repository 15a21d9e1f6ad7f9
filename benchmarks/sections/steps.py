"""One batch step under craned, in a job whose extern step is Running.

step    A script of `true`, with a TaskProlog and a TaskEpilog. Both spans start just before the spawn. "Ready"
        ends when `SupervisorReady` has been read. The whole step ends when the spawned process has been
        reaped; `ExecuteStep` is sent as soon as Starting arrives. CPU time runs on until the node is quiet.
        Slurm: `srun true` in an existing allocation, from spawn to exit.
cold    The same with CSUPERVISOR_WARM=0.
launch  With a TaskProlog, once the supervisor has reported Starting and gone quiet. From just before
        `ExecuteStep` is sent until the first command of the bash script reads the clock. As under craned,
        that call is the first, so the span includes making the connection.
status  With a TaskEpilog, once the task runs and the supervisor has gone quiet. From the script's last
        command, which reads the clock, until craned's handler is entered with Completing.
"""

import os
from contextlib import contextmanager
from functools import partial

from integration.standins import SUCCESS, Node, until

from ..craned import COMPLETED, WRITE_STAMP, expect, paths, stamp, warm_node
from ..hooks import each_runs
from ..processes import cpu_seconds, settle, timed
from ..section import CPU, SLURM, WALL, Row, Section, Target, floors

RELEASE = Node.scratch / "release"


@contextmanager
def _running_job(program, hooks, **environment):
    with warm_node(program, **environment) as node, each_runs(*hooks.values()):
        job = node.job(**paths(**hooks)).start()
        yield job
        job.end()


def _step(bench, program, **environment):
    hooks = {"task_prologs": bench.hooks.task_prolog, "task_epilogs": bench.hooks.task_epilog}
    with _running_job(program, hooks, **environment) as job:
        frame = job.batch("true")
        settle()
        cpu = cpu_seconds()
        step = job.launch(frame)
        expect(step.finish(), COMPLETED, "the step")
        settle()
        return {
            "ready": step.ready_at - step.spawned_at,
            "step": step.exited_at - step.spawned_at,
            "cpu": cpu_seconds() - cpu,
        }


def _slurm_step(bench, slurm):
    with slurm.allocation() as srun:
        cpu = cpu_seconds()
        seconds = timed([*srun, "true"], slurm.env)
        settle()
        return {"step": seconds, "cpu": cpu_seconds() - cpu}


def _launch(bench, program):
    with _running_job(program, {"task_prologs": bench.hooks.task_prolog}) as job:
        step = job.start_step(job.batch(WRITE_STAMP))
        settle()
        expect(step.execute(), SUCCESS, "ExecuteStep")
        expect(step.finish(), COMPLETED, "the step")
        return {"launch": stamp() - step.executed_at}


def _status(bench, program):
    with _running_job(program, {"task_epilogs": bench.hooks.task_epilog}) as job:
        os.mkfifo(RELEASE)
        step = job.launch(job.batch(f"read <{RELEASE}; {WRITE_STAMP}"))
        with open(until(_open_release, "the task to start"), "wb"):
            settle()
        expect(step.finish(), COMPLETED, "the step")
        return {"status": step.wait_for("Completing").at - stamp()}


def _open_release() -> int | None:
    """Succeeds once the task has opened the other end. Closing it lets the task go on."""
    try:
        return os.open(RELEASE, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return None


def _one_row(figure, label, limit):
    return lambda _: [Row(figure, label, (floors(limit),), floor=WALL)]


def _step_rows(_):
    whole = (floors(5), Target("≤ Slurm", 1, SLURM))
    return [
        Row("ready", "Spawn to `SupervisorReady`", (floors(3),), floor=WALL),
        Row("step", "A whole step, with both task hooks", whole, floor=WALL),
        Row("cpu", "CPU time of that step", floor=CPU),
    ]


STEP = Section("step", 20, _step_rows, _step, _slurm_step, baseline=True)
COLD = Section(
    "cold", 10, _one_row("step", "A whole step that starts cold", 22), partial(_step, CSUPERVISOR_WARM="0")
)
LAUNCH = Section(
    "launch", 10, _one_row("launch", "`ExecuteStep` to task running, with a TaskProlog", 1.5), _launch
)
STATUS = Section(
    "status", 10, _one_row("status", "Task exit to status received, with a TaskEpilog", 1.5), _status
)
