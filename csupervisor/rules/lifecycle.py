"""The life of a job on a node, and of a step under craned: their states, and what each event does in each.

`engine/job.py` does the work of a state, and says DONE or FAILED at the end of it. Every other event comes
from a door. docs/internals.md has the diagram.
"""

from enum import Enum, auto

from .outcome import Status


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
        _row(P.NEW, ALLOCATE=P.ALLOCATING, STEP=P.ALLOCATING, **_over(P.COMPLETING)),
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

# What `csupervisor stat` calls each state.
WORDS = dict.fromkeys(Phase, "ending") | dict.fromkeys((P.NEW, P.ALLOCATING), "starting")
WORDS |= {P.ALLOCATED: "allocated", P.PROLOG: "prolog", P.RUNNING: "running", P.EPILOG: "epilog"}


class StepPhase(Enum):
    """Each value is a name, and the status that craned is told in that state."""

    AT_GATE = "at the gate", Status.Configuring
    CALLED_AT_GATE = "called at the gate", Status.Configuring
    DISMISSED_AT_GATE = "dismissed at the gate", Status.Configuring
    READY = "ready", Status.Starting
    RUNNING = "running", Status.Running  # the only state in which tasks start
    DISMISSED = "dismissed", Status.Starting


class StepEvent(Enum):
    PASS = auto()  # the gate has answered, with a refusal or with none
    EXECUTE = auto()
    DISMISS = auto()  # no ExecuteStep will come after this


# A pair that is not named leaves the step where it is.
STEP_TRANSITIONS = {
    (StepPhase.AT_GATE, StepEvent.PASS): StepPhase.READY,
    (StepPhase.AT_GATE, StepEvent.EXECUTE): StepPhase.CALLED_AT_GATE,
    (StepPhase.AT_GATE, StepEvent.DISMISS): StepPhase.DISMISSED_AT_GATE,
    (StepPhase.CALLED_AT_GATE, StepEvent.PASS): StepPhase.RUNNING,
    (StepPhase.DISMISSED_AT_GATE, StepEvent.PASS): StepPhase.DISMISSED,
    (StepPhase.READY, StepEvent.EXECUTE): StepPhase.RUNNING,
    (StepPhase.READY, StepEvent.DISMISS): StepPhase.DISMISSED,
}
