"""The variables of a job, and of its hooks. Those of a step are in `step_variables`."""

import math
import os
import re
from collections.abc import Mapping
from itertools import accumulate

from .devices import device_files, gpu_numbers
from .directives import changed
from .hooks import TRAITS, Hook
from .report import JobEnd
from .spec import JobSpec, User

MAX_TOLD_BYTES = 100_000
SAFE_ENV_BYTES = 120_000
MAX_ENV_BYTES = 6 << 20
UNLIMITED_SECONDS = 315576000000  # how CraneSched spells no time limit

# What only csupervisor gives a hook.
HOOK_VARIABLES = {
    *(f"CRANE_JOB_{name}" for name in ("USER", "UID", "GID", "WORK_DIR", "CGROUP", "DEVICES", "GPUS")),
    *(f"CRANE_JOB_{name}" for name in ("COMMENT", "EXIT_CODE", "CPU_SECONDS", "MAX_MEMORY")),
    *(f"CRANE_JOB_{name}" for name in ("STATE", "ELAPSED", "TMP", "PRIVATE_ROOT")),
    *("CRANE_SCRIPT_CONTEXT", "CRANE_PROLOG_RAN", "CRANE_TASK_EXIT_CODE"),
    *("CRANE_USER_OTHER_JOBS", "CRANE_NODE_OTHER_JOBS", "CRANE_NODE_REBOOTED"),
    *("SLURM_JOB_USER", "SLURM_JOB_UID", "SLURM_JOB_GPUS", "SLURM_SCRIPT_CONTEXT"),
}
# What only some jobs, steps and tasks are given, so that a submitter's value would not always be replaced.
_OCCASIONAL = HOOK_VARIABLES | {
    *("CRANE_ARRAY_JOB_ID", "CRANE_ARRAY_TASK_ID", "CRANE_STEP_ID", "CRANE_PROCID", "CRANE_PROC_ID"),
    *("CRANE_TIMELIMIT", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID", "SLURM_STEP_ID", "SLURM_STEPID"),
    *("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_STEP_NUM_TASKS", "SLURM_CPU_BIND_TYPE"),
    *("SLURM_STEP_PROCID", "SLURM_STEP_LOCALID", "CRANE_STEP_GPUS", "SLURM_STEP_GPUS"),
}
# What a rank of an MPI step is given. With it, a program would look for that step's server and files.
_OF_A_RANK = re.compile(
    r"PMI_(FD|RANK|SIZE)|PMIX_(?!MCA_).*|MPIR_CVAR_PMI_VERSION"
    r"|OMPI_MCA_(schizo|btl_vader_backing_directory|orte_precondition_transports|mpi_oversubscribe|mpi_yield_when_idle)"
)
# Slurm's names for amounts, in whole units, that newer releases of craned give.
SLURM_AMOUNTS = ("NTASKS", "CPUS_PER_TASK", "CPUS_ON_NODE", "MEM_PER_NODE")


def job_env(job: JobSpec) -> dict[str, str]:
    """Returns craned's variables, and the other names that its newer releases have for them."""
    others = {"CRANE_NODELIST": job.env.get("CRANE_JOB_NODELIST")}
    if job.slurm_names:
        others["SLURM_JOB_NODELIST"] = job.env.get("SLURM_NODELIST")
        for name in SLURM_AMOUNTS:
            if amount := re.fullmatch(r"([0-9]{1,15}(\.[0-9]+)?)M?", job.env.get(f"CRANE_{name}", "")):
                others[f"SLURM_{name}"] = str(math.ceil(float(amount[1])))
    return changed({}, {**others, **job.env})


def submitters_own(job: JobSpec, submitted: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables without those of the job, task or hook from which this one was submitted."""
    stale = {name for name in _OCCASIONAL if job.slurm_names or not name.startswith("SLURM_")}
    env = {name: value for name, value in submitted.items() if name not in stale}
    if "PMI_FD" in env:  # every rank of ours has it, and no task inherits the descriptor that it names
        env = {name: value for name, value in env.items() if not _OF_A_RANK.fullmatch(name)}
    from_gpu_job = submitted.get("CRANE_GPUS", "0") != "0" and submitted.get("CRANE_JOB_ID") != str(job.id)
    return outside_job(env) if from_gpu_job else env


def _told(job: JobSpec, hook: Hook) -> dict[str, str | None]:
    user, traits = job.user, TRAITS[hook]
    on_node = hook not in (Hook.CTLD_PROLOG, Hook.CTLD_EPILOG)
    devices = job.devices if on_node else {}
    told: dict[str, str | None] = {
        "CRANE_SCRIPT_CONTEXT": traits.key,
        "CRANE_JOB_USER": user.name or None,
        "CRANE_JOB_UID": str(user.uid),
        "CRANE_JOB_GID": str(user.gid),
        "CRANE_JOB_WORK_DIR": job.work_dir or None,
        "CRANE_JOB_CGROUP": job.cgroup if on_node else None,
        "CRANE_JOB_DEVICES": device_files(devices) or None,
        "CRANE_JOB_GPUS": gpu_numbers(devices) or None,
        "CRANE_JOB_COMMENT": job.comment or None,
    }
    if job.slurm_names:
        # Never SLURM_UID; docs/slurm.md says why.
        told["SLURM_JOB_GPUS"] = told["CRANE_JOB_GPUS"]
        told["SLURM_JOB_USER"] = user.name or None
        told["SLURM_JOB_UID"] = str(user.uid)
        told["SLURM_SCRIPT_CONTEXT"] = traits.slurm_context
    return fit_for_exec(told)


def fit_for_exec(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """Users choose some of these values. One that exec refuses would fail root's hook, and drain the node."""
    return {
        name: None if value and ("\0" in value or len(os.fsencode(value)) > MAX_TOLD_BYTES) else value
        for name, value in env.items()
    }


def task_hook_env(
    job: JobSpec, hook: Hook, env: Mapping[str, str], exit_status: int | None = None
) -> dict[str, str]:
    return changed(env, _told(job, hook) | {"CRANE_TASK_EXIT_CODE": _text(exit_status)})


def node_hook_env(job: JobSpec, hook: Hook, account: User) -> dict[str, str]:
    """Returns the variables of root's hooks: no PATH, and nothing that the submitter chose."""
    own = {"HOME": account.home, "USER": account.name}
    return changed(own, fit_for_exec(job_env(job)) | _told(job, hook))


def outside_job(env: Mapping[str, str]) -> dict[str, str]:
    """Devices are numbered from 0 within a job, so outside it those numbers would name another job's."""
    return {name: value for name, value in env.items() if not name.endswith("_VISIBLE_DEVICES")}


def fitted(env: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment without its largest variables, so that exec takes it."""
    smallest_first = sorted(env.items(), key=lambda item: len(item[0]) + len(item[1]))
    totals = accumulate(len(os.fsencode(name + value)) + 10 for name, value in smallest_first)
    return dict(smallest_first[: sum(total < SAFE_ENV_BYTES for total in totals)])


def epilog_facts(prolog_ran: bool, rebooted: bool | None, end: JobEnd) -> dict[str, str]:
    usage = end.usage
    facts = {
        "CRANE_PROLOG_RAN": _text(prolog_ran),
        "CRANE_NODE_REBOOTED": _text(rebooted),
        "CRANE_JOB_STATE": end.state,
        "CRANE_JOB_EXIT_CODE": _text(end.exit_status),
        "CRANE_JOB_ELAPSED": None if end.seconds is None else str(round(end.seconds)),
        "CRANE_JOB_CPU_SECONDS": None if usage.cpu_seconds is None else f"{usage.cpu_seconds:.3f}",
        "CRANE_JOB_MAX_MEMORY": _text(usage.peak_memory),
    }
    return changed({}, facts)


def _text(number: int | None) -> str | None:
    return None if number is None else f"{number:d}"
