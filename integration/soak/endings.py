"""The rule of endings: a cancel gives the grace of KillWait, and a bad exit ends a step that asked for that."""

from .plan import BYSTANDER


def wrong_endings(trial):
    if not trial.scene.stuck:
        yield from _wrong_grace(trial)
        yield from _outlived_bad_exits(trial)


def _wrong_grace(trial):
    plan, witness = trial.plan, trial.witness
    if trial.struck != "cancel":
        return
    for at in witness.find("ready", "task"):
        if at > witness.find("fault")[0]:
            continue
        step = witness[at].step
        had_term, had_time = (witness.find(event, "task", step) for event in ("term", "saved"))
        if not plan.settings.kill_wait:
            if had_term:
                yield f"step {step} had TERM under a KillWait of 0"
        elif trial.may_be_hastened:
            continue
        elif not had_term:
            yield f"step {step} was killed with no TERM"
        elif not had_time:
            yield f"step {step} was killed before its grace was over"


def _outlived_bad_exits(trial):
    for line in trial.witness.lines("end", "task"):
        if trial.plan.steps[line.step - 1].tasks[line.task].kind == BYSTANDER:
            yield f"task {line.task} of step {line.step} ran to its end, though another had failed"
