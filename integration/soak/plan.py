"""What one job will be, what will befall it, and who shares its node. `draw` makes one from a seed."""

from dataclasses import dataclass, field, replace

RUN, ALLOC, CRANED = "run", "alloc", "craned"

CRUN_PROLOG, CRUN_EPILOG = "CrunProlog", "CrunEpilog"
JOB_PROLOGS, JOB_EPILOGS = ("CranectldProlog", "Prolog"), ("Epilog", "CranectldEpilog")
TASK_PROLOGS, TASK_EPILOGS = ("TaskProlog", "task-prolog"), ("task-epilog", "TaskEpilog")
PROLOGS = (CRUN_PROLOG, *JOB_PROLOGS, *TASK_PROLOGS)
EPILOGS = (*TASK_EPILOGS, CRUN_EPILOG, *JOB_EPILOGS)
TASK_HOOKS = TASK_PROLOGS + TASK_EPILOGS
ROOT_HOOKS = JOB_PROLOGS + JOB_EPILOGS
NODE_HOOKS = ("Prolog", "Epilog")
USER_HOOKS = ("task-prolog", "task-epilog")
SITE_HOOKS = (*NODE_HOOKS, "TaskProlog", "TaskEpilog")  # one that cannot be read in time drains the node

# Weights. A job has about six scripts, so most must be good for its tasks to run at all.
HOOK_KINDS = {"ok": 520, "slow": 60, "flood": 30, "daemon": 60}
FAILING_KINDS = {"fail": 30, "signal": 8}
TIMED_KINDS = {"hang": 9, "hang-then-succeed": 6, "endless-flood": 5, "ignore-term": 1}
TASK_KINDS = {"exit": 35, "signal": 5, "linger": 15, "fork": 12, "orphan": 15, "respawn": 8, "defy": 10}
SOLO_KINDS = {"overrun-memory": 5, "overstay": 2, "forbidden-output": 3}  # the only task of its step
TIDY_KINDS = ("exit", "signal", "linger", "stay", "overrun-memory", "fill-tmpfs", "forbidden-output")
GRACEFUL_KINDS = ("save", "save-and-stay")  # at TERM each takes a moment to save; the second then awaits KILL
BYSTANDER = "bystander"  # a task that only another's bad exit cuts short
FLAKY = "flaky"  # a script that fails once, and has `--retries`

# A hostile job has one step, under limits that its "greedy" scripts do not fit in.
MEMORY, CPU, TMPFS, PIDS = "tiny memory", "tiny CPU", "full tmpfs", "exhausted pids"

# Troubles. The first two are also kinds of script, and the next two kinds of task.
HUNG = HUNG_SCRIPT, HUNG_DIRECTORY = "hung script", "hung directory"
FIGHTS = HOARD, STALL = "hoard pids", "stall a mount"
DISKS = FULL, READ_ONLY = "full disk", "read-only disk"
CHANGES = REPLACED, ADDED, REMOVED = "replaced", "added", "removed"
NEED_FUSE = (*HUNG, STALL)
HINDERED_KINDS = {HOARD: "forks", STALL: "lists"}  # of a task epilog that cannot end beside such a leftover

KILLS_OF_A_STEP = ("kill-step-front", "kill-step-worker")
KILLS_OF_THE_EXTERN = ("kill-extern-front", "kill-extern-worker")
CRASHES = ("kill-run", "kill-alloc", *KILLS_OF_A_STEP, *KILLS_OF_THE_EXTERN, "drop")


def scope_of(hook, step, task):
    """A script runs once for the job, once a step or once a task."""
    return () if hook in ROOT_HOOKS else (step,) if hook in (CRUN_PROLOG, CRUN_EPILOG) else (step, task)


@dataclass(frozen=True)
class Script:
    hook: str
    index: int
    kind: str = "ok"
    seconds: float = 0.1  # its sleep, or its timeout
    only_task: int | None = None  # for the other tasks it is "ok"
    undoes: str | None = None  # the name of a Prolog script

    @property
    def name(self):
        return f"{self.hook}.{self.index}"

    def fails(self, task=None):
        """By its own doing, or its file system's."""
        return self.kind in (*FAILING_KINDS, *TIMED_KINDS, *HUNG) and self.only_task in (None, task)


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
    kill_on_bad_exit: bool = False

    @property
    def kind(self):
        return self.tasks[0].kind


@dataclass(frozen=True)
class Moment:
    """`delay` seconds after the job's first matching line, if it gets that far."""

    event: str
    name: str
    step: int | None
    delay: float


@dataclass(frozen=True)
class Fault:
    """What is done to the job or its supervisors."""

    kind: str
    moment: Moment
    signal: int  # of a local cancel
    amount: float  # 0 to 1: the length of an outage or a freeze, or the number of refusals
    recovery: str  # the local command that comes next: recover or run
    twice: bool  # a second cancel, a kill of the recovery too, or a restart during the freeze


@dataclass(frozen=True)
class Trouble:
    """What is wrong with the node, or changes on it."""

    kind: str
    script: str | None = None  # the name of the one that hangs or changes
    moment: Moment | None = None  # None is from the start


@dataclass(frozen=True)
class Settings:
    """The `Csupervisor` section of the config. None leaves a key out."""

    private_base: str | None = None  # with one, /tmp and /dev/shm are private
    kill_wait: int | None = None
    nofile: int | None = None
    pids: int | None = None
    job_report: bool = False


@dataclass(frozen=True)
class Question:
    """A call of `csupervisor stat`."""

    asker: str
    moment: Moment


@dataclass
class Plan:
    seed: int
    door: str
    flags: str
    companions: bool  # the Prolog and Epilog are named so, and their scripts are in directories
    scripts: list[Script]
    steps: list[Step]
    side_by_side: bool = False
    status: int = 0  # of alloc's command
    umask: int = 0o022
    verbose: bool = False
    planted: bool = False  # a user's links lie where the supervisor will make its socket and script
    hostility: str | None = None
    node_down: float = 0  # for how long cranectld refuses a drain, from the first
    fault: Fault | None = None
    trouble: Trouble | None = None
    pod: bool = False
    settings: Settings = Settings()
    questions: list[Question] = field(default_factory=list)
    neighbours: list["Plan"] = field(default_factory=list)
    # These are a neighbour's. Its moments are those of the job that it is a neighbour of.
    number: int = 0
    user: str = "alice"
    own_state: bool = False  # it has another state directory
    arrives: Moment | None = None  # None: its task is running when the job comes
    leaves: Moment | None = None  # None: its task runs until nothing is left of the job

    def of(self, *hooks):
        return [script for script in self.scripts if script.hook in hooks]

    def any_fails(self, *hooks, task=None):
        return any(script.fails(task) for script in self.of(*hooks))

    def has(self, *troubles):
        return bool(self.trouble) and self.trouble.kind in troubles

    def recast(self, script, kind):
        self.scripts[self.scripts.index(script)] = replace(script, kind=kind)

    @property
    def troubled_script(self):
        return next((s for s in self.scripts if self.trouble and s.name == self.trouble.script), None)

    @property
    def chained(self):
        """Whether craned itself calls the companions."""
        return self.door == CRANED and self.companions and not self.flags

    @property
    def label(self):
        if self.door == CRANED and (self.flags or self.companions):
            return f"{self.door} with {self.flags or 'the companions'}"
        return self.door
