"""Supervisors with nothing to do: 25 jobs, each with a RunInJob Epilog, both task hooks and a task that sleeps.

Processes are told apart by when they appeared, not by name: the template is what the node's first job left,
and a step's are all of root's that starting it added. One second after all is quiet, the context switches
of all threads are counted over --idle-seconds. Memory is read afterwards, from smaps_rollup. What the
template shares with its workers is private to none, so each step's private memory includes an equal share
of all the template's anonymous memory, and its PSS a share of the template's. Slurm: one step's slurmstepd.
"""

import subprocess
import time

from integration.standins import MIB, until

from ..craned import paths, warm_node
from ..hooks import Hook, each_runs
from ..processes import memory, named, of_root, others, settle, wakeups
from ..section import Row, Section, Target

JOBS = 25
HELPER_SECONDS = 3  # by which a worker has ended the child that read its scripts
PRIVATE = "Private_(?:Clean|Dirty)"
ROLES = {"extern": "an extern step with an Epilog", "step": "another step"}


def _come_to_rest():
    settle()
    time.sleep(HELPER_SECONDS)


def _idle(bench, program):
    hooks, count, earlier = bench.hooks, min(JOBS, bench.jobs), others()
    task = Hook(bench.directory / "idle-task", "exec sleep 3000")
    settings = paths(epilogs=hooks.epilog, task_prologs=hooks.task_prolog, task_epilogs=hooks.task_epilog)
    with warm_node(program) as node, each_runs(hooks.task_prolog, times=count):
        template = others() - earlier
        jobs = [node.job(**settings).start() for _ in range(count)]
        _come_to_rest()
        externs = others() - earlier - template
        for job in jobs:
            job.launch(job.batch(f"exec {task.path}"))
        until(lambda: task.runs == count, "the tasks to start")
        _come_to_rest()
        steps = of_root(others() - earlier - template - externs)
        rates = wakeups([externs, steps, template], bench.idle_seconds)
        shared = memory(template, "Anonymous")
        figures = {"template_wakeups": rates[2], "template_memory": shared} if template else {}
        for role, pids, rate in zip(ROLES, (externs, steps), rates, strict=False):
            figures[f"{role}_wakeups"] = rate / count
            figures[f"{role}_private"] = (memory(pids, PRIVATE) + shared / 2) / count
            figures[f"{role}_pss"] = (memory(pids, "Pss") + memory(template, "Pss") / 2) / count
    return figures


def _slurm_idle(bench, slurm):
    with slurm.allocation() as srun:
        earlier = others()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        with subprocess.Popen([*srun, "cat"], env=slurm.env, **pipes):
            until(lambda: named("cat", others() - earlier), "the task to start")
            pids = named("slurmstepd", others() - earlier)
            (rate,) = wakeups([pids], bench.idle_seconds)
            return {
                "step_wakeups": rate,
                "step_private": memory(pids, PRIVATE),
                "step_pss": memory(pids, "Pss"),
            }


def _rows(_):
    def each(figure, label, roles, unit, *targets):
        return [Row(f"{role}_{figure}", f"{label}: {name}", targets, unit) for role, name in roles.items()]

    template = {"template": "the template"}
    return [
        *each("private", "Idle private memory", ROLES, "bytes", Target("≤ 6 MiB", 6 * MIB)),
        *each("pss", "Idle PSS", ROLES, "bytes"),
        *each("memory", "Anonymous memory, once for the node", template, "bytes"),
        *each("wakeups", "Idle wake-ups per second", ROLES | template, "count", Target("0", 0)),
    ]


IDLE = Section("idle", 1, _rows, _idle, _slurm_idle, baseline=True)
