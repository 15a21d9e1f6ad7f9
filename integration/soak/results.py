"""Promise 3: which results are true ones, from the plan and from what the tasks were seen to do."""

import signal
from typing import NamedTuple

from .plan import CRANED, CRUN_PROLOG, HUNG, JOB_PROLOGS, KILLS_OF_THE_EXTERN, PIDS, RUN, TASK_PROLOGS


class End(NamedTuple):
    status: str
    code: int  # craned's
    exit: int  # a shell's


PROLOG_FAILED = End("Failed", 329, 125)
EXTERN_LOST = REQUEUED = End("Failed", 328, 125)
OUT_OF_TIME = End("ExceedTimeLimit", 325, 124)
BY_KIND = {
    "signal": End("Failed", 256 + signal.SIGUSR1, 128 + signal.SIGUSR1),
    "overrun-memory": End("OutOfMemory", 256 + signal.SIGKILL, 128 + signal.SIGKILL),
    "fill-tmpfs": End("OutOfMemory", 256 + signal.SIGKILL, 128 + signal.SIGKILL),
    "forbidden-output": End("Failed", 324, 125),
    "overstay": OUT_OF_TIME,
}


def _prolog_fails(trial, *hooks, step=None, task=None):
    """By its own doing, or because it did not fit in the job's limits."""
    find = trial.witness.find
    for script in trial.plan.of(*hooks):
        scope = (step, task) if script.hook in TASK_PROLOGS else ()
        unfinished = find("begin", script.name, *scope) and not find("end", script.name, *scope)
        if script.fails(task) or (script.kind == "greedy" and unfinished):
            return True
    return False


def _own_ends(trial, step):
    """Each task's end by its own doing, or None where it was seen not to get that far."""
    ends = []
    for number, task in enumerate(step.tasks):
        if _prolog_fails(trial, CRUN_PROLOG, *JOB_PROLOGS, *TASK_PROLOGS, step=step.number, task=number):
            ends.append(PROLOG_FAILED)
        elif task.kind in ("forbidden-output", "overstay") or trial.witness.find(
            "end", "task", step.number, number
        ):
            own = End("Failed" if task.status else "Completed", task.status, task.status)
            ends.append(BY_KIND.get(task.kind, own))
        else:
            ends.append(_refused_fork(trial, step.number, number))
    return ends


def _refused_fork(trial, step, task):
    """With no pids left, bash gives up on a script's own `sleep` after 15 s, and exits 254."""
    if trial.plan.hostility != PIDS:
        return None
    if trial.witness.find("begin", "task", step, task):
        return End("Failed", 254, 254)
    for script in trial.plan.of(*TASK_PROLOGS):
        began, ended = (trial.witness.find(event, script.name, step, task) for event in ("begin", "end"))
        if began and not ended:
            return PROLOG_FAILED
    return None


def _exit_statuses(trial, step, cancel):
    """`cancel` is the exit status of a cancelled step, if this one may have been."""
    ends = _own_ends(trial, step)
    own = [end.exit for end in ends if end]
    allowed = {max(own)} if None not in ends else set()
    if step.kill_on_bad_exit:  # the first to fail gives its result to those that it ends
        allowed |= set(filter(None, own))
    if step.kind == "overstay":  # the limit can also come during a task prolog
        allowed.add(OUT_OF_TIME.exit)
    if trial.may_be_refused and len(trial.witness.find("begin", "task", step.number)) < len(ends):
        allowed.add(max([125, *own]))
    if cancel:
        allowed.add(cancel)
        if len(ends) > 1 and any(own):  # one task failed by itself after another was cancelled
            allowed |= {128 + signal.SIGTERM, 128 + signal.SIGKILL, *filter(None, own)}
    return allowed


def _reports(trial, step):
    ends = _own_ends(trial, step)
    own = [end for end in ends if end]
    statuses = {end.status for end in own} - {"Completed"}
    allowed = set()
    if None not in ends:
        allowed = {(status, max(end.code for end in own)) for status in statuses or ["Completed"]}
    if step.kill_on_bad_exit:
        allowed |= {end[:2] for end in own if end.code}
    if step.kind == "overstay":
        allowed.add(OUT_OF_TIME[:2])
    ran = trial.witness.find("begin", None, step.number)
    if trial.may_be_refused and not ran:
        allowed.add(REQUEUED[:2])
    lost_its_extern = trial.struck in ("drop", *KILLS_OF_THE_EXTERN) or (
        trial.lost_a_front and 0 in trial.victims
    )
    if lost_its_extern and not ran:
        allowed.add(PROLOG_FAILED[:2])  # nobody was left to prove the Prolog
    if lost_its_extern:
        code = max([EXTERN_LOST.code, *(end.code for end in own)])
        allowed |= {EXTERN_LOST[:2], *((status, code) for status in {"Failed", *statuses})}
    inside_the_first = trial.plan.side_by_side and step.number > 1  # which ends the job, and so this step
    if inside_the_first and trial.plan.steps[0].kind == "overstay":
        allowed.add(OUT_OF_TIME[:2])
    if trial.struck == "cancel" or inside_the_first:
        codes = {256 + signal.SIGKILL, 320, *(end.code for end in own)}
        codes |= {256 + signal.SIGTERM} if trial.plan.settings.kill_wait else set()
        codes |= set() if trial.witness.find("begin", "task", step.number) else {0}
        allowed |= {
            (status, code) for status in {"Cancelled", *(statuses if ends[1:] else ())} for code in codes
        }
    return allowed


def _compare(what, result, allowed):
    if result not in allowed:
        yield f"{what} ended with {result}; true would be {sorted(allowed) or 'a task that ran to its end'}"


def _local(trial):
    plan, witness = trial.plan, trial.witness
    if trial.crashed:
        yield from _recorded(trial)
        return
    cancel = 128 + plan.fault.signal if trial.struck == "cancel" else None
    if plan.door == RUN:
        allowed = _exit_statuses(trial, plan.steps[0], cancel)
    else:
        allowed = {plan.status} if witness.find("end", "command") else set()
        # With no Contain the Prolog waits for a step, and a cancel or a kill may keep all steps away.
        failing = [script for script in plan.of(*JOB_PROLOGS) if script.fails()]
        reached = any(witness.find("begin", script.name) or script.kind in HUNG for script in failing)
        in_doubt = trial.struck or trial.may_be_refused
        allowed = {125} | (allowed if in_doubt else set()) if reached else allowed
        allowed |= {125} if trial.may_be_refused and not witness.find("begin", "task") else set()
        allowed |= {cancel} if cancel else set()
        yield from _steps_of_alloc(trial)
    if cancel and not witness.find("begin"):
        allowed |= {-plan.fault.signal, 1}  # the interpreter was still starting
    yield from _compare(plan.door, trial.results[0], allowed)


def _steps_of_alloc(trial):
    witness, fault = trial.witness, trial.plan.fault
    cancelled = 128 + (signal.SIGKILL if trial.plan.settings.kill_wait == 0 else signal.SIGTERM)
    for step in trial.plan.steps:
        told = [int(line.detail) for line in witness.lines("result", "step", step.number)]
        allowed = _exit_statuses(trial, step, cancelled if trial.struck == "cancel" else None)
        if trial.struck == "cancel":
            allowed.add(125)  # it found the allocation ended
        elif trial.struck and fault.moment.step == step.number:
            allowed.add(128 + signal.SIGKILL)
        if told or (witness.find("begin", "command") and trial.struck != "cancel"):
            yield from _compare(f"step {step.number}", told[0] if told else None, allowed)


def _recorded(trial):
    """A killed job is recorded as Failed, unless all of it was done."""
    witness, record = trial.witness, trial.record
    began = witness.find("begin")
    if not record:
        if began:
            yield "the killed job has no record"
    elif record["status"] != "Failed":
        recovered = began and began[-1] > witness.find("recover", "job")[0]
        main = "task" if trial.plan.door == RUN else "command"
        ended = {"Completed": witness.find("end", main), "OutOfMemory": witness.find("end", main)}
        overstayed = record["status"] == OUT_OF_TIME.status and trial.plan.steps[0].kind == "overstay"
        if recovered or not (ended.get(record["status"]) or overstayed):
            yield f"the killed job is recorded as {record['status']}"


def _craned(trial):
    plan, craned = trial.plan, trial.node.craned
    for number, supervisor in trial.supervisors.items():
        for status in {report.status for report in supervisor.reports}:
            if len({report for report in supervisor.reports if report.status == status}) > 1:
                yield f"step {number} changed its report {status} between attempts"
        if number in trial.victims and number not in trial.results:
            continue
        if number:
            allowed = _reports(trial, plan.steps[number - 1])
        else:
            fails = plan.flags and _prolog_fails(trial, "Prolog")  # under the companions only steps do
            allowed = {PROLOG_FAILED[:2]} if fails else {("Completed", 0)}
            allowed |= {("Completed", 0)} if trial.struck == "cancel" else set()
        yield from _compare(f"step {number}", trial.results.get(number), allowed)
    heard = {report for supervisor in craned.supervisors for report in supervisor.reports}
    for report in () if plan.number else set(craned.refused) - heard:
        yield f"the refused report {report} was not repeated unchanged"
    if not (trial.was_running or trial.struck in ("cancel", "drop", *KILLS_OF_THE_EXTERN)):
        due = [(trial.job.id, 0, "Failed", 329)] if _prolog_fails(trial, "Prolog") else "Running, to craned"
        if trial.statuses != due:
            yield f"cranectld heard {trial.statuses}; due was {due}"


def untrue_results(trial):
    if trial.stuck:
        yield f"no end: {trial.stuck}"
    elif not trial.scene.stuck:
        yield from _craned(trial) if trial.plan.door == CRANED else _local(trial)
