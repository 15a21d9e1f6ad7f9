"""A job's life on a node: its states, and what each event does in each.

`engine/job.py` does the work of a state, and says DONE or FAILED at the end of it. Every other event comes
from a door. docs/internals.md has the diagram.
"""

from enum import Enum, auto


class Phase(Enum):
    NEW = auto()  # nothing is owed yet
    ALLOCATING = auto()  # the epilogs are written down, earlier jobs are cleared, CranectldProlog runs
    ALLOCATED = auto()  # until the first step
    PROLOG = auto()
    RUNNING = auto()  # the only state in which a step may start
    FAILED = auto()  # until the job is released
    CANCELLING = auto()  # a prolog is being stopped
    ORPHANED = auto()  # craned no longer hears us, and the steps are told to end
    COMPLETING = auto()  # the steps and their epilogs end
    COMPLETED = auto()  # until the Epilog is called for, where that is craned's to do
    EPILOG = auto()
    CLEANING = auto()  # what is left is killed, and CranectldEpilog runs
    ENDED = auto()


class Event(Enum):
    ALLOCATE = auto()
    STEP = auto()  # a step asks to start, or Contain asks for the Prolog ahead of one
    DONE = auto()
    FAILED = auto()
    RELEASE = auto()  # ShutdownSupervisor, a cancel, or the end of the command
    FRONT_LOST = auto()
    CGROUP_LOST = auto()
    RECOVER = auto()  # the job is a dead supervisor's


def _row(phase: Phase, **moves: Phase) -> tuple[Phase, dict[Event, Phase]]:
    """An event that a row does not name leaves the job where it is."""
    return phase, dict.fromkeys(Event, phase) | {Event[name]: to for name, to in moves.items()}


def _over(to: Phase) -> dict[str, Phase]:
    return {"RELEASE": to, "FRONT_LOST": to, "CGROUP_LOST": to}


def _then(to: Phase) -> dict[str, Phase]:
    return {"DONE": to, "FAILED": to}


P = Phase
TRANSITIONS = dict(
    [
        _row(P.NEW, ALLOCATE=P.ALLOCATING, STEP=P.ALLOCATING, RECOVER=P.COMPLETING, **_over(P.COMPLETING)),
        _row(P.ALLOCATING, DONE=P.ALLOCATED, FAILED=P.FAILED, **_over(P.CANCELLING)),
        _row(P.ALLOCATED, STEP=P.PROLOG, **_over(P.COMPLETING)),
        _row(P.PROLOG, DONE=P.RUNNING, FAILED=P.FAILED, **_over(P.CANCELLING)),
        _row(P.RUNNING, RELEASE=P.COMPLETING, FRONT_LOST=P.ORPHANED, CGROUP_LOST=P.COMPLETING),
        _row(P.FAILED, **_over(P.COMPLETING)),
        _row(P.CANCELLING, **_then(P.COMPLETING)),
        _row(P.ORPHANED, RELEASE=P.COMPLETING, CGROUP_LOST=P.COMPLETING, **_then(P.COMPLETING)),
        _row(P.COMPLETING, **_then(P.COMPLETED)),
        _row(P.COMPLETED, **_then(P.EPILOG)),
        _row(P.EPILOG, **_then(P.CLEANING)),
        _row(P.CLEANING, **_then(P.ENDED)),
        _row(P.ENDED),
    ]
)

# A step that asks in one of these waits. In RUNNING it starts, and in any other it is refused.
UNDECIDED = {P.NEW, P.ALLOCATING, P.ALLOCATED, P.PROLOG, P.CANCELLING}
