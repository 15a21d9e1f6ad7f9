"""`--trial`: the job is played in full, any hook's failure is an exit status, and nothing is kept."""

import socket

import pytest

from .test_run_rules import HOOKS, SECOND_TIME_LUCKY


def kept(site):
    return site.node()["state"], site.show("--list"), site.call("metrics").stdout


@pytest.mark.parametrize("hook", HOOKS)
def test_any_hook_that_fails_fails_the_trial_and_leaves_no_trace(site, hook):
    before = kept(site)
    site.hooks(**{hook: "mkdri /scratch"})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as syslog:
        syslog.bind(path := str(site.directory / "log"))
        done = site.run("true", "--trial", env={"CSUPERVISOR_SYSLOG": path})
        with pytest.raises(BlockingIOError):
            syslog.recv(1)
    assert (done.status, done.said("mkdri"), done.said("node drained"), kept(site)) == (
        125,
        True,
        False,
        before,
    )
    assert done.said("would be drained") == (hook in ("Prolog", "Epilog"))


def test_with_sound_hooks_the_status_is_the_commands(site):
    site.hooks(**{hook: f"note {hook}" for hook in HOOKS})
    before = kept(site)
    assert (site.run("exit 3", "--trial").status, site.notes, kept(site)) == (3, HOOKS, before)


def test_a_hook_that_only_warns_fails_it_and_a_retry_that_succeeds_does_not(site):
    site.hooks(Prolog=f"#CHOOK --retries 1\n{SECOND_TIME_LUCKY}")
    assert site.run("true", "--trial").status == 0
    site.hooks(Prolog="#CHOOK --on-failure warn\nexit 1")
    assert site.run("exit 3", "--trial").status == 125


def test_it_plays_on_a_drained_node_and_leaves_that_drained(site):
    site.call("node", "drain", "--reason", "fans")
    assert (site.run("note task", "--trial").status, site.notes, site.node()["reason"]) == (
        0,
        ["task"],
        "fans",
    )


def test_the_steps_of_an_allocation_are_part_of_its_trial(site):
    site.hooks(TaskEpilog="#CHOOK --on-failure drain\nexit 1")
    before = kept(site)
    assert (site.alloc("csupervisor run -- true", "--trial").status, kept(site)) == (125, before)


def test_a_step_cannot_make_a_trial_of_a_real_job(site):
    done = site.alloc("csupervisor run --trial -- true")
    assert (done.status, done.said("--trial differs", "give it to alloc")) == (125, True)


def killed(site, *flags):
    site.hooks(Epilog="note Epilog; exit 1")
    job = site.start_job("linger task", *flags)
    site.process("task")
    job.kill()


def test_a_killed_trials_epilog_runs_and_still_drains_nothing(site):
    before = kept(site)
    killed(site, "--trial")
    assert (site.call("recover").status, site.notes, site.survivors(), kept(site)) == (
        0,
        ["Epilog"],
        [],
        before,
    )


def test_a_trial_leaves_a_real_jobs_epilog_to_a_real_recovery(site):
    killed(site)
    site.configure(Epilog="")
    assert (site.run("true", "--trial").status, site.notes) == (0, [])
    assert (site.call("recover").status, site.notes, site.node()["state"]) == (0, ["Epilog"], "DRAIN")
