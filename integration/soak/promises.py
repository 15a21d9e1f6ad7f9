"""The five promises and the rule of drains, as checks of a trial's evidence. Each yields its violations in words."""

from ..standins import ALICE, LAB
from .plan import (
    ALLOC,
    CRANED,
    CRUN_EPILOG,
    CRUN_PROLOG,
    JOB_EPILOGS,
    JOB_PROLOGS,
    KILLS_OF_THE_EXTERN,
    PIDS,
    PROLOGS,
    RUN,
    TASK_EPILOGS,
    TASK_PROLOGS,
    TIMED_KINDS,
    TMPFS,
    USER_HOOKS,
)
from .results import untrue_results

ROOT_HOOKS = JOB_PROLOGS + JOB_EPILOGS


def _hook(line):
    return line.name.partition(".")[0]


def _scope(hook, step, task):
    """A script runs once for the job, once a step or once a task."""
    return () if hook in ROOT_HOOKS else (step,) if hook in (CRUN_PROLOG, CRUN_EPILOG) else (step, task)


def _title(name, scope):
    return name + "".join(f", {word} {n}" for word, n in zip(("step", "task"), scope, strict=False))


def early_tasks(trial):
    witness = trial.witness
    for start in witness.find("begin", "task"):
        task = witness.lines[start]
        title = f"task {task.task} of step {task.step}"
        if witness.find("begin", "task", task.step, task.task)[0] != start:
            yield f"{title} started twice"
        for script in trial.plan.of(*PROLOGS):
            ends = witness.find("end", script.name, *_scope(script.hook, task.step, task.task))
            if len(ends) > 1:
                yield f"{script.name} ran {len(ends)} times for {title}"
            if not any(at < start and witness.lines[at].detail == "0" for at in ends):
                yield f"{title} started, though {script.name} had not succeeded"


def _owed(trial):
    """(script, scope, whether it is owed). After a fault, only what was seen to begin makes one owed."""
    plan = trial.plan
    begun = [line for line in trial.witness.lines if line.event == "begin"]
    tasks = {
        (line.step, line.task) for line in begun if _hook(line) in ("task", *TASK_PROLOGS, *TASK_EPILOGS)
    }
    allocated = any(_hook(line) not in (CRUN_PROLOG, CRUN_EPILOG) for line in begun)
    submitted = not (trial.struck or plan.any_fails(CRUN_PROLOG))
    if plan.door == CRANED:
        allocated |= trial.was_running or trial.struck not in (*KILLS_OF_THE_EXTERN, "drop")
    else:
        allocated |= submitted or (plan.door == ALLOC and not trial.struck)
    for script in plan.of(*JOB_EPILOGS):
        yield script, (), allocated
    for step in plan.steps:
        asked = allocated if plan.door == RUN else submitted and trial.witness.find("begin", "command")
        for script in plan.of(CRUN_EPILOG):
            yield script, (step.number,), asked or any(number == step.number for number, _ in tasks)
        for task in range(len(step.tasks)):
            for script in plan.of(*TASK_EPILOGS):
                yield script, (step.number, task), (step.number, task) in tasks


def missed_epilogs(trial):
    if trial.stuck:
        return
    witness = trial.witness
    for script, scope, owed in _owed(trial):
        title, runs = _title(script.name, scope), witness.find("begin", script.name, *scope)
        cramped = script.kind == "greedy" or trial.plan.hostility in (TMPFS, PIDS)
        if script.hook in USER_HOOKS and (cramped or trial.struck == "drop"):  # one try, inside the job
            if len(runs) > 1 and not trial.crashed:
                yield f"{title} was given a second run"
        elif owed and not runs:
            yield f"{title} was owed and never ran"
        elif len(runs) > 1 + cramped and not trial.crashed:
            yield f"{title} ran {len(runs)} times with no crash"
        elif runs and not owed and not trial.struck:
            yield f"{title} ran and was not owed"
        elif runs and script.kind not in TIMED_KINDS and not witness.find("end", script.name, *scope):
            yield f"{title} was cut short and not run again"
        elif runs and any(at > runs[-1] for e in ("begin", "end") for at in witness.find(e, "task", *scope)):
            yield f"{title} ran while a task was still running"


def repeated_epilogs(trial):
    """No violation: how many scripts a crash, or the job's limits, made run again."""
    return sum(len(trial.witness.find("begin", script.name, *scope)) > 1 for script, scope, _ in _owed(trial))


def leftovers(trial):
    """Nothing in the soak is unkillable, so a drain excuses nothing."""
    return trial.leftovers


def excess_privilege(trial):
    yield from trial.exposed
    for line in trial.witness.lines:
        if line.event != "begin":
            continue
        uids, groups, fds = (set(map(int, word.split(","))) for word in line.detail.split())
        if _hook(line) in ROOT_HOOKS:
            if line.step is not None:
                yield f"{line.name} ran as root with the submitter's environment"
        elif uids != {ALICE} or not groups <= {ALICE, LAB}:
            yield f"{line.name} ran with uids {sorted(uids)} and groups {sorted(groups)}"
        elif extra := fds - {0, 1, 2, 255}:  # bash reads its script from 255
            yield f"{line.name} inherited the descriptors {sorted(extra)}"
    for place, text in (trial.texts | {"a drain reason": " ".join(trial.drains)}).items():
        if not text.replace("\n", "").isprintable():
            yield f"a control character reached {place}"


def wrong_drains(trial):
    """A script really failed if it said so itself, or was written to outrun its timeout."""
    witness, failed = trial.witness, []
    for script in trial.plan.of("Prolog", "Epilog"):
        said_so = any(witness.lines[at].detail != "0" for at in witness.find("end", script.name))
        if said_so or (script.kind in TIMED_KINDS and witness.find("begin", script.name)):
            failed.append(script)
    for reason in trial.drains:
        if not any(trial.paths[script.name] in reason for script in failed):
            yield f"the node was drained, though no such script really failed: {reason}"
    # An Epilog runs until there is a verdict. A Prolog's can be forestalled.
    forestalled = trial.crashed or trial.struck == "cancel"
    for script in failed:
        if not (trial.drains or (script.hook == "Prolog" and forestalled)):
            yield f"{script.name} failed and the node was not drained"


CHECKS = {
    "promise 1": early_tasks,
    "promise 2": missed_epilogs,
    "promise 3": untrue_results,
    "promise 4": leftovers,
    "promise 5": excess_privilege,
    "the rule of drains": wrong_drains,
}


def violations(trial):
    return [(name, text) for name, check in CHECKS.items() for text in dict.fromkeys(check(trial))]
