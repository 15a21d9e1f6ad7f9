"""What a step's tasks are told of the step and of their places in it. docs/slurm.md has the same table.

A program that sees some of Slurm's names takes itself to be under Slurm, and then needs the others too.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from .devices import GPU, natural_order
from .directives import changed
from .environment import UNLIMITED_SECONDS, fit_for_exec, job_env, submitters_own
from .spec import StepSpec
from .text import duration

Variables = dict[str, object]  # None is unset, whatever the submitter had
_NUMBER = re.compile(r"[0-9]{1,6}(\.[0-9]+)?")


def with_step_env(
    step: StepSpec, time_limit: float | None, node_of_rank: Sequence[str], here: str, *, by_crun: bool
) -> StepSpec:
    """Returns the step with its submitter's variables turned into what all of its tasks on this node share.

    Ours win, or a step would pass on those of the script that began it.
    """
    job, counts = step.job, Counter(node_of_rank or [here])  # in the order of their first ranks
    own: Variables = {
        "CRANE_TIMELIMIT": duration(UNLIMITED_SECONDS if time_limit is None else time_limit),
        "CRANE_WORKING_DIR": step.cwd,
    }
    if step.tasks:
        own |= {
            "CRANE_STEP_ID": step.id,
            "CRANE_STEP_NODELIST": ";".join(counts),
            "CRANE_STEP_NUM_NODES": len(counts),
            "CRANE_STEP_NUM_TASKS": counts.total(),
            "CRANE_TASKS_PER_NODE": _repeats(counts.values() if by_crun else _jobs_counts(job.env)),
            "CRANE_GTIDS": ",".join(map(str, sorted(step.tasks))),
        }
    if job.slurm_names and step.tasks:
        own |= _slurms(step, own) | (_as_under_srun(step, counts, here) if by_crun else {})
    texts = {name: None if value is None else str(value) for name, value in own.items()}
    from_inside = "CRANE_STEP_ID" in step.env and step.env.get("CRANE_JOB_ID") == str(job.id)
    step = step._replace(from_inside=from_inside)
    return step._replace(env=changed(submitters_own(job, step.env) | job_env(job), fit_for_exec(texts)))


def _slurms(step: StepSpec, cranes: Variables) -> Variables:
    """Returns those of a batch script, where the amounts are the whole job's."""
    counts = _jobs_counts(step.job.env)
    return {
        "SLURM_CPU_BIND_TYPE": "none",
        "SLURM_GTIDS": cranes["CRANE_GTIDS"],
        "SLURM_STEP_NUM_TASKS": cranes["CRANE_STEP_NUM_TASKS"],
        "SLURM_GPUS_ON_NODE": len(step.job.devices.get(GPU, ())) or None,
        "SLURM_JOB_NUM_NODES": len(counts),
        **_amounts(counts),
        # MPI libraries and JAX would take these for signs of srun.
        **dict.fromkeys(
            f"SLURM_STEP_{name}" for name in ("NODELIST", "NUM_NODES", "TASKS_PER_NODE", "NODEID")
        ),
    }


def _as_under_srun(step: StepSpec, counts: Counter[str], here: str) -> Variables:
    names, index = list(counts), list(counts).index(here) if here in counts else None
    found: Variables = {
        "SLURM_STEP_ID": step.id,
        "SLURM_STEPID": step.id,
        "SLURM_STEP_NODELIST": host_list(names),
        "SLURM_STEP_NUM_NODES": len(names),
        "SLURM_STEP_TASKS_PER_NODE": _repeats(counts.values()),
        "SLURM_STEP_NODEID": index,
        "SLURM_NODEID": index,
        "SLURM_NTASKS": counts.total(),
        **_amounts(list(counts.values())),
    }
    if names[0] in (of_job := natural_order(step.job.env.get("CRANE_JOB_NODELIST", "").split(";")))[1:]:
        # Programs look for rank 0 on the first node of this list, which craned sorts.
        found["SLURM_NODELIST"] = host_list(list(dict.fromkeys([names[0], *of_job])))
    if cpus := max(limits.cpus for limits in step.tasks.values()):
        found["SLURM_CPUS_PER_TASK"] = math.ceil(cpus)
    return found


def _amounts(counts: Sequence[int]) -> Variables:
    return {
        "SLURM_NNODES": len(counts),
        "SLURM_NPROCS": sum(counts),
        "SLURM_NTASKS_PER_NODE": max(counts),
        "SLURM_TASKS_PER_NODE": _repeats(counts),
    }


def rank_env(step: StepSpec, task_id: int) -> dict[str, str]:
    """Returns the variables that differ between a step's tasks."""
    rank, local = str(task_id), str(sorted(step.tasks).index(task_id))
    env = {"CRANE_PROCID": rank, "CRANE_PROC_ID": rank, "CRANE_LOCALID": local}
    if step.job.slurm_names:
        env |= {"SLURM_PROCID": rank, "SLURM_LOCALID": local}
        if "SLURM_STEP_ID" in step.env:
            env |= {"SLURM_STEP_PROCID": rank, "SLURM_STEP_LOCALID": local}
    return env


def _jobs_counts(env: Mapping[str, str]) -> list[int]:
    """Returns the job's tasks on each node. craned tells only this node's share, so the rest are spread evenly."""

    def number(name: str) -> float:
        text = env.get(f"CRANE_{name}", "")
        return float(text) if _NUMBER.fullmatch(text) else 0

    nodes = max(1, int(number("JOB_NUM_NODES")))
    tasks = max(nodes, int(number("NTASKS")))
    if nodes == 1:
        return [tasks]
    own = round(number("CPUS_ON_NODE") / (number("CPUS_PER_TASK") or 1)) or tasks // nodes
    own = min(own, int(number("NTASKS_PER_NODE")) or own, tasks - nodes + 1)
    each, spare = divmod(tasks - own, nodes - 1)
    counts = [each + (index < spare) for index in range(nodes - 1)]
    counts.insert(int(number("NODEID")), own)
    return counts


def _repeats(counts: Iterable[int]) -> str:
    """Returns Slurm's form of a list of numbers, such as `2(x3),1`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)


def host_list(names: Sequence[str]) -> str:
    """Returns Slurm's form of a list of hosts, such as `cn[01-03,07],login`, in the order given."""
    parts: list[str] = []
    for prefix, group in groupby(names, key=lambda name: name.rstrip("0123456789")):
        hosts = list(group)
        numbers = [host.removeprefix(prefix) for host in hosts]
        if len(hosts) == 1 or not all(0 < len(number) < 10 for number in numbers):
            parts += hosts
            continue
        spans = [[numbers[0], numbers[0]]]
        for number in numbers[1:]:
            first, last = spans[-1]
            if number == f"{int(last) + 1:0{len(first)}}":
                spans[-1][1] = number
            else:
                spans.append([number, number])
        parts.append(
            f"{prefix}[{','.join(first if first == last else f'{first}-{last}' for first, last in spans)}]"
        )
    return ",".join(parts)
