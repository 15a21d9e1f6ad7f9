"""The rule of counts: what CRANE_USER_OTHER_JOBS and CRANE_NODE_OTHER_JOBS may say to a Prolog or Epilog."""

from .plan import CRANED, DISKS, NODE_HOOKS, READ_ONLY

VARIABLES = {"user_jobs": "CRANE_USER_OTHER_JOBS", "node_jobs": "CRANE_NODE_OTHER_JOBS"}


def _counted_after(trial, hook):
    """A position that comes before the count. The hook's first line comes after it."""
    find = trial.witness.find
    lines = find("launch", "job")
    if hook == "Epilog":
        lines += find("end", "Prolog") + find("begin", "task") + find("end", "task")
    return max(at for at in lines if at < find("begin", hook)[0])


def _ran_throughout(other, since, until):
    find = other.witness.find
    return any(
        start < since and any(at > until for at in find("end", "task", line.step, line.task))
        for start, line in zip(find("begin", "task"), other.witness.lines("begin", "task"), strict=True)
    )


def _bounds(trial, key, since, until):
    others = [
        other
        for other in trial.scene.trials
        if other is not trial and (key == "node_jobs" or other.uid == trial.uid)
    ]
    # A killed job is known only by its state directory.
    knowable = [other for other in others if not (other.crashed and trial.plan.own_state)]
    recovering_run = key == "node_jobs" and trial.scene.job.crashed
    return (
        sum(_ran_throughout(other, since, until) for other in knowable),
        sum(other.witness.find("launch", "job")[0] < until for other in others) + recovering_run,
    )


def _may_be_unknown(scene):
    """An extern step that is starting or ending, or is dead, looks like another supervisor's."""
    doubtful_steps = scene.plan.door == CRANED and (scene.job.crashed or scene.neighbours)
    return doubtful_steps or (scene.plan.has(READ_ONLY) and scene.troubled)


def untrue_counts(trial):
    scene, witness = trial.scene, trial.witness
    for hook in NODE_HOOKS:
        for at in witness.find("begin", hook):
            for key, variable in VARIABLES.items():
                least, most = _bounds(trial, key, _counted_after(trial, hook), at)
                if not (said := witness[at].facts[key]):
                    if not _may_be_unknown(scene):
                        yield f"{witness[at].name} had no {variable}"
                elif not least <= int(said) <= most:
                    yield f"{witness[at].name} had {variable}={said}; true would be {least} to {most}"
    if not (trial.plan.number or scene.job.crashed or scene.stuck or scene.plan.has(*DISKS)):
        last = [other.witness.lines("begin", "Epilog") for other in scene.trials]
        if all(last) and not any(lines[0].facts["node_jobs"] in ("0", "") for lines in last):
            yield "every job's Epilog was told of another job, so none cleared up as the last"
