"""The rule of changes: a directory is listed when its hook starts, and a script is looked for at its turn."""

import math

from .plan import ADDED, CHANGES, EPILOGS, REMOVED, REPLACED, scope_of


def _first(trial, event):
    return min(trial.witness.find(event, trial.plan.trouble.script), default=math.inf)


def may_be_passed_over(trial, script, before=math.inf):
    """Whether it may have been absent when it was wanted, which was before that position."""
    plan, find = trial.plan, trial.witness.find
    if not (plan.has(ADDED, REMOVED) and script == plan.troubled_script):
        return False
    if plan.has(REMOVED):
        return _first(trial, "changing") < before
    # The lines that come before the directory is listed.
    earlier = find("launch", "job")
    if script.hook == "Epilog":
        earlier += find("end", "Prolog") + find("begin", "task") + find("end", "task")
    elif plan.chained and len(plan.steps) == 1:
        earlier += find("call", "Prolog")
    return _first(trial, "changed") > max(earlier)


def stale_scripts(trial):
    """A run starts after the script before it in its list has ended, and an epilog after its task."""
    plan, witness = trial.plan, trial.witness
    if not plan.has(*CHANGES):
        return
    script, changed = plan.troubled_script, _first(trial, "changed")
    for start in witness.find("begin", script.name):
        run = witness[start]
        scope = scope_of(script.hook, run.step, run.task)
        ends = witness.find("end", script.hook, *scope)
        ends += witness.find("end", "task", *scope) if script.hook in EPILOGS else []
        if any(changed < at < start for at in ends):
            if plan.has(REMOVED):
                yield f"{script.name} ran after it had been removed"
            elif plan.has(REPLACED) and run.facts["edition"] == "1":
                yield f"the old {script.name} ran after it had been replaced"
