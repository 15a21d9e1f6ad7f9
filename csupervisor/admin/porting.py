"""What a script takes for granted that a CraneSched cluster does not give: commands and variables."""

import os
import re
from collections.abc import Iterator
from functools import partial

from ..config.companions import advice
from ..config.hooks import Config, Finding, Flag
from ..rules.environment import HOOK_VARIABLES, SLURM_AMOUNTS
from ..rules.header import MAX_HEADER_BYTES, parse_header
from ..rules.hooks import NODE_HOOKS, TRAITS, Hook, Script

CRANE = "cqueue|ccontrol|cacctmgr|cacct|cinfo|ccancel|cbatch|crun|calloc|ceff|creport"
SLURM = "squeue|scontrol|sacctmgr|sacct|sinfo|scancel|sbatch|srun|salloc|sstat"
NAME = rf"(?:(?P<crane>{CRANE})|(?P<slurm>{SLURM}))(?![\w./=-])"
COMMAND = rf"""(?x)
    (?:^|[;&|(`!]|\(\[|(?<!\$)\{{
      |\b(?:if|then|do|else|elif|while|until|exec|sudo|nohup|env|command|xargs|timeout\s+\S+)\s)
    \s*(?:\w+=\S*\s+)*["']?(?:[^\s=]*/)?{NAME}"""
# `${NAME:-default}` and its kin allow for its absence.
READ = r"""(?:(?<!\\)\$\{?|environ\[["'])(SLURMD?_\w++)(?!:?[-+=][^}]*\})"""
# A default is no help here: with it, a check of the job's GPUs passes without having looked at any.
READ_VISIBLE = r"""(?:(?<!\\)\$\{?|env(?:iron)?(?:\.get)?[\[(]["'])(\w+_VISIBLE_DEVICES)\b"""
SET = r"(?<!\{)\b(\w+_VISIBLE_DEVICES)=|\b(SLURMD?_\w+):?="

# With EnableSlurmCompatibleEnv: from craned, from us, and for task hooks.
OF_THE_JOB = {
    *("SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODEID", "SLURMD_NODENAME", "SLURM_NODELIST"),
    *("SLURM_WORKING_DIR", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
}
OURS = HOOK_VARIABLES | {"SLURM_JOB_NODELIST", *(f"SLURM_{name}" for name in SLURM_AMOUNTS)}
OF_A_TASK = {
    *("SLURM_CPU_BIND_TYPE", "SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"),
    *("SLURM_GTIDS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GPUS_ON_NODE", "SLURM_JOB_NUM_NODES"),
    *("SLURM_NNODES", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"),
    *(
        f"SLURM_STEP_{name}"
        for name in ("NODELIST", "NUM_NODES", "TASKS_PER_NODE", "NODEID", "PROCID", "LOCALID")
    ),
}
WITH_A_TWIN = {
    *("JOB_ACCOUNT", "JOB_NAME", "JOB_PARTITION", "JOB_QOS", "JOB_GID", "JOB_WORK_DIR"),
    *("JOB_NUM_NODES", "JOB_EXIT_CODE", "JOB_COMMENT", "CLUSTER_NAME", "SUBMIT_DIR", "SUBMIT_HOST"),
    *("NTASKS_PER_NODE", "MEM_PER_CPU", "GPUS"),
}


def assumptions(script: Script, lines: list[str], run_by: str, config: Config) -> Iterator[Finding]:
    codes = [re.sub(r"(^|\s)#.*", "", line[:1000]) for line in lines]
    judged = {name for code in codes for names in re.findall(SET, code) for name in names}
    is_outside = _may_run_outside_job(script, lines, run_by, config)
    for number, code in enumerate(codes, 1):
        warning = partial(Finding, "warning", script.path, number)
        if re.search(NAME, code) and (match := re.search(COMMAND, code)):
            if match["crane"]:
                message = f"it calls the Crane command {match['crane']}, which loads cranectld and can hang"
            else:
                message = f"it calls Slurm's {match['slurm']}, which a CraneSched cluster does not have"
            yield warning(message, "use the CRANE_* variables, and exit 1 to drain")
        for name in re.findall(READ, code):
            if name not in judged and (fix := _how_to_get(name, script, run_by, config)):
                yield warning(f"in a cluster {script.hook} does not get {name}", fix)
            judged.add(name)
        for name in re.findall(READ_VISIBLE, code) if is_outside else ():
            if name not in judged:
                message = f"this {script.hook} may run outside the job, and so does not get {name}"
                yield warning(message, "use CRANE_JOB_GPUS, which has the device numbers of the job's GPUs")
            judged.add(name)


def _may_run_outside_job(script: Script, lines: list[str], run_by: str, config: Config) -> bool:
    if script.hook not in NODE_HOOKS or run_by != "csupervisor":
        return False
    asks = parse_header(os.fsencode("\n".join(lines))[:MAX_HEADER_BYTES]).outside_job
    return asks or script.hook is Hook.EPILOG or Flag.RUN_IN_JOB not in config.flags


def _how_to_get(name: str, script: Script, run_by: str, config: Config) -> str | None:
    """Returns None if the script may have it already."""
    if run_by == "crun":  # with its caller's environment
        return None
    if run_by == "cranectld":
        return "do this in the Prolog or Epilog: cranectld tells its hooks nothing of the job"
    if name in OURS and run_by == "craned":
        also = "" if config.slurm_names else "; and set EnableSlurmCompatibleEnv: true"
        return f"{advice(script.hook)}{also}"
    if name in OF_THE_JOB | OURS or (name in OF_A_TASK and TRAITS[script.hook].fails == "task"):
        return None if config.slurm_names else "set EnableSlurmCompatibleEnv: true"
    if name == "SLURM_UID":
        return "use CRANE_JOB_UID"
    if (rest := name.removeprefix("SLURM_")) in WITH_A_TWIN:
        return f"use CRANE_{rest}"
    return "do without it; docs/slurm.md lists what there is"
