"""What a front door asks the engine to run."""

from collections.abc import Mapping
from typing import NamedTuple

from cgroup import Limits

from .directives import changed
from .hooks import DEFAULT_MAX_OUTPUT, Script
from .outcome import Result
from .settings import Confinement, Rlimit, Settings

EXTERN = 0  # the id of the step that lives as long as the job, on each of its nodes
PRIMARY = 1  # the id of the step that the job starts with, and whose result is the job's
SOCKETS = "/tmp/crane"  # where craned looks for the supervisors of steps
JOB_SOCKET = "/run/csupervisor/job_{}.sock"  # where a job's steps reach its extern step
MAX_TASKS = 65536
MEMORY_FLOOR = 50 << 20
TIME_LIMIT_GRACE_SECONDS = 30


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str = "/"
    shell: str = "/bin/sh"
    confinement: Confinement = Confinement()  # it goes wherever the user does, so no launch can forget it

    def outside_job(self) -> "User":
        return self._replace(confinement=Confinement())


class Inherited(NamedTuple):
    """What the site or the caller set for its tasks and hooks; see `procs.inheritance`."""

    umask: int = 0o022
    limits: tuple[Rlimit, ...] = ()
    cpus: tuple[int, ...] = ()
    nice: int | None = None


class Owner(NamedTuple):
    """A supervising process, as the owner of ledgers, records and marks."""

    id: int  # random
    process: str  # its pid, start time and boot, which no later process shares
    boot: str


class JobSpec(NamedTuple):
    """What hooks are told of a job."""

    id: int
    name: str
    user: User
    work_dir: str
    env: Mapping[str, str]  # the scheduler's variables; none of the submitter's
    slurm_names: bool = False
    cgroup: str | None = None
    array: tuple[int, int] | None = None  # array job id and index
    devices: Mapping[str, tuple[str, ...]] = {}  # on this node; see `devices.Devices`
    comment: str = ""


class Provision(NamedTuple):
    """What a job gives each of its steps."""

    changes: Mapping[str, str | None] = {}  # these two are its Prolog's, by `--directives`
    printed: str = ""
    confinement: Confinement = Confinement()
    settings: Settings = Settings()


class Warn(NamedTuple):
    """A signal to send some seconds before the step's time is up."""

    number: int
    seconds: float
    root_only: bool


class StepSpec(NamedTuple):
    job: JobSpec
    id: int
    name: str
    argv: tuple[str, ...]  # empty for calloc's placeholder, which only waits
    cwd: str
    env: Mapping[str, str]  # all but the variables that differ between tasks
    tasks: Mapping[int, Limits]
    limits: Limits = Limits()
    prologs: tuple[Script, ...] = ()
    epilogs: tuple[Script, ...] = ()
    job_memory: int = 0  # the limit of a step that has none of its own
    max_output: int = DEFAULT_MAX_OUTPUT
    stop_signal: int = 15  # the first signal of a time limit
    time_limit: float | None = None  # seconds from the launch
    deadline: float | None = None  # seconds since the epoch
    warnings: tuple[Warn, ...] = ()
    host: str = ""
    node_index: int = 0
    suspendable: bool = False  # while it is frozen, the end of its time waits
    refusal: Result | None = None  # run nothing, and tell the user why
    printed: str = ""  # ahead of each task's output
    config_path: str = ""  # where craned has expanded the globs, the file that has them
    kill_wait: float | None = None  # the site's
    from_inside: bool = False  # a task of its job submitted it, and so meant the job's own /tmp
    gpus: str = ""  # the numbers of its own
    needs: tuple[str, ...] = ()  # paths besides its program, directory, streams and hooks
    title: str = ""  # what its tasks run, where `argv` is only our shell around that

    def provided(self, provision: Provision) -> "StepSpec":
        """Call it once the user has been looked up."""
        job = self.job._replace(user=self.job.user._replace(confinement=provision.confinement))
        env, kill_wait = changed(self.env, provision.changes), provision.settings.kill_wait
        return self._replace(job=job, env=env, printed=provision.printed, kill_wait=kill_wait)


def with_memory_floor(limits: Limits) -> Limits:
    """Apply craned's rule for a job or step: less than this cannot start a shell reliably."""
    if limits.memory < MEMORY_FLOOR:
        return limits._replace(memory=MEMORY_FLOOR, memory_and_swap=MEMORY_FLOOR)
    return limits
