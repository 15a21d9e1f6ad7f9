"""INT, TERM and HUP at each stage of a job, and the time limit."""

import os
import signal

import pytest

from .harness import until

EPILOGS = ["TaskEpilog", "CrunEpilog", "Epilog", "CranectldEpilog"]
PROLOGS = ["CrunProlog", "CranectldProlog", "Prolog", "TaskProlog"]
SAVING = "trap 'sleep 0.3; note saved; exit 0' TERM; mark task; while :; do sleep 0.05; done"


def note_all(site):
    site.hooks(**{hook: f"note {hook}" for hook in PROLOGS + EPILOGS})


@pytest.mark.parametrize(
    ("hook", "ran"),
    [
        ("CrunProlog", []),
        ("CranectldProlog", PROLOGS[:1] + EPILOGS[1:]),
        ("Prolog", PROLOGS[:2] + EPILOGS[1:]),
        ("TaskProlog", PROLOGS[:3] + EPILOGS),
    ],
)
def test_a_cancel_stops_a_prolog_runs_the_epilogs_and_never_drains(each_site, hook, ran):
    note_all(each_site)
    each_site.hooks(**{hook: "#CHOOK --on-failure drain\n(linger orphan &); seen orphan; linger hook"})
    job = each_site.start_job("note task")
    each_site.process("hook")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, each_site.notes, each_site.survivors()) == (143, ran, [])
    assert each_site.node()["state"] == "IDLE"


@pytest.mark.parametrize("words", ["run", "alloc", "alloc -- csupervisor run"])
def test_usr1_and_usr2_reach_the_users_program_and_end_nothing(site, words):
    site.hooks(Epilog="note Epilog")
    program = site.script("trap 'note USR1' USR1; trap 'note USR2' USR2; mark task; await gate")
    job = site.start(*words.split(), "--", program)
    site.process("task")
    for name in ("USR1", "USR2"):
        job.signal(getattr(signal, f"SIG{name}"))
        site.wait_for_note(name)
    site.open_gate("gate")
    assert (job.wait().status, site.notes) == (0, ["USR1", "USR2", "Epilog"])


def test_usr1_before_there_is_a_task_is_dropped(site):
    site.hooks(Prolog="mark hook; await gate")
    job = site.start_job("note task")
    site.process("hook")
    job.signal(signal.SIGUSR1)
    site.open_gate("gate")
    assert (job.wait().status, site.notes) == (0, ["task"])


def test_no_task_starts_after_a_cancelled_prolog_that_only_warns_and_exits_0(site):
    site.hooks(Prolog="#CHOOK --on-failure warn\ntrap 'exit 0' TERM; mark hook; sleep 200 & wait")
    job = site.start_job("note task")
    site.process("hook")
    job.signal(signal.SIGINT)
    assert (job.wait().status, site.notes) == (130, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_cancel_ends_every_process_of_the_task(each_site, number):
    note_all(each_site)
    job = each_site.start_job(f"setsid {each_site.script('linger away')} & seen away; linger task")
    each_site.process("task")
    job.signal(number)
    assert (job.wait().status, each_site.survivors()) == (128 + number, [])
    assert each_site.notes == PROLOGS + EPILOGS
    assert each_site.show()["status"] == "Cancelled"


def test_the_grace_is_for_the_program_and_not_only_for_the_shell_that_started_it(each_site):
    job = each_site.start_job(f"{each_site.script(SAVING)}; note too far")
    each_site.process("task")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, each_site.notes) == (143, ["saved"])


def test_a_task_that_ignores_the_cancel_is_killed_after_the_grace(site):
    job = site.start_job("trap '' TERM; linger task")
    site.process("task")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, site.survivors()) == (143, [])


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_task_that_forks_as_it_is_killed_leaves_nothing(each_site):
    hop = each_site.script('trap "" TERM; mark hop$1; (($1 < 100)) && ("$0" $(($1 + 1)) &); exec sleep 200')
    job = each_site.start_job(f"{hop} 0 & wait")
    each_site.process("hop5")
    until(lambda: job.signal(signal.SIGTERM) or not job.running)
    assert each_site.survivors() == []


def test_the_first_cause_wins_and_repeated_cancels_run_each_epilog_once(site):
    note_all(site)
    site.hooks(Epilog="note Epilog; await gate")
    job = site.start_job("trap 'note asked' TERM; mark task; await leave")
    site.process("task")
    job.signal(signal.SIGINT)
    site.wait_for_note("asked")
    job.signal(signal.SIGTERM)
    site.open_gate("leave")
    site.wait_for_note("Epilog")
    job.signal(signal.SIGHUP)
    site.open_gate("gate")
    assert (job.wait().status, site.notes) == (130, [*PROLOGS, "asked", *EPILOGS])


@pytest.mark.parametrize("hook", EPILOGS)
def test_a_cancel_never_cuts_an_epilog_short(site, hook):
    note_all(site)
    site.hooks(**{hook: f"mark hook; await gate; sleep 0.1; note {hook}"})
    job = site.start_job()
    site.process("hook")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        os.killpg(job.pid, number)
    site.open_gate("gate")
    assert job.wait().messages == []
    assert site.notes == PROLOGS + EPILOGS


def test_a_cancel_while_a_wide_step_starts_leaves_nothing(each_site):
    each_site.hooks(TaskProlog="note prolog", Epilog="note epilog")
    job = each_site.start_job("linger task$CRANE_PROCID", "-n", 40)
    each_site.wait_for_note("prolog")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, each_site.survivors(), each_site.notes.count("epilog")) == (143, [], 1)


def test_the_time_limit_is_124_however_the_task_exits(each_site):
    each_site.hooks(Epilog="note $CRANE_JOB_EXIT_CODE")
    assert each_site.run(SAVING, "-t", "0:0:4").status == 124
    assert each_site.notes == ["saved", "124"]
    assert each_site.show()["status"] == "ExceedTimeLimit"


def test_the_time_limit_stops_a_task_prolog(site):
    site.hooks(TaskProlog="linger hook", TaskEpilog="note epilog")
    assert (site.run("note task", "-t", "0:0:1").status, site.notes) == (124, ["epilog"])


def test_a_task_that_ended_in_time_is_not_blamed_for_its_epilog(site):
    site.hooks(TaskEpilog="sleep 4.1; note epilog")
    assert (site.call("run", "-t", "0:0:4", "--", "true").status, site.notes) == (0, ["epilog"])
