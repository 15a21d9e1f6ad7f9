"""Whose fault a failure is."""

import errno
from itertools import product

import pytest

from cgroup import LimitHits
from csupervisor.rules.hooks import Header, Hook, OnFailure, Script, policy
from csupervisor.rules.outcome import CANCELLED, OK, Exited, NotStarted, Signalled, Stage, TimedOut
from csupervisor.rules.verdict import Interference, Place, Verdict, consequences, judge, rerun


@pytest.mark.parametrize(
    ("outcome", "hits", "interference"),
    [
        (Exited(1), LimitHits(), None),
        (Exited(137), LimitHits(oom_kills=1), Interference.MEMORY),
        (OK, LimitHits(oom_kills=1), None),
        (CANCELLED, LimitHits(oom_kills=1), None),
        (TimedOut(10), LimitHits(memory_stalls=1), Interference.MEMORY),
        (Exited(1), LimitHits(memory_stalls=1, throttled_seconds=9), None),
        (TimedOut(10), LimitHits(throttled_seconds=1), Interference.CPU),
        (TimedOut(10), LimitHits(throttled_seconds=0.5), None),
        (Exited(254), LimitHits(refused_forks=1), Interference.PROCESSES),
        (NotStarted(Stage.FORK, "", errno.EAGAIN), LimitHits(), Interference.NO_ROOM),
        (NotStarted(Stage.FORK, "", errno.EMFILE), LimitHits(), Interference.NO_ROOM),
        (NotStarted(Stage.EXEC, "/x", errno.ENOMEM), LimitHits(), Interference.MEMORY),
        (NotStarted(Stage.EXEC, "/x", errno.ENOENT), LimitHits(oom_kills=1), None),
        (NotStarted(Stage.CGROUP, "/x", errno.ENODEV), LimitHits(), Interference.SWEEP),
    ],
)
def test_only_what_accounts_for_a_failure_excuses_it(outcome, hits, interference):
    assert judge(outcome, hits).interference is interference


def test_a_kill_is_the_scripts_own_unless_its_cgroup_was_swept():
    assert [judge(Signalled(9), LimitHits(), swept=swept).interference for swept in (False, True)] == [
        None,
        Interference.SWEEP,
    ]


@pytest.mark.parametrize("hook", Hook)
def test_a_failure_drains_only_if_it_is_conclusive(hook):
    script = Script(hook, "/x")
    rules = policy(script, Header(on_failure=OnFailure.DRAIN))
    drains = [e for e in [None, *Interference] if consequences(script, rules, Verdict(Exited(1), e)).drains]
    assert drains == [None]


def test_only_the_sites_epilogs_leave_the_job_to_run_again():
    starved = Verdict(Signalled(9), Interference.MEMORY)
    hooks = [Hook.PROLOG, Hook.TASK_PROLOG, Hook.TASK_EPILOG, Hook.EPILOG]
    places = [rerun(Script(hook, "/x"), starved, Place.JOB) for hook in hooks]
    assert places == [None, None, Place.SPARE_CGROUP, Place.OUTSIDE]
    assert rerun(Script(Hook.TASK_EPILOG, "/x"), starved, Place.SPARE_CGROUP) is None
    own = Script(Hook.USER_TASK_EPILOG, "/x", from_user=True)
    assert {rerun(own, Verdict(Exited(1), e), place) for e, place in product(Interference, Place)} == {None}
