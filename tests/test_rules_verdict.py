"""Whose fault a failure is."""

import errno
from itertools import product

import pytest

from cgroup import Strain
from csupervisor.rules.hooks import Header, Hook, OnFailure, Script, policy
from csupervisor.rules.outcome import CANCELLED, OK, Exited, NotStarted, Signalled, Stage, TimedOut
from csupervisor.rules.verdict import Excuse, Place, Verdict, consequences, judge, rerun


@pytest.mark.parametrize(
    ("outcome", "strain", "excuse"),
    [
        (Exited(1), Strain(), None),
        (Exited(137), Strain(oom_kills=1), Excuse.MEMORY),
        (OK, Strain(oom_kills=1), None),
        (CANCELLED, Strain(oom_kills=1), None),
        (TimedOut(10), Strain(memory_stalls=1), Excuse.MEMORY),
        (Exited(1), Strain(memory_stalls=1, throttled_seconds=9), None),
        (TimedOut(10), Strain(throttled_seconds=1), Excuse.CPU),
        (TimedOut(10), Strain(throttled_seconds=0.5), None),
        (Exited(254), Strain(refused_forks=1), Excuse.PROCESSES),
        (NotStarted(Stage.FORK, "", errno.EAGAIN), Strain(), Excuse.NO_ROOM),
        (NotStarted(Stage.FORK, "", errno.EMFILE), Strain(), Excuse.NO_ROOM),
        (NotStarted(Stage.EXEC, "/x", errno.ENOMEM), Strain(), Excuse.MEMORY),
        (NotStarted(Stage.EXEC, "/x", errno.ENOENT), Strain(oom_kills=1), None),
        (NotStarted(Stage.CGROUP, "/x", errno.ENODEV), Strain(), Excuse.SWEEP),
    ],
)
def test_only_what_accounts_for_a_failure_excuses_it(outcome, strain, excuse):
    assert judge(outcome, strain).excuse is excuse


def test_a_kill_is_the_scripts_own_unless_its_cgroup_was_swept():
    assert [judge(Signalled(9), Strain(), swept=swept).excuse for swept in (False, True)] == [
        None,
        Excuse.SWEEP,
    ]


@pytest.mark.parametrize("hook", Hook)
def test_a_failure_drains_only_if_it_is_conclusive(hook):
    script = Script(hook, "/x")
    rules = policy(script, Header(on_failure=OnFailure.DRAIN))
    drains = [e for e in [None, *Excuse] if consequences(script, rules, Verdict(Exited(1), e)).drains]
    assert drains == [None]


def test_only_the_sites_epilogs_leave_the_job_to_run_again():
    starved = Verdict(Signalled(9), Excuse.MEMORY)
    hooks = [Hook.PROLOG, Hook.TASK_PROLOG, Hook.TASK_EPILOG, Hook.EPILOG]
    places = [rerun(Script(hook, "/x"), starved, Place.JOB) for hook in hooks]
    assert places == [None, None, Place.ANNEX, Place.OUTSIDE]
    assert rerun(Script(Hook.TASK_EPILOG, "/x"), starved, Place.ANNEX) is None
    own = Script(Hook.USER_TASK_EPILOG, "/x", from_user=True)
    assert {rerun(own, Verdict(Exited(1), e), place) for e, place in product(Excuse, Place)} == {None}
