"""Whose fault a hook's failure is, and what follows from it.

A drain takes a node from everyone, so it needs evidence against the node. A failed run is inconclusive when
something other than the script accounts for it, and an inconclusive run never drains.
"""

import errno
from enum import Enum, auto
from typing import NamedTuple

from cgroup import Strain

from .hooks import TRAITS, Hook, Policy, Script
from .outcome import CANCELLED, OK, NotStarted, Outcome, Stage, TimedOut

ANNEX_MEMORY = 64 << 20
THROTTLED_SHARE = 0.1  # of the timeout
NO_ROOM = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Excuse(Enum):
    MEMORY = "out of memory"
    CPU = "throttled"
    PROCESSES = "out of processes"
    NO_ROOM = "no room to start"
    SWEEP = "its cgroup was removed"
    DIRECTORY = "the user's directory is missing"
    SHUTDOWN = "the machine is shutting down"


class Verdict(NamedTuple):
    outcome: Outcome
    excuse: Excuse | None = None

    @property
    def failed(self) -> bool:
        return self.outcome not in (OK, CANCELLED)

    @property
    def over_limits(self) -> bool:
        return self.excuse in (Excuse.MEMORY, Excuse.CPU, Excuse.PROCESSES, Excuse.NO_ROOM)

    def __str__(self) -> str:
        if self.excuse and not isinstance(self.outcome, NotStarted):
            return f"{self.excuse.value} ({self.outcome})"
        return str(self.outcome)


def judge(outcome: Outcome, strain: Strain, *, swept: bool = False) -> Verdict:
    """`strain` is what the kernel counted during the run; `swept`, that its cgroup went from under it."""
    return Verdict(outcome, None if outcome in (OK, CANCELLED) else _excuse(outcome, strain, swept))


def _excuse(outcome: Outcome, strain: Strain, swept: bool) -> Excuse | None:
    match outcome:
        case NotStarted(stage=Stage.CHDIR):
            return Excuse.DIRECTORY
        case NotStarted(stage=Stage.CGROUP, errno=errno.ENOENT | errno.ENODEV):
            return Excuse.SWEEP
        case NotStarted(stage=Stage.EXEC, errno=errno.ENOMEM):  # by then it is inside its limits
            return Excuse.MEMORY
        case NotStarted(errno=code):
            return Excuse.NO_ROOM if code in NO_ROOM else None
        case _ if strain.oom_kills:
            return Excuse.MEMORY
        case TimedOut() if strain.memory_stalls:
            return Excuse.MEMORY
        case TimedOut(seconds=seconds) if strain.throttled_seconds >= seconds * THROTTLED_SHARE:
            return Excuse.CPU
        case _ if strain.refused_forks:
            return Excuse.PROCESSES
    return Excuse.SWEEP if swept else None


class Place(Enum):
    JOB = auto()
    ANNEX = auto()  # as the user, with the job's devices and ANNEX_MEMORY of its own
    OUTSIDE = auto()


def rerun(script: Script, verdict: Verdict, place: Place) -> Place | None:
    """Where a script runs again, if it does. An epilog with NO_ROOM has not run yet, and waits instead."""
    if not verdict.excuse or TRAITS[script.hook].is_prolog or script.from_user:
        return None
    if place is Place.JOB:
        return Place.ANNEX if script.hook is Hook.TASK_EPILOG else Place.OUTSIDE
    return place if verdict.excuse in (Excuse.PROCESSES, Excuse.SWEEP) else None


def consequences(script: Script, rules: Policy, verdict: Verdict) -> Policy:
    """What this run does, of all that a failure of the script could."""
    blamed = verdict.failed and not verdict.excuse
    stops = verdict.failed and TRAITS[script.hook].is_prolog
    return rules._replace(fails=rules.fails and (blamed or stops), drains=rules.drains and blamed)
