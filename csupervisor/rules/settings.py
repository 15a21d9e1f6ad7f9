"""What a site sets for all of its jobs, in the `Csupervisor` section of config.yaml."""

from typing import NamedTuple

# The kernel's numbers, under the names of limits.conf. `locks` is missing because `procs.marks` uses it.
RLIMITS = {"cpu": 0, "fsize": 1, "data": 2, "stack": 3, "core": 4, "rss": 5, "nproc": 6, "nofile": 7}
RLIMITS |= {"memlock": 8, "as": 9, "sigpending": 11, "msgqueue": 12, "rtprio": 14}
UNLIMITED = -1
SHM = "/dev/shm"  # the one private directory that is in memory


class Rlimit(NamedTuple):
    resource: int
    soft: int
    hard: int

    def __str__(self) -> str:
        name = next(name for name, number in RLIMITS.items() if number == self.resource)
        return f"{name} to {'unlimited' if self.hard == UNLIMITED else self.hard}"


class Settings(NamedTuple):
    private_dirs: tuple[str, ...] = ()
    private_base: str = "/tmp"
    kill_wait: float | None = None  # None leaves each ending its own signal and grace
    limits: tuple[Rlimit, ...] = ()
    pids: int = 0  # the most processes and threads of a job; 0 is no limit
    job_report: bool = False


class PrivateDirs(NamedTuple):
    """The directories that one job has to itself."""

    paths: tuple[str, ...]  # as the job sees them
    root: str  # they are kept beneath this on the node, each under its own path
    holder: str = ""  # the identity of the process that holds the job's namespaces

    def variables(self) -> dict[str, str]:
        """Returns what tells root's hooks, and logins, where they are."""
        tmp = {"CRANE_JOB_TMP": f"{self.root}/tmp"} if "/tmp" in self.paths else {}
        return {"CRANE_JOB_PRIVATE_ROOT": self.root, **tmp}


class Confinement(NamedTuple):
    """What holds for every process that a step starts as its job's user."""

    private: PrivateDirs | None = None
    limits: tuple[Rlimit, ...] = ()
