"""Draws a plan from its seed and nothing else."""

import signal
from dataclasses import replace
from random import Random

from . import chance
from .chance import pick
from .draw_settings import add_questions, add_settings
from .draw_troubles import TROUBLES, add_neighbours, add_trouble
from .plan import (
    ADDED,
    ALLOC,
    CHANGES,
    CPU,
    CRANED,
    CRASHES,
    DISKS,
    EPILOGS,
    FAILING_KINDS,
    FIGHTS,
    FLAKY,
    HOOK_KINDS,
    HUNG_DIRECTORY,
    KILLS_OF_A_STEP,
    KILLS_OF_THE_EXTERN,
    MEMORY,
    NEED_FUSE,
    NODE_HOOKS,
    PIDS,
    PROLOGS,
    REMOVED,
    RUN,
    SOLO_KINDS,
    TASK_EPILOGS,
    TASK_KINDS,
    TASK_PROLOGS,
    TIMED_KINDS,
    TMPFS,
    USER_HOOKS,
    Fault,
    Plan,
    Script,
    Step,
    Task,
)

# The flags, and whether the companions are named.
CRANED_MODES = {("", True): 55, ("RunInJob", False): 30, ("RunInJob", True): 5, ("", False): 10}
HOSTILITIES = {
    RUN: {None: 85, MEMORY: 5, CPU: 2, TMPFS: 5, PIDS: 3},
    ALLOC: {None: 1},
    CRANED: {None: 80, MEMORY: 7, CPU: 3, TMPFS: 6, PIDS: 4},
}
HOSTILE_HOOK_KINDS = {
    MEMORY: {"ok": 65, "greedy": 25, "fail": 10},
    CPU: {"ok": 65, "greedy": 25, "fail": 10},
    TMPFS: {"ok": 85, "slow": 5, "fail": 10},
    PIDS: {"ok": 80, "slow": 10, "fail": 10},
}
FAULTS = {
    RUN: {None: 35, "cancel": 30, "kill-run": 35},
    ALLOC: {None: 30, "cancel": 25, "kill-alloc": 30, "kill-client": 15},
    CRANED: {
        None: 18,
        "cancel": 14,
        "restart": 11,
        "refusals": 5,
        "freeze": 10,
        "drop": 10,
        "kill-template": 4,
    }
    | dict.fromkeys(KILLS_OF_A_STEP + KILLS_OF_THE_EXTERN, 7),
}


def draw(seed, *, fuse=True):
    """Without `fuse`, a job whose trouble needs it has none."""
    random = Random(seed)
    door = pick(random, {RUN: 27, ALLOC: 13, CRANED: 60})
    hostility = pick(random, HOSTILITIES[door])
    trouble = None if hostility else pick(random, TROUBLES)
    if (trouble in NEED_FUSE and not fuse) or (trouble in FIGHTS and door == ALLOC):
        trouble = None
    flags, companions = _mode(random, door, hostility, trouble)
    hooks = [*PROLOGS, *EPILOGS]
    if door == CRANED:
        hooks = [*["Prolog"] * bool(flags or companions), *TASK_PROLOGS, *TASK_EPILOGS]
        hooks += ["Epilog"] * bool(flags or companions)
    scripts = [
        _script(random, hook, index, hostility) for hook in hooks for index in range(_how_many(random, hook))
    ]
    count = {RUN: 1, ALLOC: random.choice([1, 2, 2, 3]), CRANED: random.choice([1, 1, 1, 2])}[door]
    steps = [_step(random, door, number + 1, solo=trouble not in NEED_FUSE) for number in range(count)]
    plan = Plan(
        seed=seed,
        door=door,
        flags=flags,
        companions=companions,
        scripts=scripts,
        steps=[_hostile_step(random, door, hostility)] if hostility else steps,
        side_by_side=random.random() < 0.6,
        status=random.choice([0, 0, 7]),
        umask=0 if random.random() < 0.1 else 0o022,  # a change costs the template, so most jobs keep it
        verbose=random.random() < 0.3,
        hostility=hostility,
    )
    if door == CRANED and "Epilog" in hooks and random.random() < 0.15:
        plan.node_down = round(random.uniform(0.01, 1), 2)
        if candidates := plan.of(*NODE_HOOKS):
            plan.recast(random.choice(candidates), "fail")
    if trouble:
        add_trouble(random, plan, trouble, hooks)
    kind = pick(random, FAULTS[door])
    # Nothing is promised after a crash on a bad disk. A fault often forestalls a trouble, so many come alone.
    if kind and not (trouble in DISKS and kind in CRASHES) and not (trouble and random.random() < 0.4):
        _add_fault(random, plan, kind)
    add_neighbours(random, plan, hooks)
    plan.planted = not plan.neighbours and random.random() < 0.2
    # cranectld suspends only a job that has started, and so has its pod.
    frozen_at_once = plan.fault and (plan.fault.kind, plan.fault.moment.event) == ("freeze", "start")
    suits_a_pod = door == CRANED and not (hostility or frozen_at_once) and trouble in (None, *CHANGES)
    plan.pod = suits_a_pod and random.random() < 0.2
    add_settings(random, plan)
    add_questions(random, plan)
    if not (hostility or trouble):
        _add_rules(random, plan)
    return plan


def _add_rules(random, plan):
    """`--retries` and `--undoes`. A list runs from its highest index, so a failure forestalls Prolog.0."""
    for index, script in enumerate(plan.scripts):
        if script.kind == "ok" and script.hook not in USER_HOOKS and random.random() < 0.05:
            script = replace(script, kind=FLAKY)
        if script.hook == "Epilog" and plan.of("Prolog") and random.random() < 0.3:
            script = replace(script, undoes="Prolog.0")
        plan.scripts[index] = script


def _mode(random, door, hostility, trouble):
    needs_directories = trouble in (HUNG_DIRECTORY, ADDED, REMOVED)
    if door != CRANED:
        flags = random.choice(["Contain", "RunInJob"] if hostility else ["", "Contain", "RunInJob", "Serial"])
        return flags, needs_directories or random.random() < 0.25
    if hostility:  # only under RunInJob do the job's limits hold for root's hooks
        return pick(random, {("RunInJob", False): 60, ("", True): 40})
    flags, companions = pick(random, CRANED_MODES)
    return flags, companions or needs_directories


def _how_many(random, hook):
    if hook in USER_HOOKS:
        return random.choice([0, 0, 1])
    return random.choice([0, 1, 1, 1, 2] if hook in NODE_HOOKS else [0, 0, 0, 1, 1, 1, 2])


def _script(random, hook, index, hostility):
    kind = pick(random, HOSTILE_HOOK_KINDS.get(hostility, HOOK_KINDS | FAILING_KINDS | TIMED_KINDS))
    seconds = random.uniform(0.8, 1.3) if kind in TIMED_KINDS else random.uniform(0.01, 0.3)
    if hook == "Epilog" and kind == "slow":
        seconds *= 5  # on either side of the moment when it is carried out of the job
    selective = hook in TASK_PROLOGS and kind in FAILING_KINDS and random.random() < 0.5
    return Script(hook, index, kind, round(seconds, 2), 0 if selective else None)


def _step(random, door, number, solo):
    batch = door == CRANED and number == 1 and random.random() < 0.7
    kinds = [pick(random, TASK_KINDS | SOLO_KINDS if solo else TASK_KINDS)]
    if not batch and kinds[0] not in SOLO_KINDS:
        kinds += [pick(random, TASK_KINDS) for _ in range(random.choice([0, 0, 1, 2]))]
    tasks = [Task(k, random.choice([0, 0, 0, 1, 3, 77]), round(random.uniform(0.02, 0.4), 2)) for k in kinds]
    return Step(number, tuple(tasks), batch)


def _hostile_step(random, door, hostility):
    kinds = {
        MEMORY: [random.choice(["exit", "linger", "overrun-memory"])],
        CPU: ["exit"] * random.choice([1, 2]),
        TMPFS: ["fill-tmpfs"],
        PIDS: ["exhaust-pids", *["exit"] * random.choice([0, 2, 7])],
    }[hostility]
    tasks = tuple(Task(kind, random.choice([0, 0, 3]), 0.2) for kind in kinds)
    return Step(1, tasks, batch=door == CRANED and len(tasks) == 1)


def _add_fault(random, plan, kind):
    moment = chance.moment(random, plan, of_a_step=kind in (*KILLS_OF_A_STEP, "kill-client"))
    plan.fault = Fault(
        kind=kind,
        moment=moment,
        signal=int(random.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])),
        amount=round(random.random(), 2),
        recovery=random.choice(["recover", "run"]),
        twice=random.random() < 0.25,
    )
    if plan.hostility or plan.has(*FIGHTS):
        return
    if kind == "freeze":  # time spent frozen must not count towards a timeout
        for script in plan.of(*["Prolog"] * bool(plan.flags), *TASK_PROLOGS, *TASK_EPILOGS):
            if script.name == moment.name and script.kind in HOOK_KINDS:
                plan.recast(script, "punctual")
    # A task that never ends by itself shows that the fault was not merely outlived.
    if kind in ("cancel", "kill-client", *CRASHES) and moment.name == "task":
        step = plan.steps[moment.step - 1]
        if step.kind not in SOLO_KINDS and random.random() < 0.6:
            waiting = replace(step.tasks[0], kind="wait")
            plan.steps[step.number - 1] = replace(step, tasks=(waiting, *step.tasks[1:]))
