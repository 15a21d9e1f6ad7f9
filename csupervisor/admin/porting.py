"""What a script takes for granted that a CraneSched cluster does not give: commands and Slurm's variables."""

import re
from collections.abc import Iterator
from functools import partial

from ..config.companions import NAMES
from ..config.hooks import Config, Finding
from ..rules.environment import HOOK_VARIABLES, SLURM_AMOUNTS
from ..rules.hooks import TRAITS, Script

CRANE = "cqueue|ccontrol|cacctmgr|cacct|cinfo|ccancel|cbatch|crun|calloc|ceff|creport"
SLURM = "squeue|scontrol|sacctmgr|sacct|sinfo|scancel|sbatch|srun|salloc|sstat"
NAME = rf"(?:(?P<crane>{CRANE})|(?P<slurm>{SLURM}))(?![\w./=-])"
COMMAND = rf"""(?x)
    (?:^|[;&|(`!]|\(\[|(?<!\$)\{{
      |\b(?:if|then|do|else|elif|while|until|exec|sudo|nohup|env|command|xargs|timeout\s+\S+)\s)
    \s*(?:\w+=\S*\s+)*["']?(?:[^\s=]*/)?{NAME}"""
# `${NAME:-default}` and its kin allow for its absence.
READ = r"""(?:(?<!\\)\$\{?|environ\[["'])(SLURMD?_\w++)(?!:?[-+=][^}]*\})"""
SET = r"\b(SLURMD?_\w+):?="

# With EnableSlurmCompatibleEnv: from craned, from us, and for task hooks.
OF_THE_JOB = {
    *("SLURM_JOBID", "SLURM_JOB_ID", "SLURM_NODEID", "SLURMD_NODENAME", "SLURM_NODELIST"),
    *("SLURM_WORKING_DIR", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
}
OURS = HOOK_VARIABLES | {"SLURM_JOB_NODELIST", *(f"SLURM_{name}" for name in SLURM_AMOUNTS)}
OF_A_TASK = {
    *("SLURM_CPU_BIND_TYPE", "SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"),
    *("SLURM_GTIDS", "SLURM_PROCID", "SLURM_LOCALID"),
}
WITH_A_TWIN = {
    *("JOB_ACCOUNT", "JOB_NAME", "JOB_PARTITION", "JOB_QOS", "JOB_GID", "JOB_WORK_DIR"),
    *("JOB_NUM_NODES", "JOB_EXIT_CODE", "JOB_COMMENT", "CLUSTER_NAME", "SUBMIT_DIR", "SUBMIT_HOST"),
    *("NTASKS_PER_NODE", "MEM_PER_CPU", "GPUS"),
}


def assumptions(script: Script, lines: list[str], run_by: str, config: Config) -> Iterator[Finding]:
    codes = [re.sub(r"(^|\s)#.*", "", line[:1000]) for line in lines]
    judged = {name for code in codes for name in re.findall(SET, code)}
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


def _how_to_get(name: str, script: Script, run_by: str, config: Config) -> str | None:
    """Returns None if the script may have it already."""
    if run_by == "crun":  # with its caller's environment
        return None
    if run_by == "cranectld":
        return "do this in the Prolog or Epilog: cranectld tells its hooks nothing of the job"
    if name in OURS and run_by == "craned":
        also = "" if config.slurm_names else "; and set EnableSlurmCompatibleEnv: true"
        return f"run it through {NAMES[script.hook]}, or set PrologFlags: RunInJob{also}"
    if name in OF_THE_JOB | OURS or (name in OF_A_TASK and TRAITS[script.hook].fails == "task"):
        return None if config.slurm_names else "set EnableSlurmCompatibleEnv: true"
    if name == "SLURM_UID":
        return "use CRANE_JOB_UID"
    if (rest := name.removeprefix("SLURM_")) in WITH_A_TWIN:
        return f"use CRANE_{rest}"
    return "do without it; docs/slurm.md lists what there is"
