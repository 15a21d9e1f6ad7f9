"""`Contain`, `RunInJob` and `Serial`."""

import signal

import pytest

from .harness import until


@pytest.mark.parametrize(
    ("flags", "survivors"), [("", ["epilog", "prolog"]), ("Contain", ["epilog"]), ("RunInJob", [])]
)
def test_a_daemon_ends_with_the_job_only_if_its_hook_ran_inside_it(each_site, flags, survivors):
    each_site.hooks(Prolog="linger prolog & seen prolog", Epilog="linger epilog & seen epilog")
    each_site.configure(PrologFlags=flags)
    job = each_site.start_job("mark task; await gate")
    each_site.process("task")
    assert each_site.process("prolog").alive
    each_site.open_gate("gate")
    assert (job.wait().status, each_site.survivors()) == (0, survivors)


@pytest.mark.parametrize(("hook", "status"), [("Prolog", 125), ("Epilog", 0)])
def test_under_run_in_job_a_failure_still_drains(site, hook, status):
    site.hooks(**{hook: "exit 1"})
    site.configure(PrologFlags="RunInJob")
    assert (site.run().status, site.node()["state"]) == (status, "DRAIN")


def test_without_serial_the_prologs_of_two_jobs_overlap(site):
    site.hooks(Prolog="mark $CRANE_JOB_NAME; seen a; seen b")
    jobs = [site.start_job("true", "-J", name) for name in "ab"]
    assert [job.wait().status for job in jobs] == [0, 0]


def test_serial_runs_one_prolog_or_epilog_at_a_time_but_tasks_together(site):
    body = "note in; sleep 0.1; note out"
    site.hooks(Prolog=body, Epilog=body)
    site.configure(PrologFlags="Serial")
    jobs = [site.start_job(f"mark {name}; seen a; seen b; seen c; seen d") for name in "abcd"]
    assert [job.wait().status for job in jobs] == [0] * 4
    assert site.notes == ["in", "out"] * 8


@pytest.fixture
def queue(site):
    """Two jobs under Serial: the first is in its Prolog, and the second has come to its own."""
    site.hooks(
        CranectldProlog="note allocated",
        Prolog="[ $CRANE_JOB_NAME = second ] || {\nmark hook; await gate; }",
        Epilog="note $CRANE_JOB_NAME $CRANE_PROLOG_RAN",
    )
    site.configure(PrologFlags="Serial")
    first = site.start_job("true", "-J", "first")
    site.process("hook")
    site.configure(PrologTimeout=1)
    second = site.start_job("true", "-J", "second")
    site.wait_for_note("allocated", times=2)
    return first, second


def test_waiting_for_a_turn_is_outside_the_timeout(site, queue):
    site.run("sleep 1.2", "-C", site.write("none.yaml", ""))
    site.open_gate("gate")
    assert [job.wait().status for job in queue] == [0, 0]


def test_a_job_cancelled_while_it_waits_its_turn_runs_its_epilog_and_no_prolog(site, queue):
    queue[1].signal(signal.SIGTERM)
    until(lambda: site.call("node").status == 0)
    site.open_gate("gate")
    assert [job.wait().status for job in queue] == [0, 143]
    assert sorted(site.notes[2:]) == ["first 1", "second 0"]


def test_a_killed_job_gives_up_its_turn(site, queue):
    queue[0].kill()
    assert queue[1].wait().status == 0
    site.call("recover")
    assert sorted(site.notes[2:]) == ["first 1", "second 1"]


def test_a_prologs_daemon_does_not_keep_the_turn(site):
    site.hooks(Prolog="linger daemon$CRANE_JOB_NAME & seen daemon$CRANE_JOB_NAME", Epilog="true")
    site.configure(PrologFlags="Serial")
    assert [site.run("true", "-J", name).status for name in "12"] == [0, 0]
    assert site.survivors() == ["daemon1", "daemon2"]
