"""The five promises, as checks of one job's evidence. Each yields its violations in words."""

from ..standins import ALICE, LAB
from .changes import may_be_passed_over
from .plan import (
    ALLOC,
    CRANED,
    CRUN_EPILOG,
    CRUN_PROLOG,
    FLAKY,
    HINDERED_KINDS,
    HUNG,
    JOB_EPILOGS,
    KILLS_OF_THE_EXTERN,
    PIDS,
    PROLOGS,
    ROOT_HOOKS,
    RUN,
    TASK_EPILOGS,
    TASK_PROLOGS,
    TIDY_KINDS,
    TIMED_KINDS,
    TMPFS,
    USER_HOOKS,
    scope_of,
)


def _title(name, scope):
    return name + "".join(f", {word} {n}" for word, n in zip(("step", "task"), scope, strict=False))


def early_tasks(trial):
    witness = trial.witness
    for start in witness.find("begin", "task"):
        task = witness[start]
        title = f"task {task.task} of step {task.step}"
        if witness.find("begin", "task", task.step, task.task)[0] != start:
            yield f"{title} started twice"
        for script in trial.plan.of(*PROLOGS):
            scope = scope_of(script.hook, task.step, task.task)
            if may_be_passed_over(trial, script, start) and not witness.find("begin", script.name, *scope):
                continue
            ends = witness.find("end", script.name, *scope)
            if len(ends) > 1:
                yield f"{script.name} ran {len(ends)} times for {title}"
            if not any(at < start and witness[at].detail == "0" for at in ends):
                yield f"{title} started, though {script.name} had not succeeded"


def owed_epilogs(trial):
    """(script, scope, whether it is owed). After a fault, only what was seen to begin makes one owed."""
    plan, begun = trial.plan, trial.witness.lines("begin")
    tasks = {(line.step, line.task) for line in begun if line.hook in ("task", *TASK_PROLOGS, *TASK_EPILOGS)}
    allocated = any(line.hook not in (CRUN_PROLOG, CRUN_EPILOG) for line in begun)
    undisturbed = not (trial.struck or trial.may_be_refused)
    submitted = undisturbed and not plan.any_fails(CRUN_PROLOG)
    if plan.door == CRANED:
        allocated |= trial.was_running or trial.struck not in (*KILLS_OF_THE_EXTERN, "drop")
    else:
        allocated |= submitted or (plan.door == ALLOC and undisturbed)
    for script in plan.of(*JOB_EPILOGS):
        yield (
            script,
            (),
            allocated and (not script.undoes or bool(trial.witness.find("begin", script.undoes))),
        )
    for step in plan.steps:
        asked = allocated if plan.door == RUN else submitted and trial.witness.find("begin", "command")
        for script in plan.of(CRUN_EPILOG):
            yield script, (step.number,), asked or any(number == step.number for number, _ in tasks)
        for task in range(len(step.tasks)):
            for script in plan.of(*TASK_EPILOGS):
                yield script, (step.number, task), (step.number, task) in tasks


def _is_cramped(plan, script):
    """Whether the job's limits may keep it from ending."""
    return (script.kind == "greedy" or plan.hostility in (TMPFS, PIDS)) and not (
        script.hook == "Epilog" and plan.chained
    )


def _most_runs(trial, script, scope):
    """With no crash: one, another in the emptied cgroup of its task, and a site's a third outside the job."""
    if script.kind == FLAKY:
        return 2
    cramped, beside_leftovers = _is_cramped(trial.plan, script), False
    if script.hook in TASK_EPILOGS:
        task = trial.plan.steps[scope[0] - 1].tasks[scope[1]]
        beside_leftovers = task.kind not in TIDY_KINDS or trial.witness.find("daemon", None, *scope)
    hindered = cramped or script.kind in (*TIMED_KINDS, *HINDERED_KINDS.values())
    return 1 + bool(hindered and beside_leftovers) + (cramped and script.hook not in USER_HOOKS)


def missed_epilogs(trial):
    if trial.scene.stuck:
        return
    witness = trial.witness
    for script, scope, owed in owed_epilogs(trial):
        title, runs = _title(script.name, scope), witness.find("begin", script.name, *scope)
        if len(runs) > _most_runs(trial, script, scope) and not trial.crashed:
            yield f"{title} ran {len(runs)} times with no crash"
        elif script.hook in USER_HOOKS and (_is_cramped(trial.plan, script) or trial.struck == "drop"):
            continue  # it never leaves the job
        elif not runs:
            if owed and script.kind not in HUNG and not may_be_passed_over(trial, script):
                yield f"{title} was owed and never ran"
        elif not owed and not (trial.struck or trial.may_be_refused):
            yield f"{title} ran and was not owed"
        elif script.kind not in TIMED_KINDS and not witness.find("end", script.name, *scope):
            if not (trial.crashed and may_be_passed_over(trial, script)):
                yield f"{title} was cut short and not run again"
        elif any(at > runs[-1] for event in ("begin", "end") for at in witness.find(event, "task", *scope)):
            yield f"{title} ran while a task was still running"


def repeated_epilogs(trial):
    """No violation: how many scripts a crash, the job's limits or a task's leftovers made run again."""
    find = trial.witness.find
    return sum(
        len(find("begin", script.name, *scope)) > 1 + (script.kind == FLAKY)
        for script, scope, _ in owed_epilogs(trial)
    )


def leftovers(trial):
    """Nothing in the soak outlasts a kill of its whole task, so a drain excuses nothing."""
    return trial.leftovers + ([] if trial.plan.number else trial.scene.leftovers)


def excess_privilege(trial):
    own_groups = {ALICE, LAB} if trial.uid == ALICE else {trial.uid}
    for line in trial.witness.lines("begin"):
        uids, groups, fds = (set(map(int, line.facts[key].split(","))) for key in ("uids", "groups", "fds"))
        if line.hook in ROOT_HOOKS:
            if line.step is not None:
                yield f"{line.name} ran as root with the submitter's environment"
        elif uids != {trial.uid} or not groups <= own_groups:
            yield f"{line.name} ran with uids {sorted(uids)} and groups {sorted(groups)}"
        elif extra := fds - {0, 1, 2, 255}:  # bash reads its script from 255
            yield f"{line.name} inherited the descriptors {sorted(extra)}"
    texts = dict(trial.texts)
    if not trial.plan.number:
        yield from trial.scene.exposed
        texts["a drain reason"] = " ".join(trial.scene.drains)
    for place, text in texts.items():
        if not text.replace("\n", "").isprintable():
            yield f"a control character reached {place}"
