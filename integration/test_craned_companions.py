"""`csupervisor-prolog` and `csupervisor-epilog`, as craned runs them without RunInJob."""

import os
import shutil
import signal
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from .mishaps import mounted
from .standins import CSUPERVISOR, HOME, PROBE, cgroups, processes, until
from .standins.chains import Chain
from .standins.node import CONFIG, RUN

PROLOG, EPILOG = f"{CSUPERVISOR}-prolog", f"{CSUPERVISOR}-epilog"


def configure(node, prolog="", epilog="", **settings):
    settings = {"Prolog": PROLOG, "Epilog": EPILOG} | settings
    with CONFIG.open("a") as config:
        config.write(
            "JobLifecycleHook:\n" + "".join(f"  {key}: {value}\n" for key, value in settings.items())
        )
    for name, body in (("Prolog", prolog), ("Epilog", epilog)):
        rules, _, body = body.rpartition("\n")
        node.script(f"{name.lower()}.d/50", f"{rules}\n{PROBE} {name}\n{body}\nexit")


def finish(node, job):
    assert Chain.epilog(job, EPILOG).succeeded()
    job.end()
    assert node.leftovers() == []


@pytest.mark.kernel
def test_the_scripts_run_when_craned_calls_with_every_variable_rule_and_record(node):
    configure(node, prolog="#CHOOK --directives\necho export TMPDIR=/scratch; echo print hello")
    job = node.job().start()
    assert node.seen.names == []
    assert Chain(job, PROLOG).succeeded() and node.seen.names == ["Prolog"]
    assert Chain(job, PROLOG).succeeded()  # a restarted craned calls again
    assert job.run(job.batch("echo $TMPDIR; exit 3")) == ("Failed", 3)
    assert Path(HOME, "Crane-42.out").read_text() == "hello\n/scratch\n"
    node.script("epilog.d/60-new", f"{PROBE} added\nexit")
    job.extern.shut_down()
    assert (job.extern.finish(), node.seen.names) == (("Completed", 0), ["Prolog"])
    finish(node, job)
    assert (node.seen.names, node.cranectld.calls) == (["Prolog", "added", "Epilog"], [])
    for name in ("Prolog", "Epilog"):
        hook, told = node.seen[name], {"CRANE_JOB_USER": "alice", "CRANE_NODE_OTHER_JOBS": "0"}
        assert hook.env.items() >= (told | {"CRANE_SCRIPT_CONTEXT": name}).items()
        assert (hook.numbers("Uid"), hook.cgroup()) == ({0}, "/csupervisor/hooks")
    epilog = node.seen["Epilog"].env
    assert (epilog["CRANE_PROLOG_RAN"], epilog["CRANE_JOB_EXIT_CODE"]) == ("1", "3")
    assert "/etc/crane/epilog.d/60-new" in node.command("show", 42).stdout


@pytest.mark.parametrize("rule", ["drain", "fail"])
def test_a_failed_prolog_fails_the_step_and_only_we_drain(node, rule):
    configure(node, prolog=f"#CHOOK --on-failure {rule}\necho GPU 3 is lost; exit 1")
    job = node.job().start()
    assert Chain(job, PROLOG).succeeded()
    reason = "Prolog /etc/crane/prolog.d/50 failed for job 42: exited 1: GPU 3 is lost"
    assert node.cranectld.drains == [reason] * (rule == "drain")
    assert job.run(job.batch("echo ran")) == ("Failed", 329)
    assert Path(HOME, "Crane-42.out").read_text() == f"csupervisor: step 42.1: {reason}\n"
    finish(node, job)
    assert node.seen.names == ["Prolog", "Epilog"]


def test_a_failed_prolog_fails_calloc_too(node):
    configure(node, prolog="exit 1")
    job = node.job().start()
    assert Chain(job, PROLOG).succeeded()
    assert job.run(job.calloc()) == ("Failed", 329)


def test_a_cancel_waits_for_the_prolog_whose_failure_still_drains(node):
    configure(node, prolog=f"{(gate := node.gate())}; exit 1")
    job = node.job().start()
    chain = Chain(job, PROLOG)
    gate.reached()
    step = job.start_step(job.batch(f"{PROBE} task\nexit"), wait=False)
    gate.open()
    job.cancel()
    assert (chain.succeeded(), step.finish(), len(node.cranectld.drains)) == (True, ("Cancelled", 0), 1)
    finish(node, job)
    assert node.seen.names == ["Prolog", "Epilog"]


def test_a_job_that_ends_during_its_prolog_frees_craned_and_drains_nothing(node):
    configure(node, prolog=str(gate := node.gate()))
    job = node.job().start()
    chain = Chain(job, PROLOG)
    gate.reached()
    finish(node, job)
    assert (chain.succeeded(), node.seen.names, node.cranectld.calls) == (True, ["Prolog", "Epilog"], [])


def test_a_job_that_arrives_during_an_epilog_waits_for_it(node):
    configure(node, epilog=str(gate := node.gate()))
    first = node.job().start()
    chain = Chain.epilog(first, EPILOG)
    gate.reached()
    second = node.job().start(wait=False)
    until(lambda: second.extern.log.exists() and "waiting for the Epilog" in second.extern.log.read_text())
    assert second.extern.sequence == []
    gate.open()
    assert chain.succeeded()
    until(lambda: second.extern.sequence == ["Running"])


def test_craned_is_kept_waiting_until_the_epilog_has_ended_and_its_drain_is_taken(node):
    configure(node, epilog=f"{(gate := node.gate())}; echo no reset >&2; exit 1")
    job = node.job().start()
    chain = Chain.epilog(job, EPILOG)
    gate.reached()
    assert chain.running and node.seen["Epilog"].env["CRANE_PROLOG_RAN"] == "0"
    gate.open()
    assert chain.succeeded()
    assert node.cranectld.drains == ["Epilog /etc/crane/epilog.d/50 failed for job 42: exited 1: no reset"]


@pytest.mark.parametrize("trap", ["", "trap '' TERM; "], ids=["ends at TERM", "ignores TERM"])
def test_a_hung_epilog_drains_the_node_before_craned_can_release_the_job(node, trap):
    configure(node, epilog=f"{trap}{(gate := node.gate())}", EpilogTimeout=3)
    job = node.job().start()
    assert Chain.epilog(job, EPILOG).succeeded()
    assert node.place_next_job() is None
    assert node.cranectld.drains == ["Epilog /etc/crane/epilog.d/50 failed for job 42: timed out after 3 s"]
    gate.open()
    job.end()
    assert (node.leftovers(), len(node.cranectld.drains)) == ([], 1)


@pytest.mark.skipif(not os.path.exists("/usr/bin/systemctl"), reason="needs a systemctl to stand in for")
def test_an_epilog_that_fails_while_systemd_is_stopping_drains_nothing_and_stays_owed(node):
    configure(node, epilog="[ ! -d /run/systemd/system ]")  # as if it had lost a file system
    job = node.job().start()
    with ExitStack() as stack:
        stack.callback(os.rmdir, "/run/systemd/system")
        os.makedirs("/run/systemd/system")
        stopping = node.script("systemctl", "echo stopping; exit 1")
        subprocess.run(["mount", "--bind", stopping, "/usr/bin/systemctl"], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", "/usr/bin/systemctl"], check=True)
        assert Chain.epilog(job, EPILOG).succeeded()
        job.end()
        node.leftovers()
    assert (node.seen.names, node.command("recover").returncode) == (["Epilog"], 0)
    assert (node.seen.names, node.cranectld.calls) == (["Epilog"] * 2, [])


def test_an_epilog_with_time_left_outlasts_craneds_timeout_and_drains_nothing(node):
    configure(node, epilog=f"#CHOOK --timeout 900\n{(gate := node.gate())}", EpilogTimeout=1)
    first = node.job().start()
    assert Chain.epilog(first, EPILOG).succeeded()
    first.end()
    second = node.place_next_job()
    until(lambda: second.extern.log.exists() and "waiting for the Epilog" in second.extern.log.read_text())
    gate.open()
    second.extern.wait_for("Running")
    assert (second.run(second.batch("true")), node.cranectld.calls) == (("Completed", 0), [])


def test_an_extern_step_that_craned_has_no_thread_to_shut_down_still_has_its_epilog(node):
    node.craned.pool = threading.Semaphore(1)
    configure(node, epilog=f"[ $CRANE_JOB_ID = 43 ] || {(gate := node.gate())}")
    first, second = node.job().start(), node.job().start()
    chain = Chain.epilog(first, EPILOG)
    gate.reached()
    second.extern.killed = True
    second.extern.shut_down()
    assert second.extern.finish() == ("Failed", 328)
    second.extern.leftovers.clear()
    gate.open()
    assert chain.succeeded() and Chain.epilog(second, EPILOG).succeeded()
    assert ([seen.env["CRANE_JOB_ID"] for seen in node.seen.all("Epilog")], node.cranectld.calls) == (
        ["42", "43"],
        [],
    )


@pytest.mark.parametrize("warning", ["the config's timeout", "TERM"])
def test_a_prolog_that_outlasts_craneds_timeout_drains_nothing_and_still_holds_the_step(node, warning):
    gate = node.gate()
    configure(node, prolog=f"#CHOOK --timeout 900\n{gate}", PrologTimeout=900 if warning == "TERM" else 1)
    job = node.job().start()
    chain = Chain(job, PROLOG)
    gate.reached()
    if warning == "TERM":
        os.killpg(chain.process.pid, signal.SIGTERM)
    assert chain.succeeded()
    step = job.start_step(job.batch(f"{PROBE} task\nexit"), wait=False)
    assert (step.status(), node.seen.names) == ("Configuring", ["Prolog"])
    gate.open()
    step.wait_for("Starting")
    step.execute()
    assert (step.finish(), node.cranectld.calls) == (("Completed", 0), [])
    finish(node, job)


@pytest.mark.parametrize("ending", ["end", "drop"])
def test_both_hooks_run_even_if_craned_calls_neither(node, ending):
    configure(node)
    job = node.job().start()
    assert job.run(job.batch(f"{PROBE} task\nexit")) == ("Completed", 0)
    getattr(job, ending)()
    node.seen["Epilog"]
    assert (node.leftovers(), node.seen.names) == ([], ["Prolog", "task", "Epilog"])


def test_a_job_whose_short_id_craned_loses_has_each_hook_once_and_no_drain(node):
    configure(node)
    job = node.job().start()
    del job.extern.frame.env["CRANE_JOB_ID"]
    assert Chain(job, PROLOG).succeeded()
    assert job.run(job.batch(f"{PROBE} task\nexit")) == ("Completed", 0)
    assert Chain.epilog(job, EPILOG).succeeded()
    job.end()
    assert node.seen["Epilog"].env["CRANE_JOB_ID"] == "42"
    assert (node.leftovers(), node.seen.names, node.cranectld.calls) == ([], ["Prolog", "task", "Epilog"], [])


def without_id(job):
    del job.extern.frame.env["CRANE_JOB_ID"]
    return job


@pytest.mark.parametrize("is_killed", [False, True])
def test_craned_waits_for_the_epilog_and_the_drain_of_a_job_whose_id_it_has_lost(node, is_killed):
    gate = node.gate()
    configure(node, epilog=f"[ $CRANE_JOB_ID = 43 ] || {{ {gate}; exit 1; }}")
    job, running = without_id(node.job().start()), node.job(43).start()
    if is_killed:
        job.extern.kill_worker()
    else:
        job.extern.shut_down()
    until(lambda: job.extern.exited_at, "the front's end")
    chain = Chain.epilog(job, EPILOG)
    gate.reached()
    processes.wait_until_idle()
    assert chain.running
    gate.open()
    assert chain.succeeded() and len(node.cranectld.drains) == 1
    job.end()
    assert running.run(running.batch("true")) == ("Completed", 0)
    running.extern.shut_down()
    running.extern.finish()
    finish(node, running)
    assert node.seen.names == ["Epilog", "Prolog", "Epilog"]


@pytest.mark.parametrize("second_has_id", [False, True])
def test_a_companion_with_no_id_may_start_another_jobs_epilog_which_still_runs_once(node, second_has_id):
    configure(node)
    first, second = without_id(node.job().start()), node.job(43).start()
    for job in (first, second):
        job.extern.shut_down()
        job.extern.finish()
    assert Chain.epilog(first, EPILOG).succeeded() and node.seen.names == ["Epilog"] * 2
    first.end()
    finish(node, second if second_has_id else without_id(second))
    assert (node.seen.names, node.cranectld.calls) == (["Epilog"] * 2, [])


def test_serial_holds_for_prologs_that_craned_does_not_wait_for(node):
    gate = node.gate()
    configure(node, prolog=str(gate), PrologFlags="Serial")
    jobs = [node.job(number).start() for number in (42, 43)]
    steps = [job.start_step(job.batch("true"), wait=False) for job in jobs]
    gate.reached()
    processes.wait_until_idle()
    assert node.seen.names == ["Prolog"]
    gate.open()
    for step in steps:
        step.wait_for("Starting")
        step.execute()
        assert step.finish() == ("Completed", 0)
    for job in jobs:
        job.extern.shut_down()
        job.extern.finish()
        assert Chain.epilog(job, EPILOG).succeeded()
        job.end()


@pytest.mark.parametrize("victim", ["kill", "kill_worker"])
def test_the_epilog_of_a_killed_supervisor_runs_once_with_its_facts(node, victim):
    configure(node)
    job = node.job().start()
    getattr(job.extern, victim)()
    until(lambda: job.extern.exited_at, "the front's death")
    assert Chain(job, PROLOG).succeeded() and Chain.epilog(job, EPILOG).succeeded()
    assert node.seen["Epilog"].env["CRANE_JOB_USER"] == "alice"
    job.end()
    assert (node.leftovers(), node.seen.names, node.cranectld.calls) == ([], ["Epilog"], [])


def test_an_epilog_whose_worker_is_killed_under_it_is_run_again_at_once(node):
    gate = node.gate()
    configure(node, epilog=str(gate))
    job = node.job().start()
    job.extern.shut_down()
    job.extern.finish()
    chain = Chain.epilog(job, EPILOG)
    gate.reached()
    job.extern.kill_worker()
    gate.reached(2)
    assert chain.running
    gate.open()
    assert chain.succeeded()
    job.end()
    assert (node.leftovers(), node.seen.names, node.cranectld.calls) == ([], ["Epilog", "Epilog"], [])


def test_craned_waits_for_the_epilog_of_a_job_whose_front_and_worker_were_both_killed(node):
    configure(node, epilog=f"{(gate := node.gate())}; exit 1")
    job = node.job().start()
    job.extern.kill_both()
    chain = Chain.epilog(job, EPILOG)
    gate.reached()
    assert chain.running
    gate.open()
    assert chain.succeeded()
    assert node.cranectld.drains == ["Epilog /etc/crane/epilog.d/50 failed for job 42: exited 1"]
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["Epilog"])


def test_craned_is_told_when_a_dead_jobs_epilog_cannot_be_run(node):
    configure(node)
    job = node.job().start()
    job.extern.kill_both()
    (owed,) = Path("/var/lib/csupervisor/owed").glob("*.Epilog.json")
    intact = owed.read_bytes()
    owed.write_text("{")
    assert not Chain.epilog(job, EPILOG).succeeded()
    owed.write_bytes(intact)
    assert (node.command("recover").returncode, node.seen.names) == (0, ["Epilog"])


def test_a_job_that_began_before_the_config_named_them_has_its_scripts_run_all_the_same(node, job):
    configure(node, epilog="exit 1")
    assert Chain(job, PROLOG).succeeded()
    del job.extern.frame.env["CRANE_JOB_ID"]
    assert not Chain.epilog(job, EPILOG).succeeded()
    assert node.seen.names == ["Prolog", "Epilog"]
    assert node.seen["Epilog"].env == dict(job.extern.frame.env) | {
        "HOME": "/root",
        "USER": "root",
        "CRANE_SCRIPT_CONTEXT": "Epilog",
    }


def test_under_runinjob_the_names_stand_for_the_directories_too(node):
    configure(node, PrologFlags="RunInJob")
    job = node.job(prologs=[PROLOG], epilogs=[EPILOG]).start()
    assert node.seen["Prolog"].cgroup() == f"/crane/{job.cgroup}/step_0/system"
    job.end()
    node.seen["Epilog"]
    assert not cgroups.subtree(job.cgroup)


def test_by_hand_a_companion_says_what_it_is_for():
    done = subprocess.run([PROLOG, "--help"], capture_output=True, text=True)
    assert done.returncode == 2 and "csupervisor run" in done.stderr


def test_the_epilog_of_a_dropped_job_does_not_wait_for_a_cgroup_that_craned_could_not_remove(node):
    configure(node)
    job = node.job().start()
    job.extern.socket.unlink()
    job.extern.kill()
    assert node.seen["Epilog"].env["CRANE_JOB_ID"] == "42"
    job.drop()


@pytest.fixture(params=["dash", "bash"])
def any_shell(request):
    with mounted(
        Path("/bin/sh").resolve(), "--bind", shutil.which(request.param) or pytest.skip("not installed")
    ):
        yield


def test_a_companion_that_is_answered_starts_no_interpreter(node, any_shell):
    """These copies have no csupervisor beside them."""
    prolog, epilog = (shutil.copy(path, node.scratch) for path in (PROLOG, EPILOG))
    configure(node)
    job = node.job().start()
    assert Chain(job, prolog).succeeded() and node.seen.names == ["Prolog"]
    assert Chain.epilog(job, epilog).succeeded() and node.seen.names == ["Prolog", "Epilog"]
    job.end()
    assert node.leftovers() == []


def test_a_companion_that_is_a_link_notices_the_death_of_its_extern_step(node, any_shell):
    (link := node.scratch / "csupervisor-epilog").symlink_to(EPILOG)
    configure(node, epilog=str(gate := node.gate()))
    job = node.job().start()
    chain = Chain.epilog(job, link)
    gate.reached()
    job.extern.kill_worker()
    gate.reached(2)
    gate.open()
    assert chain.succeeded()
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["Epilog"] * 2)


def test_a_companion_exits_0_at_craneds_timeout(node, any_shell):
    configure(node, prolog=str(gate := node.gate()))
    chain = Chain(node.job().start(), PROLOG)
    gate.reached()
    chain.process.terminate()
    assert chain.succeeded()


def test_without_the_fifos_a_companion_still_has_each_hook_run_once(node):
    """An extern step of release 0.2.0 makes none."""
    configure(node)
    job = node.job().start()
    for path in RUN.glob("job_42.*.*"):
        path.unlink()
    assert Chain(job, PROLOG).succeeded() and node.seen.names == ["Prolog"]
    finish(node, job)
    assert node.seen.names == ["Prolog", "Epilog"]


def test_the_two_companions_differ_only_in_their_hook():
    assert Path(PROLOG).read_text().replace("Prolog", "Epilog") == Path(EPILOG).read_text()
