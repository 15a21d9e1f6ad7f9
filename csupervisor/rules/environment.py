"""The variables of tasks and hooks."""

import os
from collections.abc import Collection, Mapping

from cgroup import Usage

from .directives import changed
from .hooks import TRAITS, Hook
from .spec import Job, StepSpec, User
from .text import duration

MAX_TOLD_BYTES = 100_000
UNLIMITED_SECONDS = 315576000000  # how CraneSched spells no time limit


def step_env(
    job: Job,
    step_id: int,
    submitted: Mapping[str, str],
    time_limit: float | None,
    tasks: Collection[int],
    total: int,
) -> dict[str, str]:
    """What all of a step's tasks share. Ours win, or a step would pass on those of the script that began it."""
    limit = duration(UNLIMITED_SECONDS if time_limit is None else time_limit)
    env = {**submitted, **job.env, "CRANE_TIMELIMIT": limit}
    if tasks:
        env["CRANE_STEP_ID"] = str(step_id)
    if job.slurm_names:
        env["SLURM_CPU_BIND_TYPE"] = "none"
        env["SLURM_STEP_NUM_TASKS"] = str(total)
        env["SLURM_GTIDS"] = ",".join(map(str, sorted(tasks)))
    return env


def rank_env(step: StepSpec, task_id: int) -> dict[str, str]:
    """The variables that differ between a step's tasks."""
    env = {"CRANE_PROCID": str(task_id), "CRANE_PROC_ID": str(task_id)}
    if step.job.slurm_names:
        env |= {"SLURM_PROCID": str(task_id), "SLURM_LOCALID": str(task_id - min(step.tasks))}
    return env


def _told(job: Job, hook: Hook) -> dict[str, str | None]:
    user, traits = job.user, TRAITS[hook]
    told: dict[str, str | None] = {
        "CRANE_SCRIPT_CONTEXT": traits.key,
        "CRANE_JOB_USER": user.name or None,
        "CRANE_JOB_UID": str(user.uid),
        "CRANE_JOB_GID": str(user.gid),
        "CRANE_JOB_WORK_DIR": job.work_dir or None,
        "CRANE_JOB_CGROUP": None if hook in (Hook.CTLD_PROLOG, Hook.CTLD_EPILOG) else job.cgroup,
    }
    if job.slurm_names:
        # Never SLURM_UID: on seeing it without `squeue`, a widely used epilog kills all of the user's processes.
        told["SLURM_JOB_USER"] = user.name or None
        told["SLURM_JOB_UID"] = str(user.uid)
        told["SLURM_SCRIPT_CONTEXT"] = traits.slurm_context
    return _fit_for_exec(told)


def _fit_for_exec(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """Users choose some of these values. One that exec refuses would fail root's hook, and drain the node."""
    return {
        name: None if value and ("\0" in value or len(os.fsencode(value)) > MAX_TOLD_BYTES) else value
        for name, value in env.items()
    }


def task_hook_env(
    job: Job, hook: Hook, env: Mapping[str, str], exit_status: int | None = None
) -> dict[str, str]:
    return changed(env, _told(job, hook) | {"CRANE_TASK_EXIT_CODE": _text(exit_status)})


def node_hook_env(job: Job, hook: Hook, account: User) -> dict[str, str]:
    """For node and controller hooks: no PATH, and nothing that the submitter chose."""
    return changed({"HOME": account.home, "USER": account.name}, _fit_for_exec(job.env) | _told(job, hook))


def outside_job(env: Mapping[str, str]) -> dict[str, str]:
    """Devices are numbered from 0 within a job, so outside it those numbers would name another job's."""
    return {name: value for name, value in env.items() if not name.endswith("_VISIBLE_DEVICES")}


def epilog_facts(prolog_ran: bool, exit_status: int | None, usage: Usage) -> dict[str, str]:
    facts = {
        "CRANE_PROLOG_RAN": str(int(prolog_ran)),
        "CRANE_JOB_EXIT_CODE": _text(exit_status),
        "CRANE_JOB_CPU_SECONDS": None if usage.cpu_seconds is None else f"{usage.cpu_seconds:.3f}",
        "CRANE_JOB_MAX_MEMORY": _text(usage.peak_memory),
    }
    return changed({}, facts)


def _text(number: int | None) -> str | None:
    return None if number is None else str(number)
