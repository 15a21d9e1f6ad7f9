"""What the next command does after a `run` or `alloc` was killed."""

import json
import os
import shutil
from pathlib import Path

import pytest

from .harness import until

PROLOGS = ["CrunProlog", "CranectldProlog", "Prolog", "TaskProlog"]
EPILOGS = ["TaskEpilog", "CrunEpilog", "Epilog", "CranectldEpilog"]
STUCK = '[ -e "$site/killed" ] || { (linger orphan &); seen orphan; linger stage; }'
GOLDEN = Path(__file__).with_name("state-format-1")


def kill(site, job):
    site.process("stage")
    job.kill()
    site.open_gate("killed")
    site.write("notes", "")


def killed_job(site, *flags, **options):
    kill(site, site.start_job(STUCK, *flags, **options))


@pytest.mark.parametrize(
    ("stage", "owed"),
    [
        ("CrunProlog", []),
        ("CranectldProlog", EPILOGS[1:]),
        ("Prolog", EPILOGS[1:]),
        ("TaskProlog", EPILOGS),
        ("task", EPILOGS),
        *((hook, EPILOGS[index:]) for index, hook in enumerate(EPILOGS)),
    ],
)
def test_recovery_ends_what_is_left_and_runs_what_is_owed_once(each_site, stage, owed):
    bodies = {name: f"{STUCK if name == stage else ''}\nnote {name}" for name in [*PROLOGS, "task", *EPILOGS]}
    task = bodies.pop("task")
    each_site.hooks(**bodies)
    kill(each_site, each_site.start_job(task))
    assert each_site.call("recover").status == 0
    assert (each_site.notes, each_site.survivors()) == (owed, [])
    assert each_site.show()["status"] == "Failed"
    assert list((each_site.state / "owed").iterdir()) == []


def test_a_second_recovery_finds_nothing(site):
    site.hooks(Epilog="note Epilog")
    killed_job(site)
    assert site.call("recover").said("recovering job", site.show()["job_id"])
    done = site.call("recover")
    assert (done.status, site.notes, site.node()["state"]) == (0, ["Epilog"], "IDLE")
    assert done.said("nothing to recover")


@pytest.mark.parametrize("command", ["run", "alloc"])
def test_the_next_job_first_runs_the_epilogs_as_they_were_configured(site, command):
    site.hooks(Epilog="note old $CRANE_JOB_NAME")
    killed_job(site, "-J", "lost")
    site.configure(Epilog=site.script("note new"))
    assert site.run("note task", command=command).status == 0
    assert (site.notes, site.survivors()) == (["old lost", "task", "new"], [])


def test_a_recovered_epilog_that_fails_drains_the_node_before_the_next_job(site):
    site.hooks(Epilog="exit 1")
    killed_job(site)
    assert (site.run("note task").status, site.notes, site.node()["state"]) == (125, [], "DRAIN")


def test_a_drained_node_still_recovers(site):
    site.hooks(Epilog="note Epilog")
    killed_job(site)
    site.call("node", "drain", "--reason", "x")
    assert (site.run().status, site.notes, site.survivors()) == (125, ["Epilog"], [])


def test_recovered_epilogs_get_their_own_jobs_environment_and_directory(site):
    site.hooks(
        Prolog="true",
        TaskProlog="echo export SCRATCH=s$CRANE_PROCID",
        TaskEpilog="note $SCRATCH $OWN $(pwd -P) ${CRANE_TASK_EXIT_CODE-unknown}",
        Epilog="note ran $CRANE_PROLOG_RAN ${CRANE_JOB_EXIT_CODE-unknown} ${OWN-clean}",
    )
    task = "((CRANE_PROCID)) && linger other; seen other; linger stage"
    kill(site, site.start_job(task, "-n2", "-D", "/usr", env={"OWN": "theirs"}))
    site.call("recover", env={"OWN": "ours"})
    assert sorted(site.notes) == ["ran 1 unknown clean", "s0 theirs /usr unknown", "s1 theirs /usr unknown"]


@pytest.mark.parametrize(("flags", "survivors"), [("", ["daemon"]), ("Contain", [])])
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_finished_prologs_daemon_is_ended_only_if_it_is_the_jobs(each_site, flags, survivors):
    each_site.hooks(Prolog="linger daemon & seen daemon")
    each_site.configure(PrologFlags=flags)
    killed_job(each_site)
    each_site.call("recover")
    assert each_site.survivors() == survivors


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_killed_allocation_is_recovered_with_its_steps(each_site):
    each_site.hooks(**{hook: f"note {hook}" for hook in EPILOGS})
    command = f"(linger helper &); csupervisor run -- {each_site.script(STUCK)} & linger command"
    kill(each_site, each_site.start_job(command, command="alloc"))
    each_site.call("recover")
    assert (each_site.notes, each_site.survivors()) == (EPILOGS, [])


def test_a_killed_recovery_is_recovered(each_site):
    once = '[ -e "$site/again" ] || { (linger helper &); seen helper; linger epilog; }'
    each_site.hooks(TaskEpilog="note TaskEpilog", Epilog=f"{once}; note Epilog")
    killed_job(each_site)
    first = each_site.start("recover")
    each_site.process("epilog")
    first.kill()
    each_site.open_gate("again")
    assert each_site.call("recover").status == 0
    assert (each_site.notes, each_site.survivors()) == (["TaskEpilog", "Epilog"], [])


def test_recoveries_at_the_same_moment_run_an_epilog_once(site):
    site.hooks(Epilog="note Epilog; sleep 0.3")
    killed_job(site)
    assert [started.wait().status for started in [site.start("recover") for _ in range(4)]] == [0] * 4
    assert site.notes == ["Epilog"]


def test_recovery_harms_no_job_that_is_starting_running_or_ending(each_site):
    each_site.hooks(Prolog="true", Epilog="note $CRANE_JOB_NAME")
    held = each_site.start_job("mark task; await gate", "-J", "held")
    each_site.process("task")
    jobs = [each_site.start_job("sleep 0.1", "-J", number) for number in range(10)]
    until(lambda: each_site.call("recover").said("nothing to recover") and not any(j.running for j in jobs))
    each_site.open_gate("gate")
    assert [(done.status, done.messages) for done in (job.wait() for job in [*jobs, held])] == [(0, [])] * 11
    assert sorted(each_site.notes) == [*"0123456789", "held"]


@pytest.mark.parametrize(
    ("content", "named"), [('{"format": 1, "scr', "damaged"), ('{"format": 99}', "newer")]
)
@pytest.mark.parametrize(("key", "ran"), [("job", []), ("Epilog", ["CranectldEpilog"])])
def test_an_unreadable_ledger_is_named_and_kept_and_settled_once_mended(site, key, ran, content, named):
    site.hooks(Epilog="note Epilog", CranectldEpilog="note CranectldEpilog")
    killed_job(site)
    (path,) = site.state.glob(f"owed/*.{key}.json")
    whole = path.read_text()
    path.write_text(content)
    done = site.call("recover")
    kept, notes = path.read_text(), site.notes
    path.write_text(whole)
    assert site.call("recover").status == 0
    assert (done.status, kept, notes) == (1, content, ran)
    assert done.said(path, named)
    assert (sorted(site.notes), site.survivors()) == (["CranectldEpilog", "Epilog"], [])


def test_a_damaged_record_is_kept_and_costs_no_epilog(site):
    site.hooks(Epilog="note Epilog")
    killed_job(site)
    (path,) = site.state.glob("jobs/*.json")
    path.write_text("{")
    assert site.run("note task").said(path, "damaged")
    assert (site.notes, path.read_text()) == (["Epilog", "task", "Epilog"], "{")


def test_a_state_directory_of_format_1_still_opens(site):
    """The copy is of a drained node, with one job that ended and one that was killed in its task."""
    shutil.copytree(GOLDEN, site.state)
    ours = {"@SITE@": str(site.directory), '"@UID@"': str(os.geteuid()), '"@GID@"': str(os.getegid())}
    ours['"@GROUPS@"'] = json.dumps(os.getgroups())
    for path in [site.state, *site.state.rglob("*")]:
        path.chmod(0o700)
        for placeholder, value in ours.items() if path.is_file() else ():
            path.write_text(path.read_text().replace(placeholder, value))
    site.script("note ${CRANE_SCRIPT_CONTEXT-CrunEpilog} $CRANE_JOB_ID $SCRATCH", "epilog.sh")

    assert (site.node()["state"], site.node()["reason"]) == ("DRAIN", "new disk")
    ended = site.show(41)
    assert (ended["status"], ended["exit_code"], ended["hooks"][0]["verdict"]) == ("Failed", 3, "ok")
    assert site.call("recover").status == 0
    assert site.notes == ["TaskEpilog 42 /scratch", "CrunEpilog", "Epilog 42", "CranectldEpilog 42"]
    assert site.show(42)["status"] == "Failed"
