"""Verdicts, and the results of tasks and steps."""

import errno

import pytest

from csupervisor.rules.outcome import (
    CANCELLED,
    OK,
    SUCCESS,
    Ending,
    Exited,
    NotStarted,
    Signalled,
    Stage,
    Status,
    TimedOut,
    combine,
    natural,
)

MISSING = NotStarted(Stage.EXEC, "/x", errno.ENOENT)


def test_every_way_to_end_has_a_verdict_of_its_own():
    assert list(
        map(str, [OK, Exited(143), Signalled(15), Signalled(40), TimedOut(1), CANCELLED, MISSING])
    ) == [
        "ok",
        "exited 143",
        "killed by SIGTERM",
        "killed by signal 40",
        "timed out after 1 s",
        "cancelled",
        "not started: cannot execute /x: No such file or directory",
    ]
    assert Exited(15) != Signalled(15)


@pytest.mark.parametrize(
    ("outcome", "code", "exit_status"),
    [
        (Exited(3), 3, 3),
        (Signalled(9), 265, 137),
        (MISSING, 324, 127),
        (NotStarted(Stage.EXEC, "/x", errno.EACCES), 324, 126),
        (NotStarted(Stage.CHDIR, "/x", errno.ENOENT), 324, 125),
        (NotStarted(Stage.CGROUP, "", errno.EBUSY), 322, 125),
    ],
)
def test_a_failure_has_craneds_code_and_a_shells_status(outcome, code, exit_status):
    assert natural(outcome) == (Status.Failed, code, exit_status, str(outcome))


def test_an_oom_kill_is_blamed_only_on_a_task_that_failed():
    assert natural(OK, out_of_memory=True) == SUCCESS
    killed = natural(Signalled(9), out_of_memory=True)
    assert killed == (Status.OutOfMemory, 265, 137, "out of memory (killed by SIGKILL)")


@pytest.mark.parametrize(
    ("status", "own", "expected"),
    [
        (Status.ExceedTimeLimit, SUCCESS, (Status.ExceedTimeLimit, 325, 124)),
        (Status.Deadline, None, (Status.Deadline, 330, 124)),
        (Status.Cancelled, natural(Signalled(15)), (Status.Cancelled, 271, 143)),
        (Status.Cancelled, SUCCESS, (Status.Cancelled, 0, 0)),
        (Status.Cancelled, None, (Status.Cancelled, 320, 143)),
        (Status.Completed, None, (Status.Completed, 320, 0)),
        (None, natural(Exited(3)), (Status.Failed, 3, 3)),
    ],
)
def test_an_ending_decides_the_status_of_the_tasks_it_ends(status, own, expected):
    assert Ending(status, 15, 5, "why").judge(own)[:3] == expected


def test_a_step_has_the_highest_code_and_the_last_bad_status():
    results = [natural(Exited(200)), natural(Signalled(2)), natural(Exited(1), out_of_memory=True), SUCCESS]
    assert combine(results)[:3] == (Status.OutOfMemory, 258, 200)
    assert combine([SUCCESS, SUCCESS]) == combine([]) == SUCCESS
