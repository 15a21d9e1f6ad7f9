"""What one job will be and what will befall it, drawn from its seed and nothing else."""

import signal
from dataclasses import dataclass, replace
from random import Random

RUN, ALLOC, CRANED = "run", "alloc", "craned"

CRUN_PROLOG, CRUN_EPILOG = "CrunProlog", "CrunEpilog"
JOB_PROLOGS, JOB_EPILOGS = ("CranectldProlog", "Prolog"), ("Epilog", "CranectldEpilog")
TASK_PROLOGS, TASK_EPILOGS = ("TaskProlog", "task-prolog"), ("task-epilog", "TaskEpilog")
PROLOGS = (CRUN_PROLOG, *JOB_PROLOGS, *TASK_PROLOGS)
EPILOGS = (*TASK_EPILOGS, CRUN_EPILOG, *JOB_EPILOGS)
USER_HOOKS = ("task-prolog", "task-epilog")

# Weights. A job has about six scripts, so most must be good for its tasks to run at all.
HOOK_KINDS = {"ok": 520, "slow": 60, "flood": 30, "daemon": 60}
FAILING_KINDS = {"fail": 30, "signal": 8}
TIMED_KINDS = {"hang": 9, "hang-then-succeed": 6, "endless-flood": 5, "ignore-term": 1}
TASK_KINDS = {"exit": 35, "signal": 5, "linger": 15, "fork": 15, "orphan": 20, "respawn": 10}
SOLO_KINDS = {"overrun-memory": 5, "overstay": 2, "forbidden-output": 3}  # the only task of its step

# A hostile job has one step, under limits that its "greedy" scripts do not fit in.
MEMORY, CPU, TMPFS, PIDS = "tiny memory", "tiny CPU", "full tmpfs", "exhausted pids"
HOSTILITIES = {
    RUN: {None: 88, MEMORY: 5, CPU: 2, TMPFS: 5},
    ALLOC: {None: 1},
    CRANED: {None: 75, MEMORY: 8, CPU: 4, TMPFS: 8, PIDS: 5},
}
HOSTILE_HOOK_KINDS = {
    MEMORY: {"ok": 65, "greedy": 25, "fail": 10},
    CPU: {"ok": 65, "greedy": 25, "fail": 10},
    TMPFS: {"ok": 85, "slow": 5, "fail": 10},
    PIDS: {"ok": 80, "slow": 10, "fail": 10},
}

KILLS_OF_A_STEP = ("kill-step-front", "kill-step-worker")
KILLS_OF_THE_EXTERN = ("kill-extern-front", "kill-extern-worker")
CRASHES = ("kill-run", "kill-alloc", *KILLS_OF_A_STEP, *KILLS_OF_THE_EXTERN, "drop")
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


@dataclass(frozen=True)
class Script:
    hook: str
    index: int
    kind: str
    seconds: float  # its sleep, or its timeout
    only_task: int | None  # for the other tasks it is "ok"

    @property
    def name(self):
        return f"{self.hook}.{self.index}"

    def fails(self, task=None):
        """By its own doing."""
        return self.kind in FAILING_KINDS | TIMED_KINDS and self.only_task in (None, task)


@dataclass(frozen=True)
class Task:
    kind: str
    status: int
    seconds: float


@dataclass(frozen=True)
class Step:
    number: int
    tasks: tuple[Task, ...]
    batch: bool  # under craned; otherwise it is a crun step

    @property
    def kind(self):
        return self.tasks[0].kind


@dataclass(frozen=True)
class Fault:
    """Strikes `delay` seconds after the first matching line, if the job gets that far."""

    kind: str
    event: str
    name: str
    step: int | None
    delay: float
    signal: int  # of a local cancel
    amount: float  # 0 to 1: the length of an outage or a freeze, or the number of refusals
    recovery: str  # the local command that comes next: recover or run
    twice: bool  # a second cancel, a kill of the recovery too, or a restart during the freeze


@dataclass
class Plan:
    seed: int
    door: str
    flags: str
    scripts: list[Script]
    steps: list[Step]
    side_by_side: bool
    status: int  # of alloc's command
    umask: int
    verbose: bool
    planted: bool  # a user's links lie where the supervisor will make its socket and script
    hostility: str | None
    node_down: float = 0  # for how long cranectld refuses a drain, from the first
    fault: Fault | None = None
    pod: bool = False

    def of(self, *hooks):
        return [script for script in self.scripts if script.hook in hooks]

    def any_fails(self, *hooks, task=None):
        return any(script.fails(task) for script in self.of(*hooks))

    @property
    def label(self):
        return f"{self.door} with RunInJob" if self.door == CRANED and self.flags else self.door


def _pick(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def draw(seed):
    random = Random(seed)
    door = _pick(random, {RUN: 27, ALLOC: 13, CRANED: 60})
    hostility = _pick(random, HOSTILITIES[door])
    if door == CRANED:
        flags = "RunInJob" if hostility else random.choice(["", "RunInJob"])
        hooks = [*TASK_PROLOGS, *TASK_EPILOGS, *(("Prolog", "Epilog") if flags else ())]
    else:
        flags = random.choice(["Contain", "RunInJob"] if hostility else ["", "Contain", "RunInJob", "Serial"])
        hooks = [*PROLOGS, *EPILOGS]
    scripts = [
        _script(random, hook, index, hostility)
        for hook in hooks
        for index in range(random.choice([0, 0, 1] if hook in USER_HOOKS else [0, 0, 0, 1, 1, 1, 2]))
    ]
    count = {RUN: 1, ALLOC: random.choice([1, 2, 2, 3]), CRANED: random.choice([1, 1, 1, 2])}[door]
    steps = [_step(random, door, number + 1) for number in range(count)]
    plan = Plan(
        seed=seed,
        door=door,
        flags=flags,
        scripts=scripts,
        steps=[_hostile_step(random, door, hostility)] if hostility else steps,
        side_by_side=random.random() < 0.6,
        status=random.choice([0, 0, 7]),
        umask=0 if random.random() < 0.1 else 0o022,  # a change costs the template, so most jobs keep it
        verbose=random.random() < 0.3,
        planted=random.random() < 0.2,
        hostility=hostility,
    )
    if door == CRANED and flags and random.random() < 0.25:
        plan.node_down = round(random.uniform(0.01, 1), 2)
        if candidates := plan.of("Prolog", "Epilog"):
            _recast(plan, random.choice(candidates), "fail")
    if kind := _pick(random, FAULTS[door]):
        _add_fault(random, plan, kind)
    # cranectld suspends only a job that has started, and so has its pod.
    frozen_at_once = kind == "freeze" and plan.fault.event == "start"
    plan.pod = door == CRANED and not hostility and not frozen_at_once and random.random() < 0.2
    return plan


def _recast(plan, script, kind):
    plan.scripts[plan.scripts.index(script)] = replace(script, kind=kind)


def _script(random, hook, index, hostility):
    kind = _pick(random, HOSTILE_HOOK_KINDS.get(hostility, HOOK_KINDS | FAILING_KINDS | TIMED_KINDS))
    seconds = random.uniform(0.8, 1.3) if kind in TIMED_KINDS else random.uniform(0.01, 0.3)
    if hook == "Epilog" and kind == "slow":
        seconds *= 5  # on either side of the moment when it is carried out of the job
    selective = hook in TASK_PROLOGS and kind in FAILING_KINDS and random.random() < 0.5
    return Script(hook, index, kind, round(seconds, 2), 0 if selective else None)


def _step(random, door, number):
    batch = door == CRANED and number == 1 and random.random() < 0.7
    kinds = [_pick(random, TASK_KINDS | SOLO_KINDS)]
    if not batch and kinds[0] not in SOLO_KINDS:
        kinds += [_pick(random, TASK_KINDS) for _ in range(random.choice([0, 0, 1, 2]))]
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


def _moments(plan, step):
    """The lines that a step's job is likely to write, as (event, name, step)."""
    of_step = [("spawn", "step", step.number)] * (plan.door != RUN)
    of_job = [("start", "job", None)] + [("shutdown", "job", None)] * (plan.door == CRANED)
    stopped = False
    for script in plan.scripts:
        if script.hook in EPILOGS or not stopped:
            if script.hook in JOB_PROLOGS + JOB_EPILOGS:
                of_job += [("begin", script.name, None)] * 2
            else:
                of_step.append(("begin", script.name, step.number))
        stopped |= script.hook in PROLOGS and script.fails(0)
    return of_job, of_step + [("begin", "task", step.number)] * (0 if stopped else 3)


def _add_fault(random, plan, kind):
    step = random.choice(plan.steps)
    of_job, of_step = _moments(plan, step)
    event, name, number = random.choice(
        of_step if kind in (*KILLS_OF_A_STEP, "kill-client") else of_job + of_step
    )
    longest = 0.15 if event in ("start", "spawn") else random.choice([0, 0.003, 0.02, 0.1])
    plan.fault = Fault(
        kind=kind,
        event=event,
        name=name,
        step=number,
        delay=round(random.uniform(0, longest), 4),
        signal=int(random.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])),
        amount=round(random.random(), 2),
        recovery=random.choice(["recover", "run"]),
        twice=random.random() < 0.25,
    )
    if plan.hostility:
        return
    if kind == "freeze":  # time spent frozen must not count towards a timeout
        for script in plan.of("Prolog", *TASK_PROLOGS, *TASK_EPILOGS):
            if script.name == name and script.kind in HOOK_KINDS:
                _recast(plan, script, "punctual")
    # A task that never ends by itself shows that the fault was not merely outlived.
    ends_it = kind in ("cancel", "kill-client", *CRASHES)
    if ends_it and name == "task" and step.kind not in SOLO_KINDS and random.random() < 0.6:
        waiting = replace(step.tasks[0], kind="wait")
        plan.steps[step.number - 1] = replace(step, tasks=(waiting, *step.tasks[1:]))
