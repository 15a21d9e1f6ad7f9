"""Asking `csupervisor stat` while a job runs, and the rule of `stat`: what its answer must and must not have."""

import json
import subprocess
from typing import NamedTuple

from ..local import becoming
from .trial import LONGEST_JOB

KEYS = {"job_id", "cpu_seconds", "memory", "processes"}


class Answer(NamedTuple):
    asker: str
    asked: int  # positions in the minutes
    answered: int
    done: subprocess.CompletedProcess


def ask(scene, asker):
    """With no state directory named, it is about the jobs of all."""
    argv = [*(becoming(asker) if asker != "root" else ()), scene.program, "stat", "--json"]
    env = {name: value for name, value in scene.node.craned.env.items() if name != "CSUPERVISOR_STATE_DIR"}
    asked = len(scene.minutes.lines)
    done = subprocess.run(argv, env=env, cwd="/", capture_output=True, text=True, timeout=LONGEST_JOB)
    scene.answers.append(Answer(asker, asked, scene.witness.catch_up(), done))


def untrue_answers(trial):
    for answer in trial.scene.answers:
        if not (answer.done.returncode or answer.done.stderr):
            yield from _faults_of(trial, answer)
        elif not trial.plan.number:
            yield f"stat exited {answer.done.returncode}: {answer.done.stderr.strip()[-500:]}"


def tasks_throughout(trial, answer):
    """The first lines of the tasks that ran from before the question until after the answer."""
    witness = trial.witness
    for at in witness.find("begin", "task"):
        line = witness[at]
        ends = witness.find("end", "task", line.step, line.task)
        if (
            at < answer.asked
            and ends
            and ends[0] > answer.answered
            and line.step not in trial.container_steps
        ):
            yield line


def _faults_of(trial, answer):
    ours = f"soak-{trial.plan.seed}-{trial.plan.number}-"
    shown = [job for job in json.loads(answer.done.stdout) if job["name"].startswith(ours)]
    if answer.asker not in ("root", trial.plan.user):
        if shown:
            yield f"stat showed {answer.asker} a job of {trial.plan.user}'s"
        return
    if len(shown) > 1:
        yield f"stat showed the job {len(shown)} times"
    if any(job.get(key) is None for job in shown for key in KEYS):
        yield f"stat left out one of {sorted(KEYS)}"
    pids = {process["pid"] for job in shown for process in job.get("processes") or ()}
    for line in () if trial.crashed else tasks_throughout(trial, answer):
        if int(line.facts["pid"]) not in pids:
            yield f"stat did not show {answer.asker} task {line.task} of step {line.step}, which was running"
