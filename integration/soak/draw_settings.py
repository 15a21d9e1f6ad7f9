"""Draws the site's settings for a job, the tasks that put them to the test, and who asks `stat` about it."""

from dataclasses import replace

from . import chance
from .draw_troubles import let_prologs_succeed
from .plan import (
    BYSTANDER,
    CHANGES,
    CRANED,
    FIGHTS,
    GRACEFUL_KINDS,
    HOARD,
    PIDS,
    SOLO_KINDS,
    Question,
    Settings,
    Task,
)

BASES = ("/var/soak-jobs", "/tmp/soak-jobs")  # the second is inside a private directory, as the default is
FEW_PIDS, MANY_PIDS = 6, 500


def add_settings(random, plan):
    if random.random() < 0.5:
        plan.settings = Settings(
            private_base=random.choice([None, *BASES]),
            kill_wait=random.choice([None, 0, 3, 3]),
            nofile=random.choice([None, random.randrange(300, 1000)]),  # bash needs descriptor 255
            pids=None if plan.has(HOARD) else random.choice([None, MANY_PIDS]),
            job_report=random.random() < 0.6,
        )
    if plan.hostility == PIDS and (plan.door != CRANED or plan.settings.pids):
        plan.settings = replace(plan.settings, pids=FEW_PIDS)
    for neighbour in plan.neighbours:
        neighbour.settings = plan.settings
    is_cancelled = plan.fault and plan.fault.kind == "cancel"
    is_calm = not plan.hostility and (not plan.trouble or plan.has(*CHANGES))
    if is_cancelled and is_calm and plan.settings.kill_wait is not None and random.random() < 0.7:
        _add_graceful_tasks(random, plan)
    elif not (plan.hostility or plan.has(*FIGHTS)) and random.random() < 0.15:
        _add_bad_exits(random, plan)


def _add_graceful_tasks(random, plan):
    """They never end by themselves, and the cancel comes when one of them is ready for it."""
    let_prologs_succeed(plan)
    number = plan.fault.moment.step or 1
    for step in plan.steps:
        if plan.side_by_side or step.number == number:
            graceful = replace(step.tasks[0], kind=random.choice(GRACEFUL_KINDS))
            plan.steps[step.number - 1] = replace(step, tasks=(graceful, *step.tasks[1:]))
    plan.fault = replace(plan.fault, moment=chance.after(random, "ready", "task", number))


def _add_bad_exits(random, plan):
    for step in plan.steps:
        if not (step.batch or step.kind in SOLO_KINDS):
            failing = Task("linger", 9, round(random.uniform(0.02, 0.4), 2))
            tasks = (*step.tasks, failing, Task(BYSTANDER, 0, 0))
            plan.steps[step.number - 1] = replace(step, tasks=tasks, kill_on_bad_exit=True)


def add_questions(random, plan):
    if random.random() < (0.5 if plan.neighbours else 0.15):
        askers = random.choices(["root", "root", "alice", "bob"], k=random.choice([1, 1, 2]))
        plan.questions = [Question(asker, chance.moment(random, plan)) for asker in askers]
        first, *others = (step := plan.steps[0]).tasks
        if first.kind in ("exit", "linger") and not plan.hostility:  # long enough for `stat` to see it
            plan.steps[0] = replace(step, tasks=(replace(first, kind="linger", seconds=1.5), *others))
