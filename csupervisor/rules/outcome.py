"""How a process, a task or a step ended."""

import errno
import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import NamedTuple


class Stage(StrEnum):
    """What a new process was doing when it failed."""

    FORK = "fork"
    CGROUP = "join cgroup"
    AFFINITY = "bind to CPUs"
    TERMINAL = "take the terminal"
    PRIVATE = "enter the job's private directories"
    LIMIT = "set"
    IDENTITY = "become"
    OPEN = "open"
    CHDIR = "change to"
    EXEC = "execute"


@dataclass(frozen=True)
class Exited:
    status: int

    def __str__(self) -> str:
        return f"exited {self.status}" if self.status else "ok"


@dataclass(frozen=True)
class Signalled:
    number: int

    def __str__(self) -> str:
        return f"killed by {signal_name(self.number)}"


@dataclass(frozen=True)
class TimedOut:
    """We ended a hook, whatever it then exited with."""

    seconds: float

    def __str__(self) -> str:
        return f"timed out after {self.seconds:g} s"


@dataclass(frozen=True)
class Cancelled:
    def __str__(self) -> str:
        return "cancelled"


@dataclass(frozen=True)
class NotStarted:
    stage: Stage
    subject: str
    errno: int

    def __str__(self) -> str:
        action = f"{self.stage} {self.subject}".rstrip()
        return f"not started: cannot {action}: {os.strerror(self.errno)}"


Outcome = Exited | Signalled | TimedOut | Cancelled | NotStarted
OK = Exited(0)
CANCELLED = Cancelled()


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


class Status(IntEnum):
    """CraneSched's job statuses, under its names and numbers."""

    Running = 1
    Completed = 2
    Failed = 3
    ExceedTimeLimit = 4
    Cancelled = 5
    OutOfMemory = 6
    Configuring = 7
    Starting = 8
    Completing = 9
    Suspended = 10
    Deadline = 11


class Code(IntEnum):
    """CraneSched's exit codes beyond a process's own."""

    SIGNAL_BASE = 256
    TERMINATED = 320
    PERMISSION_DENIED = 321
    CGROUP = 322
    PREPARATION = 323
    SPAWN = 324
    TIME_LIMIT = 325
    REQUEUE = 328  # cranectld puts a batch job that ends with this back in the queue
    PROLOG = 329
    DEADLINE = 330
    MPI = 331


EXIT_TIME_LIMIT = 124
EXIT_FAILURE = 125


class Result(NamedTuple):
    """The end of a task, step or job: `code` for craned, `exit_status` as a shell would have it."""

    status: Status
    code: int
    exit_status: int
    reason: str = ""


SUCCESS = Result(Status.Completed, 0, 0)


def failure(code: Code, reason: str) -> Result:
    return Result(Status.Failed, code, EXIT_FAILURE, reason)


EXTERN_LOST = failure(Code.REQUEUE, "the job has lost its extern step on this node")


class Refusal(Exception):
    """A step cannot start, and ends with this result."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.reason)
        self.result = result


def natural(outcome: Outcome, *, out_of_memory: bool = False) -> Result:
    """Returns the result of a task's process, when nothing of ours ended it."""
    if outcome == OK:
        return SUCCESS
    status = Status.OutOfMemory if out_of_memory else Status.Failed
    reason = f"out of memory ({outcome})" if out_of_memory else str(outcome)
    match outcome:
        case Exited(status=code):
            return Result(status, code, code, reason)
        case Signalled(number=number):
            return Result(status, Code.SIGNAL_BASE + number, 128 + number, reason)
        case NotStarted(stage=Stage.EXEC, errno=code):
            return Result(Status.Failed, Code.SPAWN, 127 if code == errno.ENOENT else 126, str(outcome))
        case NotStarted(stage=Stage.CGROUP | Stage.AFFINITY):
            return failure(Code.CGROUP, str(outcome))
        case _:
            return failure(Code.SPAWN, str(outcome))


class Ending(NamedTuple):
    """A request to end a step: `signal`, `grace` seconds, then SIGKILL.

    `status` None leaves each task the result that it ends with.
    """

    status: Status | None
    signal: int
    grace: float
    reason: str
    figure: str = ""  # for the job's user, after the reason
    result: Result | None = None  # of every task, whatever it ends with
    told_elsewhere: bool = False  # another node says it on the stderr that all nodes share
    is_announced: bool = False  # the user is told at the first signal, and not only at the end
    spares_crun: bool = (
        False  # from the first signal: its step has that, and the script may be waiting for it
    )

    def __str__(self) -> str:
        return f"{self.reason} ({self.figure})" if self.figure else self.reason

    def after(self, kill_wait: float | None) -> "Ending":
        """Returns it with the site's `KillWait`, if that is set, in place of its own signal and grace."""
        if kill_wait is None:
            return self
        first = signal.SIGTERM if kill_wait else signal.SIGKILL
        return self._replace(signal=first, grace=kill_wait, is_announced=kill_wait > 0)

    @property
    def is_time_limit(self) -> bool:
        return self.status in (Status.ExceedTimeLimit, Status.Deadline)

    @property
    def takes_the_job(self) -> bool:
        """Of a job's primary step: whether the job's other steps are given the same grace."""
        return bool(self.grace) and (self.is_time_limit or self.status is Status.Cancelled)

    def judge(self, own: Result | None) -> Result:
        """Returns the result of a task that this ended. `own` is None if it never had a process."""
        if self.result:
            return self.result
        if self.status is Status.ExceedTimeLimit:
            return Result(self.status, Code.TIME_LIMIT, EXIT_TIME_LIMIT, self.reason)
        if self.status is Status.Deadline:
            return Result(self.status, Code.DEADLINE, EXIT_TIME_LIMIT, self.reason)
        if own is None and self.status is Status.Completed:
            return Result(self.status, Code.TERMINATED, 0)
        if own is None:
            return Result(self.status or Status.Cancelled, Code.TERMINATED, 128 + self.signal, self.reason)
        return own if self.status is None else own._replace(status=self.status, reason=self.reason)


def combine(results: Sequence[Result]) -> Result:
    """Returns a step's result from its tasks', in order of ending: the highest code, and the last bad status."""
    failed = [result for result in results if result.status is not Status.Completed]
    worst = max(failed or results, key=lambda result: result.code, default=SUCCESS)
    return worst._replace(
        status=failed[-1].status if failed else Status.Completed,
        exit_status=max((result.exit_status for result in results), default=0),
    )
