"""craned and cranectld restart, suspend a job or give it up, and the promises still hold."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import grpc
import pytest

from .standins import PROBE, SLOWDOWN, alive, cgroups, processes, until
from .standins.node import RUN

DRAINS = Path("/var/lib/csupervisor/drains")
FAIL = "echo disk is full >&2; exit 3"
HOOKS = ["prologs", "task_epilogs", "epilogs"]


def probed_job(node, **settings):
    return node.job(**{name: [node.probed(name)] for name in HOOKS} | settings).start()


def owed_drains():
    return list(DRAINS.glob("*.json"))


def refused_drain(node):
    """An Epilog has failed while cranectld holds the node down."""
    gate = node.gate()
    job = node.job(epilogs=[node.script("check", f"{gate}; {FAIL}")]).start()
    job.end()
    gate.reached()
    node.craned.restart(register=False)
    gate.open()
    until(lambda: node.cranectld.refused, "a refused drain")
    return job


def the_drain(node):
    until(lambda: node.cranectld.drains and not owed_drains(), "the drain to be taken")
    assert node.leftovers() == []
    (reason,) = node.cranectld.drains
    return reason


def test_a_refused_drain_is_sent_again_until_it_is_taken(node):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    refused_drain(node)
    time.sleep(1.5)
    assert owed_drains()
    node.craned.register()
    assert "disk is full" in the_drain(node)


def test_a_prologs_drain_outlasts_a_restart_of_cranectld(node):
    gate = node.gate()
    job = node.job(prologs=[node.script("check", f"{gate}; {FAIL}")]).start(wait=False)
    gate.reached()
    node.cranectld.start(register=False)
    gate.open()
    until(lambda: node.cranectld.refused, "a refused drain")
    node.craned.register()
    until(lambda: node.cranectld.statuses, "the job to fail")
    assert job.end() == ("Failed", 329)
    assert "disk is full" in the_drain(node)


@pytest.mark.parametrize("sender", ["recover", "the next job"])
def test_a_drain_is_still_owed_when_its_sender_is_killed(node, sender):
    refused_drain(node).extern.kill_worker()
    node.craned.register()
    if sender == "recover":
        assert node.command("recover").returncode == 0
    else:
        node.job().start().end()
    assert "disk is full" in the_drain(node)


def test_a_recovery_delivers_the_drain_that_its_worker_owed(node):
    gate = node.gate()
    job = node.job(prologs=[node.script("check", f"{gate}; {FAIL}")]).start(wait=False)
    gate.reached()
    node.cranectld.start(register=False)
    gate.open()
    until(lambda: node.cranectld.refused, "a refused drain")
    job.extern.kill_worker()
    job.extern.wait_for_exit()
    job.end()
    node.craned.register()
    assert "disk is full" in the_drain(node)


def lose_both(step):
    """Neither process gets to act on the other's death."""
    os.kill(step.worker_pid, signal.SIGSTOP)
    step.kill()
    step.kill_worker()


def test_an_epilog_that_fails_under_recover_drains_the_clusters_node(node):
    job = node.job(epilogs=[node.script("check", FAIL)]).start()
    lose_both(job.extern)
    job.end()
    assert node.command("recover").returncode == 0
    assert "disk is full" in the_drain(node)
    assert not DRAINS.with_name("node.json").exists()  # the node that `run` plays


def test_recover_fails_while_a_drain_stays_owed(node):
    job = node.job(epilogs=[node.script("check", FAIL)]).start()
    lose_both(job.extern)
    job.end()
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    node.cranectld.start(register=False)
    done = node.command("recover")
    assert (done.returncode, "cranectld" in done.stderr, node.cranectld.drains) == (1, True, [])
    node.craned.register()
    assert node.command("recover").returncode == 0
    assert "disk is full" in the_drain(node)


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_suspended_job_is_still_suspended_after_craned_restarts(node):
    gate = node.gate()
    job = probed_job(node)
    step = job.launch(job.batch(gate))
    task = gate.reached()
    job.suspend()
    replies = node.craned.restart()
    assert {name: reply.supervisor_pid for name, reply in replies.items()} == {
        s.name: s.pid for s in job.steps
    }
    assert job.frozen and alive(task)
    job.resume(limit=3600)
    gate.open()
    assert (step.finish(), job.end(), gate.arrivals) == (("Completed", 0), ("Completed", 0), [task])


@pytest.mark.parametrize("hook", ["task_prologs", "task_epilogs"])
@pytest.mark.kernel
@pytest.mark.lengthy
def test_the_time_for_which_a_job_is_suspended_is_not_its_hooks(node, hook):
    gate, timeout = node.gate(), 2 * SLOWDOWN
    script = node.script("held", f"#CHOOK --timeout {timeout} --on-failure drain\n{gate}; {PROBE} done; exit")
    job = node.job(**{hook: [script]}).start()
    step = job.launch(job.batch("true"))
    gate.reached()
    job.suspend()
    time.sleep(timeout + 0.5)
    assert job.frozen
    job.resume(limit=3600)
    processes.wait_until_idle()
    gate.open()
    assert (step.finish(), node.seen.names, node.cranectld.drains) == (("Completed", 0), ["done"], [])


@pytest.mark.parametrize("suspended", [False, True], ids=["running", "suspended"])
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_job_that_is_dropped_without_a_word_gets_its_epilogs_and_we_exit(node, suspended):
    gate = node.gate()
    job = probed_job(node)
    step = job.launch(job.batch(f"setsid sleep 300 & {gate}"))
    gate.reached()
    if suspended:
        job.suspend()
    job.drop()
    node.seen["epilogs"]
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], HOOKS, [])
    assert job.extern.sequence == ["Running"]
    assert step.sequence in (["Starting"], ["Starting", "Completing(Failed, 328)"])  # if it heard that first


def test_a_dropped_job_with_no_hooks_leaves_no_supervisor(node, job):
    job.start_step(job.batch("true"))
    job.drop()
    assert node.leftovers() == []


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_step_that_is_dropped_gets_its_epilog_and_the_job_goes_on(node):
    gate = node.gate()
    job = probed_job(node)
    step = job.launch(job.batch(gate))
    task = gate.reached()
    step.drop()
    node.seen["task_epilogs"]
    assert not alive(task)
    assert (job.run(job.batch("true")), node.seen.all("epilogs")) == (("Completed", 0), [])


def test_a_lost_socket_alone_ends_nothing(node):
    gate = node.gate()
    job = probed_job(node)
    step = job.launch(job.batch(f"{gate}; exit 3"))
    gate.reached()
    assert job.extern.status() == "Running"  # craned keeps this connection
    step.socket.unlink()
    job.extern.socket.unlink()
    assert job.run(job.batch("true")) == ("Completed", 0)
    gate.open()
    assert (step.finish(), node.seen.all("epilogs")) == (("Failed", 3), [])
    assert (job.end(), node.leftovers(), len(node.seen.all("epilogs"))) == (("Completed", 0), [], 1)


@pytest.mark.parametrize("loss", ["shut_down", "kill", "kill_worker", "drop"])
def test_a_step_that_waits_for_the_prolog_fails_if_the_extern_step_goes(node, loss):
    gate = node.gate()
    job = node.job(prologs=[node.script("held", gate)], task_prologs=[node.probed("TaskProlog")])
    job.start(wait=False)
    gate.reached()
    step = job.start_step(job.batch(f"{PROBE} task; true"), wait=False)
    getattr(job.extern, loss)()
    step.wait_for("Starting")
    with suppress(grpc.RpcError):  # a killed extern step may have ended it already
        step.execute()
    codes = (329,) if loss == "shut_down" else (328, 329)
    assert (step.finish() in [("Failed", code) for code in codes], node.seen.names) == (True, [])
    if loss == "drop":
        job.drop()
    else:
        job.end()
    assert (node.leftovers(), node.cranectld.drains) == ([], [])


def test_a_step_with_no_extern_step_has_no_proof_and_runs_nothing(node):
    job = node.job().allocate()
    assert (job.run(job.batch(f"{PROBE} task; true")), node.seen.names) == (("Failed", 329), [])
    job.ended = True
    node.craned.remove_job_cgroup(job.cgroup)


def end_process(step, victim):
    step.kill() if victim == "front" else step.kill_worker()
    assert step.wait_for_exit() == -signal.SIGKILL


@pytest.mark.parametrize("victim", ["front", "worker"])
@pytest.mark.parametrize("stage", ["task_prologs", "task", "task_epilogs"])
def test_a_killed_step_gets_its_task_epilog_while_its_job_goes_on(node, stage, victim):
    gate = node.gate()
    held = {stage: f"[ -e {node.scratch}/killed ] || {gate}"}
    hooks = {
        name: [node.script(name, f"{held.get(name, ':')}\n{PROBE} {name}; exit")]
        for name in ("task_prologs", "task_epilogs")
    }
    job = node.job(epilogs=[node.probed("epilogs")], **hooks).start()
    step = job.launch(job.batch(held.get("task", "true")))
    pid = gate.reached()
    (node.scratch / "killed").touch()
    end_process(step, victim)
    step.clear()
    if stage == "task_epilogs":
        gate.open()
    assert node.seen["task_epilogs"].numbers("Uid") == {1000}
    until(lambda: not alive(pid), "what was running to end")
    assert (node.seen.all("epilogs"), step.sequence) == ([], ["Starting"])
    assert (job.end(), node.leftovers(), node.cranectld.drains) == (("Completed", 0), [], [])
    assert node.seen.names[-1] == "epilogs"
    assert stage == "task_epilogs" or len(node.seen.all("task_epilogs")) == 1


@pytest.mark.parametrize("victim", ["front", "worker"])
def test_a_killed_extern_step_ends_its_steps_refuses_new_ones_and_gets_its_epilog(node, victim):
    gate = node.gate()
    job = probed_job(node)
    step = job.launch(job.batch(gate))
    gate.reached()
    end_process(job.extern, victim)
    assert step.finish() == ("Failed", 328)
    epilog = node.seen["epilogs"]
    assert job.run(job.batch(f"{PROBE} late; true")) == ("Failed", 329)
    assert ("/crane/" in epilog.membership, epilog.env["CRANE_PROLOG_RAN"]) == (False, "1")
    job.end()
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], HOOKS, [])


@pytest.mark.parametrize("victim", ["front", "worker"])
def test_an_extern_step_that_is_killed_in_its_prolog_ends_it_and_runs_the_epilog(node, victim):
    gate = node.gate()
    job = node.job(prologs=[node.script("held", gate)], epilogs=[node.probed("Epilog", FAIL)])
    job.start(wait=False)
    prolog = gate.reached()
    end_process(job.extern, victim)
    node.seen["Epilog"]
    assert not alive(prolog)
    job.end()
    assert "Epilog" in the_drain(node)
    assert (node.seen.names, job.extern.sequence) == (["Epilog"], [])


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_job_whose_workers_are_all_killed_at_once_gets_its_epilogs_in_order(node):
    gate = node.gate()
    job = probed_job(node)
    job.launch(job.batch(gate))
    gate.reached()
    for step in job.steps:
        os.kill(step.worker_pid, signal.SIGSTOP)
    for step in job.steps:
        step.kill_worker()
    job.end()
    node.seen["epilogs"]
    assert (node.leftovers(), node.seen.names, node.cranectld.drains) == ([], HOOKS, [])


def test_a_requeued_job_does_not_take_its_first_runs_prolog_for_its_own(node):
    first = probed_job(node)
    lose_both(first.extern)
    first.end()
    gate = node.gate()
    job = node.job(first.id, prologs=[node.script("held", f"{gate}; exit 1")]).start(wait=False)
    gate.reached()
    step = job.start_step(job.batch(f"{PROBE} task; true"), wait=False)
    gate.open()
    step.wait_for("Starting")
    step.execute()
    assert (step.finish(), node.seen.names) == (("Failed", 329), ["prologs", "epilogs"])


def remove_heads(job):
    """Only these name the scripts. A socket that none names is removed once it is too old to be about to listen."""
    for path in DRAINS.with_name("owed").glob("*.job.json"):
        path.unlink()
    for path in Path("/var/crane/craned/scripts").glob(f"Crane-{job.id}.*"):
        path.unlink()
    for path in (*(step.socket for step in job.steps), *RUN.glob("job_*")):
        os.utime(path, (0, 0))


@pytest.mark.parametrize("damage", ["empty-task-file", "no-job-files"])
def test_one_damaged_file_of_a_lost_job_costs_none_of_its_epilogs(node, damage):
    gate = node.gate()
    job = probed_job(node)
    step = job.launch(job.crun(str(gate), tasks=2))
    gate.reached(2)
    for supervisor in job.steps:
        os.kill(supervisor.worker_pid, signal.SIGSTOP)
    for supervisor in (step, job.extern):
        lose_both(supervisor)
    cgroups.destroy(f"{step.cgroup}/user")
    job.end()
    owed = DRAINS.with_name("owed")
    if damage == "empty-task-file":
        next(owed.glob("*.task-1-0.json")).write_text("")
    else:
        remove_heads(job)
    assert node.command("recover").returncode == 0
    assert sorted(seen.env["CRANE_PROCID"] for seen in node.seen.all("task_epilogs")) == ["0", "1"]
    assert (node.seen.names[-1], len(node.seen.names), list(owed.iterdir())) == ("epilogs", 4, [])


def test_a_lost_epilog_drains_the_cluster_although_its_jobs_file_was_moved_away(node):
    job = node.job(epilogs=[node.script("check", FAIL)]).start()
    lose_both(job.extern)
    job.end()
    remove_heads(job)
    assert node.command("recover").returncode == 0
    assert not DRAINS.with_name("node.json").exists()  # the node that `run` plays
    assert "disk is full" in the_drain(node)


def test_a_drain_that_was_owed_without_the_nodes_name_is_sent_under_craneds(node):
    """The host's name is only a guess, and a drain that is refused for ever would hold up all later ones."""
    job = node.job(epilogs=[node.script("check", FAIL)]).start()
    lose_both(job.extern)
    job.end()
    head = next(DRAINS.with_name("owed").glob("*.job.json"))
    head.write_text(head.read_text().replace("node1", ""))
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    node.cranectld.start(register=False)
    assert node.command("recover").returncode == 1
    assert [json.loads(path.read_text())["node"] for path in owed_drains()] == [""]
    node.craned.register()
    node.job().start().end()
    assert "disk is full" in the_drain(node)


@pytest.mark.native
def test_a_quick_epilogs_drain_comes_before_the_jobs_release(node):
    job = node.job(epilogs=[node.script("check", FAIL)]).start()
    job.extern.shut_down()
    job.extern.wait_for_exit()
    assert len(node.cranectld.drains) == 1


def test_jobs_that_arrive_together_all_wait_for_a_lost_epilog(node):
    gate = node.gate()
    lost = node.job(epilogs=[node.script("held", f"{gate}; {PROBE} Epilog; exit")]).start()
    lost.end()
    gate.reached()
    jobs = [node.job(prologs=[node.probed("Prolog")]).start(wait=False) for _ in range(3)]
    waiting = f"waiting for the Epilog of job {lost.id}"
    logs = [job.extern.log for job in jobs]
    until(lambda: all(log.exists() and waiting in log.read_text() for log in logs), "each to wait")
    lost.extern.kill_worker()
    gate.reached(2)
    processes.wait_until_idle()  # a job that left the recovery to another would have started
    gate.open()
    until(lambda: len(node.seen.names) == 4, "the Prologs")
    assert node.seen.names == ["Epilog", "Prolog", "Prolog", "Prolog"]
