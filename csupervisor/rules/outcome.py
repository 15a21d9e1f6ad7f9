"""How a process, a task or a step ended."""

import errno
import os
import signal
from collections.abc import Sequence
from enum import IntEnum, StrEnum
from typing import NamedTuple


class Stage(StrEnum):
    """What a new process was doing when it failed."""

    FORK = "fork"
    CGROUP = "join cgroup"
    AFFINITY = "bind to CPUs"
    TERMINAL = "take the terminal"
    IDENTITY = "become"
    OPEN = "open"
    CHDIR = "change to"
    EXEC = "execute"


class _Value:
    """What a dataclass would give. Making four of those costs a step 3 ms, and tuples of two kinds can be equal."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class Exited(_Value):
    def __init__(self, status: int) -> None:
        self.status = status

    def __str__(self) -> str:
        return f"exited {self.status}" if self.status else "ok"


class Signalled(_Value):
    def __init__(self, number: int) -> None:
        self.number = number

    def __str__(self) -> str:
        try:
            return f"killed by {signal.Signals(self.number).name}"
        except ValueError:
            return f"killed by signal {self.number}"


class Stopped(_Value):
    """We ended a hook, whatever it then exited with: for its timeout or, with none, for a cancel."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout

    def __str__(self) -> str:
        return "cancelled" if self.timeout is None else f"timed out after {self.timeout:g} s"


class NotStarted(_Value):
    def __init__(self, stage: Stage, subject: str, errno: int) -> None:
        self.stage, self.subject, self.errno = stage, subject, errno

    def __str__(self) -> str:
        action = f"{self.stage} {self.subject}".rstrip()
        return f"not started: cannot {action}: {os.strerror(self.errno)}"


Outcome = Exited | Signalled | Stopped | NotStarted
OK = Exited(0)
CANCELLED = Stopped()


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


def natural(outcome: Outcome, *, out_of_memory: bool = False) -> Result:
    """The result of a task's process, when nothing of ours ended it."""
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

    def judge(self, own: Result | None) -> Result:
        """The result of a task that this ended. `own` is None if it never had a process."""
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
    """A step's result from its tasks', in order of ending: the highest code, and the last bad status."""
    failed = [result for result in results if result.status is not Status.Completed]
    worst = max(failed or results, key=lambda result: result.code, default=SUCCESS)
    return worst._replace(
        status=failed[-1].status if failed else Status.Completed,
        exit_status=max((result.exit_status for result in results), default=0),
    )
