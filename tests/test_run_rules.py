"""`--retries`, `--undoes` and the two kinds of requeue, as `run` plays them."""

import signal

import pytest

from .harness import until

HOOKS = ["CrunProlog", "CranectldProlog", "Prolog", "TaskProlog"]
HOOKS += ["TaskEpilog", "CrunEpilog", "Epilog", "CranectldEpilog"]
SECOND_TIME_LUCKY = 'note run; [ -e "$site/tried" ] || { touch "$site/tried"; echo export LOST=1; exit 7; }'


def runs(site):
    return [(hook["verdict"], hook["effect"]) for hook in site.show()["hooks"]]


@pytest.mark.parametrize("hook", HOOKS)
def test_a_script_that_succeeds_at_a_retry_costs_nothing(site, hook):
    site.hooks(**{hook: f"#CHOOK --retries 3 --on-failure drain\n{SECOND_TIME_LUCKY}"})
    done = site.run("echo ${LOST:-kept}")
    assert (done.status, done.stdout, site.notes, site.node()["state"]) == (0, "kept\n", ["run"] * 2, "IDLE")
    assert runs(site) == [("exited 7", "it runs again"), ("ok", "")]


def test_the_effect_comes_once_after_the_last_retry_and_the_pauses_grow(site):
    site.hooks(Prolog='#CHOOK --retries 2\nnote $EPOCHREALTIME; echo "try $(wc -l <$site/notes)" >&2; exit 1')
    assert site.run("echo ran")[:2] == (125, "")
    assert [effect for _, effect in runs(site)] == ["it runs again"] * 2 + ["job failed, node drained"]
    (reason,) = site.node()["reasons"]
    first, second, third = map(float, site.notes)
    assert (reason.endswith("try 3"), second - first >= 0.5, third - second >= 1) == (True, True, True)


def test_a_timeout_is_retried_with_a_whole_new_timeout(site):
    site.hooks(
        Epilog='#CHOOK --retries 1 --timeout 2\n[ -e "$site/tried" ] || { touch "$site/tried"; linger first; }'
    )
    assert (site.run().status, site.survivors(), site.node()["state"]) == (0, [], "IDLE")
    assert runs(site) == [("timed out after 2 s", "it runs again"), ("ok", "")]


def test_a_cancel_ends_a_prologs_retries_and_drains_nothing(site):
    site.hooks(Prolog="#CHOOK --retries 100\nexit 1", Epilog="note Epilog")
    job = site.start_job("note task")
    until(lambda: "it runs again" in job.stderr, "a failed run")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, site.notes, site.node()["state"]) == (143, ["Epilog"], "IDLE")


def test_a_cancel_does_not_end_an_epilogs_retries(site):
    site.hooks(Epilog="#CHOOK --retries 2\nnote run; exit 1")
    job = site.start_job()
    site.wait_for_note("run")
    job.signal(signal.SIGTERM)
    assert (job.wait().status, site.notes, site.node()["state"]) == (0, ["run"] * 3, "DRAIN")


def test_a_users_script_gets_no_retry_and_no_requeue(site):
    script = site.script("#CHOOK --retries 5 --on-failure drain,requeue\nnote run; exit 1")
    done = site.run("true", "--task-prolog", script)
    assert (site.notes, site.show()["crane_exit_code"], site.node()["state"]) == (["run"], 329, "IDLE")
    assert done.said("--retries", "ignored") and done.said("requeue", "ignored")


@pytest.mark.parametrize("command", ["run", "alloc"])
@pytest.mark.parametrize(("rule", "state"), [("drain,requeue", "DRAIN"), ("requeue", "IDLE")])
def test_with_no_queue_a_requeue_fails_the_job_with_the_code_for_one(site, command, rule, state):
    site.configure(PrologFlags="RunInJob")
    site.hooks(Prolog=f"#CHOOK --on-failure {rule}\necho no licence >&2; exit 1", Epilog="note Epilog")
    done = site.run("note task", command=command)
    assert (done.status, site.notes, site.node()["state"]) == (125, ["Epilog"], state)
    assert (site.show()["crane_exit_code"], "no licence" in site.show()["reason"]) == (328, True)
    assert done.said("back to the queue")


@pytest.mark.parametrize(("rule", "state"), [("drain,requeue", "DRAIN"), ("requeue", "IDLE")])
def test_an_epilog_never_requeues(site, rule, state):
    site.hooks(Epilog=f"#CHOOK --on-failure {rule}\nexit 1")
    site.run()
    assert (site.show()["crane_exit_code"] != 328, site.node()["state"]) == (True, state)


@pytest.fixture
def pairs(site):
    """Three Prologs, each with an Epilog that undoes it."""
    site.configure(Prolog="csupervisor-prolog", Epilog="csupervisor-epilog")
    for name in "abc":
        site.script("true", f"prolog.d/{name}.sh")
        site.script(f"#CHOOK --undoes {name}.sh\nnote {name}", f"epilog.d/{name}-undo.sh")


@pytest.mark.parametrize(
    ("second", "undone"),
    [("#!/bin/sh\n", "cba"), ("#!/bin/sh\nexit 1\n", "cb"), ("#!/no/such/shell\n", "c")],
    ids=["all succeed", "the second fails", "the second cannot start"],
)
def test_an_epilog_undoes_only_a_prolog_that_was_started(site, pairs, second, undone):
    site.write("prolog.d/b.sh", second, 0o755)
    done = site.run()
    assert "".join(site.notes) == undone
    assert done.said("a-undo.sh", "passed over", "a.sh was not started") == ("a" not in undone)


def test_a_pair_that_is_added_under_a_job_spares_that_job(site, pairs):
    job = site.start_job("mark task; await gate")
    site.process("task")
    site.script('#CHOOK --undoes new.sh\nrmdir "$site/made" && note new', "epilog.d/new.sh")
    site.script('mkdir "$site/made"', "prolog.d/new.sh")
    site.open_gate("gate")
    assert (job.wait().status, "new" in site.notes, site.node()["state"]) == (0, False, "IDLE")
    assert (site.run().status, "new" in site.notes, site.node()["state"]) == (0, True, "IDLE")


def test_a_prolog_that_is_removed_under_a_job_is_still_undone(site, pairs):
    assert (site.run('rm "$site"/prolog.d/*').status, "".join(site.notes)) == (0, "cba")


def test_recovery_undoes_only_the_prologs_that_were_started(site, pairs):
    site.script("linger prolog", "prolog.d/b.sh")
    site.script("note rebooted=$CRANE_NODE_REBOOTED", "epilog.d/0.sh")
    job = site.start_job()
    site.process("prolog")
    job.kill()
    assert (site.call("recover").status, site.notes) == (0, ["c", "b", "rebooted=0"])
    assert list(site.state.glob("owed/*")) == []
