"""Whose fault a hook's failure is, and what follows from it.

A drain takes a node from everyone, so it needs evidence against the node. A failed run is inconclusive when
something other than the script accounts for it, and an inconclusive run never drains.
"""

import errno
from enum import Enum, auto
from typing import NamedTuple

from cgroup import LimitHits

from .hooks import Header, Hook, Policy, Script, policy
from .outcome import CANCELLED, OK, NotStarted, Outcome, Stage, TimedOut

SPARE_MEMORY = 64 << 20
NO_HITS = LimitHits()
THROTTLED_SHARE = 0.1  # of the timeout
NO_ROOM = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Interference(Enum):
    """What other than the script can account for its failure."""

    MEMORY = "out of memory"
    CPU = "throttled"
    PROCESSES = "out of processes"
    NO_ROOM = "no room to start"
    SWEEP = "its cgroup was removed"
    DIRECTORY = "the user's directory is missing, or does not answer"
    SHUTDOWN = "the machine is shutting down"
    LEFTOVERS = "beside what its task had left"
    CHANGED = "it was changed as it was about to start"


JOBS_LIMITS = (Interference.MEMORY, Interference.CPU, Interference.PROCESSES)
LIMITS = (*JOBS_LIMITS, Interference.NO_ROOM)


class Verdict(NamedTuple):
    outcome: Outcome
    interference: Interference | None = None
    emptied: bool = False  # what its task had left has been killed since

    @property
    def failed(self) -> bool:
        return self.outcome not in (OK, CANCELLED) and self.interference is not Interference.CHANGED

    @property
    def over_limits(self) -> bool:
        return self.interference in LIMITS

    def __str__(self) -> str:
        if self.interference is Interference.CHANGED:
            return f"not started: {self.interference.value}"
        if self.interference and not isinstance(self.outcome, NotStarted):
            return f"{self.interference.value} ({self.outcome})"
        return str(self.outcome)


def judge(outcome: Outcome, hits: LimitHits = NO_HITS, *, swept: bool = False) -> Verdict:
    """`hits` is what the kernel counted during the run; `swept`, that its cgroup went from under it."""
    return Verdict(outcome, None if outcome in (OK, CANCELLED) else _interference(outcome, hits, swept))


def _interference(outcome: Outcome, hits: LimitHits, swept: bool) -> Interference | None:
    match outcome:
        case NotStarted(stage=Stage.CHDIR):
            return Interference.DIRECTORY
        case NotStarted(stage=Stage.CGROUP, errno=errno.ENOENT | errno.ENODEV):
            return Interference.SWEEP
        case NotStarted(stage=Stage.EXEC, errno=errno.ENOMEM):  # by then it is inside its limits
            return Interference.MEMORY
        case NotStarted(errno=code):
            return Interference.NO_ROOM if code in NO_ROOM else None
        case _ if hits.oom_kills:
            return Interference.MEMORY
        case TimedOut() if hits.memory_stalls:
            return Interference.MEMORY
        case TimedOut(seconds=seconds) if hits.throttled_seconds >= seconds * THROTTLED_SHARE:
            return Interference.CPU
        case _ if hits.refused_forks:
            return Interference.PROCESSES
    return Interference.SWEEP if swept else None


class Place(Enum):
    JOB = auto()
    SPARE_CGROUP = auto()  # as the user, with the job's devices and SPARE_MEMORY of its own
    OUTSIDE = auto()


def beside_leftovers(rules: Policy, verdict: Verdict) -> Verdict:
    """Judge a task epilog that failed before its task's cgroup was emptied. A stall or an effect needs a fair run."""
    matters = isinstance(verdict.outcome, TimedOut) or rules.fails or rules.drains
    suspect = Interference.LEFTOVERS if matters and not isinstance(verdict.outcome, NotStarted) else None
    return Verdict(verdict.outcome, verdict.interference or suspect, emptied=True)


def unread(script: Script, outcome: Outcome) -> Policy:
    """Returns the rules for a script that could not be read. A node that cannot read its own in time is sick."""
    rules = policy(script, Header())
    on_node = script.hook in (Hook.PROLOG, Hook.EPILOG, Hook.TASK_PROLOG, Hook.TASK_EPILOG)
    return rules._replace(drains=on_node and isinstance(outcome, TimedOut))


def rerun(script: Script, verdict: Verdict, place: Place) -> Place | None:
    """Returns where a script runs again, if it does. An epilog with NO_ROOM has not run yet, and waits instead."""
    cause, outcome = verdict.interference, verdict.outcome
    cannot_join = not cause and isinstance(outcome, NotStarted) and outcome.stage is Stage.CGROUP
    if script.is_prolog or (cause in (None, Interference.CHANGED) and not cannot_join):
        return None
    if script.from_user or cause is Interference.LEFTOVERS:
        return place if verdict.emptied or cannot_join else None
    if place is Place.JOB:
        return Place.SPARE_CGROUP if script.hook is Hook.TASK_EPILOG else Place.OUTSIDE
    return place if cannot_join or cause in (Interference.PROCESSES, Interference.SWEEP) else None


def consequences(script: Script, rules: Policy, verdict: Verdict) -> Policy:
    """Returns what this run does, of all that a failure of the script could."""
    blamed = verdict.failed and not verdict.interference
    fails = rules.fails and (blamed or (verdict.failed and script.is_prolog))
    requeues = rules.requeues and fails and verdict.interference not in JOBS_LIMITS  # they would go with it
    return rules._replace(fails=fails, drains=rules.drains and blamed, requeues=requeues)
