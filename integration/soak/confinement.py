"""The rules of privacy and of limits: what a job's tasks and task hooks say that they were held to."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from ..mishaps import tmpfs
from .draw_settings import FEW_PIDS
from .plan import TASK_HOOKS, TASK_PROLOGS
from .scripts import MARK, PRIVATE_DIRS


@contextmanager
def marked_node(plan):
    """Leaves the node's mark in its directories. A private node shares the machine's /dev/shm, so that is covered."""
    if not (base := plan.settings.private_base):
        yield
        return
    with tmpfs(Path(PRIVATE_DIRS["shm"]), "mode=1777"):
        for directory in PRIVATE_DIRS.values():
            Path(directory, f"{MARK}node").touch()
        try:
            yield
        finally:
            for mark in Path(PRIVATE_DIRS["tmp"]).glob(f"{MARK}*"):
                mark.unlink()
            shutil.rmtree(base, ignore_errors=True)


def _confined_runs(trial):
    """The first lines of tasks and task hooks, with their positions. A container has directories of its own."""
    for at in trial.witness.find("begin"):
        line = trial.witness[at]
        if line.hook in TASK_HOOKS or (line.name == "task" and line.step not in trial.container_steps):
            yield at, line


def _comes_after(plan, line, other):
    """Whether a run can only have started after another, whose line is earlier."""
    return (line.step, line.task) == (other.step, other.task) or (
        line.step > other.step and not plan.side_by_side
    )


def foreign_directories(trial):
    """Each run names the marks that it finds, and then leaves its job's."""
    plan, own = trial.plan, str(trial.plan.number)
    if not plan.settings.private_base:
        return
    runs = list(_confined_runs(trial))
    for at, line in runs:
        is_marked = any(before < at and _comes_after(plan, line, other) for before, other in runs)
        for key, directory in PRIVATE_DIRS.items():
            marks = set(filter(None, line.facts[key].split(",")))
            for mark in sorted(marks - {own}):
                yield f"{line.name} saw the {directory} of {'the node' if mark == 'node' else f'job {mark}'}"
            if is_marked and own not in marks:
                yield f"{line.name} did not see what its job had written to {directory}"
    for at in trial.witness.find("begin", "Epilog"):
        if runs and runs[0][0] < at and trial.witness[at].facts["tmp"] != own:
            yield f"{trial.witness[at].name} did not find the job's /tmp at CRANE_JOB_TMP"


def broken_limits(trial):
    nofile, pids = trial.plan.settings.nofile, trial.plan.settings.pids
    for _, line in _confined_runs(trial):
        if nofile and line.facts["nofile"] != f"{nofile},{nofile}":
            yield f"{line.name} had nofile {line.facts['nofile']}, and not {nofile}"
        # A task epilog may have to run outside the job.
        if pids and line.hook in ("task", *TASK_PROLOGS) and str(pids) not in line.facts["pids"].split(","):
            yield f"{line.name} was in no cgroup with a pids.max of {pids}"
    if pids == FEW_PIDS and any(line.detail == "0" for line in trial.witness.lines("forked")):
        yield f"a task had more than {pids} processes"
