"""Why a step is told to end, and what each cause means for its tasks."""

from enum import IntEnum
from signal import SIGKILL, SIGTERM

from ..engine.step import after_bad_exit
from ..rules.hooks import GRACE_SECONDS
from ..rules.outcome import EXIT_FAILURE, EXTERN_LOST, Code, Ending, Result, Status, failure
from ..rules.spec import PRIMARY, TIME_LIMIT_GRACE_SECONDS
from .wire.frame import Frame, StepKind

CFORED_LOST = "Cfored connection failure"  # the reason that CraneSched gives
REFUSED_ELSEWHERE = failure(Code.PROLOG, "the job cannot run on another of its nodes")


class Source(IntEnum):
    """The JOB_ ones come from our other supervisors. Upstream's takes one that it does not know for a cancel."""

    USER_CANCEL = 0
    NORMAL_COMPLETION = 1  # its crun or calloc has gone, or craned is clearing up
    FRONTEND_DISCONNECT = 2
    PREEMPT = 3
    JOB_OVER = Code.TERMINATED
    JOB_OUT_OF_TIME = Code.TIME_LIMIT
    JOB_LOST = Code.REQUEUE
    JOB_REFUSED = Code.PROLOG
    JOB_CANCELLED = 400  # with `KillWait`
    BAD_EXIT = 1000  # plus the code of a task that has failed on another node
    BAD_EXIT_OUT_OF_MEMORY = 2000  # likewise


def source_for_bad_exit(result: Result) -> int:
    is_oom = result.status is Status.OutOfMemory
    return (Source.BAD_EXIT_OUT_OF_MEMORY if is_oom else Source.BAD_EXIT) + result.code


def is_from_peer(source: int) -> bool:
    """After these, cranectld still executes a step that has not yet started."""
    return source >= Source.JOB_OVER and source != Source.JOB_LOST


def for_source(source: int, frame: Frame) -> Ending:
    kill_wait = frame.spec.kill_wait
    if source > Source.BAD_EXIT:
        return after_bad_exit(_failed_elsewhere(source), kill_wait)
    ending = _without_kill_wait(source, frame)
    if source == Source.NORMAL_COMPLETION:
        return ending.after(kill_wait) if frame.kind is StepKind.CRUN and not frame.io.pty else ending
    is_cancel = ending.status is Status.Cancelled and source != Source.JOB_OVER
    return ending.after(kill_wait) if is_cancel or ending.is_time_limit else ending


def _failed_elsewhere(source: int) -> Result:
    is_oom, code = source > Source.BAD_EXIT_OUT_OF_MEMORY, source % Source.BAD_EXIT
    is_signal = Code.SIGNAL_BASE < code < Code.TERMINATED
    status = 128 + code - Code.SIGNAL_BASE if is_signal else code if code < Code.SIGNAL_BASE else EXIT_FAILURE
    return Result(
        Status.OutOfMemory if is_oom else Status.Failed, code, status, "a task has failed on another node"
    )


def _without_kill_wait(source: int, frame: Frame) -> Ending:
    own_signal, gone = frame.spec.stop_signal, "ended by its job or front end"
    match source:
        case Source.NORMAL_COMPLETION if frame.kind is StepKind.CALLOC:
            return Ending(Status.Completed, own_signal, GRACE_SECONDS, gone)
        case Source.NORMAL_COMPLETION if frame.spec.id != PRIMARY and not frame.io.pty:
            # The job's time limit kills the crun in its script, and this may be the first that we hear of it.
            return Ending(None, SIGTERM, TIME_LIMIT_GRACE_SECONDS, gone)
        case Source.NORMAL_COMPLETION:
            return Ending(None, own_signal, GRACE_SECONDS, gone)
        case Source.FRONTEND_DISCONNECT:
            return Ending(Status.Failed, own_signal, GRACE_SECONDS, CFORED_LOST)
        case Source.JOB_OUT_OF_TIME:
            first_signal, reason = own_signal if frame.io.pty else SIGTERM, "the job's time limit was reached"
            return Ending(Status.ExceedTimeLimit, first_signal, TIME_LIMIT_GRACE_SECONDS, reason)
        case Source.JOB_LOST:
            return Ending(Status.Failed, SIGKILL, 0, EXTERN_LOST.reason, result=EXTERN_LOST)
        case Source.JOB_REFUSED:
            return Ending(Status.Failed, SIGKILL, 0, REFUSED_ELSEWHERE.reason, result=REFUSED_ELSEWHERE)
    return Ending(Status.Cancelled, SIGKILL, 0, "preempted" if source == Source.PREEMPT else "cancelled")
