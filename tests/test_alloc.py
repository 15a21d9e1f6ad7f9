"""`alloc`, and the steps that its command starts."""

import signal

import pytest

from .harness import until

SAVING = "trap 'sleep 0.5; note saved; exit 0' TERM; mark task; while :; do sleep 0.05; done"


def step(site, body, *flags):
    return f"csupervisor run {' '.join(map(str, flags))} -- {site.script(body)}"


def note_job_hooks(site):
    hooks = ["CranectldProlog", "Prolog", "CranectldEpilog"]
    site.hooks(**{hook: f"note {hook}" for hook in hooks}, Epilog="note Epilog $CRANE_PROLOG_RAN")


def test_with_no_step_there_is_no_prolog_but_the_epilog_runs(site):
    note_job_hooks(site)
    site.hooks(TaskProlog="note TaskProlog", CrunProlog="note CrunProlog")
    assert site.alloc("note command; exit 6").status == 6
    assert site.notes == ["CranectldProlog", "command", "Epilog 0", "CranectldEpilog"]


@pytest.mark.parametrize("flag", ["Contain", "RunInJob"])
def test_with_contain_the_prolog_runs_at_allocation_and_only_then(site, flag):
    note_job_hooks(site)
    site.configure(PrologFlags=flag)
    assert site.alloc(f"note command; {step(site, 'note task')}").status == 0
    assert site.notes == ["CranectldProlog", "Prolog", "command", "task", "Epilog 1", "CranectldEpilog"]


def test_steps_share_the_job_and_each_has_its_own_id_hooks_streams_and_status(each_site):
    each_site.hooks(**{hook: f"note {hook}" for hook in ["CrunProlog", "Prolog", "TaskEpilog", "CrunEpilog"]})
    task = "echo $CRANE_JOB_ID.$CRANE_STEP_ID $(cat) $OWN $(pwd -P); exit $CRANE_STEP_ID"
    command = f"cd /usr; for n in a b; do echo in | OWN=$n {step(each_site, task)}; echo $?; done; echo $CRANE_JOB_ID"
    done = each_site.alloc(command)
    job = each_site.show()["job_id"]
    assert done.stdout.splitlines() == [f"{job}.1 in a /usr", "1", f"{job}.2 in b /usr", "2", str(job)]
    first, second = (
        ["CrunProlog", "Prolog", "TaskEpilog", "CrunEpilog"],
        ["CrunProlog", "TaskEpilog", "CrunEpilog"],
    )
    assert (done.status, each_site.notes) == (0, first + second)


def test_two_steps_at_once_wait_for_one_prolog(site):
    site.hooks(CrunProlog="note asked", Prolog="await gate; sleep 0.2; note Prolog")
    job = site.start_job(f"{step(site, 'note task')} & {step(site, 'note task')}; wait", command="alloc")
    site.wait_for_note("asked", times=2)
    site.open_gate("gate")
    assert (job.wait().status, site.notes) == (0, ["asked", "asked", "Prolog", "task", "task"])


def test_after_a_failed_prolog_no_step_starts_and_the_job_has_failed(site):
    site.hooks(Prolog="note Prolog; exit 1", Epilog="note Epilog")
    done = site.alloc(f"for n in 1 2; do {step(site, 'note task')}; note $?; done")
    assert (done.status, site.notes) == (125, ["Prolog", "125", "125", "Epilog"])
    assert site.node()["state"] == "DRAIN"


@pytest.mark.parametrize("hook", ["CranectldProlog", "Prolog"])
def test_the_command_does_not_start_if_the_allocation_fails(site, hook):
    site.hooks(**{hook: "exit 1"}, Epilog="note Epilog")
    site.configure(PrologFlags="Contain")
    assert (site.alloc("note command").status, site.notes) == (125, ["Epilog"])


def test_a_failed_crun_prolog_costs_only_its_own_step_and_is_told_to_its_caller(site):
    refused = step(site, "note first", "--prolog", site.script("exit 4"))
    done = site.alloc(f"{refused} 2>err; note $?; {step(site, 'note second')}")
    assert (done.status, site.notes) == (0, ["125", "second"])
    assert "exited 4" in (site.directory / "err").read_text()


def test_a_command_that_cannot_start_has_a_shells_status(site):
    site.hooks(Epilog="note Epilog")
    done = site.call("alloc", "--", "no-such-command")
    assert (done.status, site.notes) == (127, ["Epilog"])
    assert done.said("no-such-command")


def test_a_step_inherits_the_number_of_tasks_unless_it_says(site):
    site.alloc(f"{step(site, 'note all')}; {step(site, 'note one', '-n1')}", "-n2")
    assert site.notes == ["all", "all", "one"]


@pytest.mark.parametrize("flag", ["-A other", "--job-id 5", "-C /etc/other.yaml", "--state-dir /other"])
def test_a_step_cannot_change_what_belongs_to_the_job(site, flag):
    done = site.alloc(step(site, "note task", flag))
    assert (done.status, site.notes) == (125, [])
    assert done.said(flag.split()[1], "alloc")


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_steps_limit_that_cannot_be_enforced_is_an_error(tree_site):
    done = tree_site.alloc(step(tree_site, "note task", "--mem 100M"))
    assert (done.status, tree_site.notes) == (125, [])
    assert done.said("cannot be enforced")


def test_a_task_can_start_a_step(site):
    site.alloc(step(site, step(site, "note $CRANE_STEP_ID")))
    assert site.notes == ["2"]


def test_a_drain_lets_a_held_job_go_on(site):
    assert site.alloc(f"csupervisor node drain --reason later; {step(site, 'note task')}").status == 0
    assert site.notes == ["task"]


@pytest.mark.kernel
@pytest.mark.lengthy
def test_steps_that_outlast_the_command_are_ended_before_the_epilog(each_site):
    each_site.hooks(TaskEpilog="note TaskEpilog", CrunEpilog="note CrunEpilog", Epilog="note Epilog")
    done = each_site.alloc(f"{step(each_site, 'linger task')} & seen task")
    assert (done.status, each_site.notes) == (0, ["TaskEpilog", "CrunEpilog", "Epilog"])
    assert each_site.survivors() == []


def test_the_end_of_a_step_spares_another_steps_orphan_that_has_reset_its_limits(each_site):
    keeper = step(each_site, "seen short; ulimit -S -x hard; (linger orphan &); mark orphaned; await gate")
    short = step(each_site, "mark short; seen orphan; seen orphaned")
    job = each_site.start_job(f"{keeper} & {short}; note ended; wait", command="alloc")
    each_site.wait_for_note("ended")
    spared = each_site.process("orphan").alive
    each_site.open_gate("gate")
    assert (job.wait().status, spared, each_site.survivors()) == (0, True, [])


def test_a_prolog_that_outlasts_the_command_is_stopped_before_the_epilog(site):
    site.hooks(
        Prolog="trap 'sleep 0.2; note stopped; exit' TERM; mark hook; sleep 200 & wait", Epilog="note Epilog"
    )
    site.alloc(f"{step(site, 'note task')} & seen hook")
    assert (site.notes, site.node()["state"]) == (["stopped", "Epilog"], "IDLE")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_step_ends_with_its_run_and_the_job_goes_on(each_site, number):
    each_site.hooks(TaskEpilog="note TaskEpilog")
    first = f"{step(each_site, 'linger task')} & seen task; kill -{int(number)} $!; wait $!; echo $?"
    job = each_site.start_job(f"{first}; await gate; {step(each_site, 'note next')}", command="alloc")
    each_site.wait_for_note("TaskEpilog")
    assert each_site.survivors() == []
    each_site.open_gate("gate")
    done = job.wait()
    assert (done.status, done.stdout) == (0, f"{128 + number}\n")
    assert each_site.notes == ["TaskEpilog", "next", "TaskEpilog"]


def test_cancelling_one_step_leaves_the_prolog_to_the_other(site):
    site.hooks(Prolog="mark hook; await gate; note Prolog")
    first = f"{step(site, 'note first')} & seen hook; kill $!; wait $!; note $?"
    site.alloc(f"{first}; touch gate; {step(site, 'note second')}")
    assert site.notes == ["143", "Prolog", "second"]


def test_a_cancel_ends_the_command_and_gives_its_steps_their_grace(each_site):
    each_site.hooks(Epilog="note Epilog")
    job = each_site.start_job(f"{step(each_site, SAVING)} & linger command", command="alloc")
    each_site.process("task")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, each_site.notes, each_site.survivors()) == (143, ["saved", "Epilog"], [])


def test_the_time_limit_ends_the_command(site):
    site.hooks(Epilog="note $CRANE_JOB_EXIT_CODE")
    assert site.alloc("linger command", "-t", "0:0:1").status == 124
    assert (site.notes, site.survivors()) == (["124"], [])


def test_a_steps_own_time_limit_ends_only_that_step(site):
    done = site.alloc(f"{step(site, 'linger task', '-t 0:0:1')}; note $?")
    assert (done.status, site.notes) == (0, ["124"])


def test_a_run_after_the_allocation_has_ended_says_so(site):
    site.alloc("keep command")
    done = site.run("note task", env=site.environment("command"))
    assert (done.status, site.notes) == (125, [])
    assert done.said("allocation has ended")


def test_a_step_holds_no_other_steps_pipe_open(site):
    long = step(site, "mark long; await gate")
    short = step(site, "mark short; seen long")
    job = site.start_job(f"(seen short; {long}) & {short} | cat; note closed; wait", command="alloc")
    until(lambda: site.notes == ["closed"])
    site.open_gate("gate")
    assert job.wait().status == 0
