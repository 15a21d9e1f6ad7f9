"""The end of a job that has steps inside it. cranectld frees the job as soon as its primary step has reported."""

import os
import signal
import time

import pytest

from .standins import PROBE, alive, cgroups, until
from .standins.chains import Chain
from .standins.elsewhere import Elsewhere
from .standins.node import CONFIG
from .test_craned_companions import EPILOG, configure
from .test_craned_endings import before_the_end

JOB_OVER, JOB_OUT_OF_TIME = 320, 325  # sources of TerminateStep


def saving(running, saved):
    """A program that saves its work at TERM."""
    return f"trap '{saved}; exit 0' TERM; {running} & wait"


@pytest.mark.parametrize("ending", ["the script ends", "ccancel"])
def test_the_primary_step_reports_after_an_inner_step_has_had_its_task_epilog(node, ending):
    script, epilog = node.gate(), node.gate()
    job = node.job(task_epilogs=[node.script("slow", f'[ "$CRANE_STEP_ID" = 1 ] || {epilog}')]).start()
    primary, inner = job.launch(job.batch(script)), job.launch(job.crun("exit 3"))
    epilog.reached()
    script.reached()
    script.open() if ending == "the script ends" else job.cancel()
    until(lambda: f"source {JOB_OVER}" in inner.log.read_text(), "the inner step to be told")
    assert primary.sequence == ["Starting"]
    epilog.open()
    job.end()
    assert inner.finish() == ("Failed", 3)
    assert inner.reports[-1].at < primary.reports[-1].at


@pytest.mark.kernel
def test_an_inner_step_that_is_still_running_is_cancelled_with_its_job(node, job):
    script, task = node.gate(), node.gate()
    primary, inner = job.launch(job.batch(script)), job.launch(job.crun(str(task)))
    task.reached()
    script.open()
    assert (primary.finish(), inner.sequence[-1]) == (("Completed", 0), "Completing(Cancelled, 265)")


@pytest.mark.parametrize("first", ["the job's time limit", "its crun's death"])
def test_an_inner_step_has_term_and_the_time_limits_grace_whichever_it_hears_of_first(node, job, first):
    script, running, saved = node.gate(), node.gate(), node.gate()
    primary, inner = job.launch(job.batch(script)), job.launch(job.crun(saving(running, saved)))
    script.reached()
    running.reached()
    if first == "its crun's death":
        node.crun(inner.frame).die()
        saved.reached()
    primary.change_time(limit=1)
    saved.reached()
    node.crun(inner.frame).die()
    until(lambda: f"source {JOB_OUT_OF_TIME}" in inner.log.read_text(), "the inner step to be told")
    assert primary.sequence == ["Starting"]
    saved.open()
    assert primary.finish() == ("ExceedTimeLimit", 325)
    assert inner.finish() == (("Completed", 0) if first == "its crun's death" else ("ExceedTimeLimit", 325))


def test_a_cancel_cuts_that_grace_short(node, job):
    script, running, saved = node.gate(), node.gate(), node.gate()
    primary, inner = job.launch(job.batch(script)), job.launch(job.crun(saving(running, saved)))
    running.reached()
    primary.change_time(limit=1)
    saved.reached()
    job.cancel()
    assert (primary.finish(), inner.finish()) == (("ExceedTimeLimit", 325),) * 2
    assert f"source {JOB_OVER}" in inner.log.read_text()


def test_the_primary_step_also_ends_and_waits_for_steps_that_are_only_on_other_nodes(node):
    with Elsewhere() as elsewhere:
        (job := node.job()).start(job.daemon(nodelist=["node1", "node2"]))
        elsewhere.steps = {(job.id, 0): "Running", (job.id, 1): "Running", (job.id, 2): "Running"}
        primary = job.launch(job.batch("true"))
        until(lambda: elsewhere.queries > 2, "the step to ask again")
        assert (len(elsewhere.deliveries), primary.sequence) == (1, ["Starting"])
        elsewhere.steps[job.id, 2] = "Completing"
        assert primary.finish() == ("Completed", 0)
    there, gate = node.job().start(), node.gate()
    there.batch("")  # step 1 is on the other node
    running = there.launch(there.crun(str(gate)))
    gate.reached()
    elsewhere.deliver(there)
    assert running.finish() == ("Cancelled", 265)
    assert (there.run(there.crun(f"{PROBE} late; true")), node.seen.names) == (("Cancelled", 320), [])


def test_it_does_not_wait_for_a_node_whose_supervisor_takes_no_orders(node):
    with Elsewhere() as elsewhere:
        (job := node.job()).start(job.daemon(nodelist=["node1", "node2"]))
        elsewhere.steps, elsewhere.takes_them = {(job.id, 2): "Running"}, False
        assert job.run(job.batch("true")) == ("Completed", 0)
        assert "cannot tell node2" in job.steps[1].log.read_text()


def test_the_jobs_signal_is_offered_again_to_a_craned_that_has_not_yet_recovered_the_job(node):
    script = node.gate()
    with Elsewhere() as elsewhere:
        (job := node.job()).start(job.daemon(nodelist=["node1", "node2"]))
        elsewhere.takes_them = False
        primary = job.launch(job.batch(script, signals=[before_the_end(signal.SIGUSR1, 600, "NONE")]))
        script.reached()
        primary.change_time(limit=int(time.time() - primary.frame.step_spec.start_time.seconds) + 602)
        until(lambda: len(elsewhere.deliveries) > 1, "a second offer")
        script.open()
        assert primary.finish() == ("Completed", 0)


def test_another_node_is_reached_at_the_address_that_the_config_gives_it(node):
    CONFIG.write_text("ControlMachine: ctld\nNodes: [{name: far, NodeAddr: 127.0.0.2}]\n")
    with Elsewhere() as elsewhere:
        (job := node.job()).start(job.daemon(nodelist=["node1", "far"]))
        elsewhere.steps, elsewhere.takes_them = {(job.id, 2): "Running"}, False
        assert (job.run(job.batch("true")), len(elsewhere.deliveries)) == (("Completed", 0), 1)


def test_a_primary_step_that_ends_on_one_of_its_nodes_leaves_the_inner_steps_there_alone(node, job):
    task, gate = node.gate(), node.gate()
    primary = job.launch(job.crun(str(task), task_node_list=[0, 1], nodelist=["node1", "node2"], node_num=2))
    inner = job.launch(job.crun(str(gate)))
    gate.reached()
    task.open()
    assert primary.finish() == ("Completed", 0)
    gate.open()
    assert inner.finish() == ("Completed", 0)


@pytest.mark.parametrize("mode", ["RunInJob", "companions"])
def test_an_extern_step_that_a_restarted_craned_has_forgotten_ends_the_job_and_runs_its_epilog(node, mode):
    if mode == "companions":
        configure(node)
    job, gate = node.job(epilogs=[node.probed("Epilog")] if mode == "RunInJob" else []).start(), node.gate()
    step = job.launch(job.batch(f"{gate}; {PROBE} task; true"))
    gate.reached()
    os.kill(job.extern.worker_pid, signal.SIGSTOP)
    assert list(node.craned.restart()) == [step.name]
    os.kill(job.extern.worker_pid, signal.SIGCONT)
    assert step.finish() == ("Failed", 328)
    node.seen["Epilog"]
    assert "task" not in node.seen.names


def test_a_job_that_is_requeued_onto_its_forgotten_run_ends_that_and_waits_for_its_epilog(node):
    hooks = {"prologs": [node.probed("Prolog")], "epilogs": [node.probed("Epilog")]}
    job, gate = node.job(**hooks).start(), node.gate()
    step = job.launch(job.batch(gate))
    gate.reached()
    os.kill(job.extern.worker_pid, signal.SIGSTOP)
    node.craned.restart()
    again = node.job(job.id, **hooks)
    again.start_step(again.daemon(), wait=False)  # in the cgroup that craned has kept
    assert (step.finish(), node.seen.names) == (("Failed", 328), ["Prolog"])
    os.kill(job.extern.worker_pid, signal.SIGCONT)
    again.extern.wait_for("Running")
    assert (again.run(again.batch("true")), node.seen.names) == (
        ("Completed", 0),
        ["Prolog", "Epilog", "Prolog"],
    )
    job.ended = True


@pytest.mark.parametrize("victims", [["kill"], ["kill_worker"], ["kill", "kill_worker"]], ids="+".join)
def test_the_epilog_of_a_killed_extern_step_does_not_wait_for_craned_to_end_the_steps(node, victims):
    """craned does that only when the companion has returned."""
    configure(node)
    job, gate = node.job().start(), node.gate()
    step = job.launch(job.batch(gate))
    task = gate.reached()
    os.kill(job.extern.worker_pid, signal.SIGSTOP)
    for victim in victims:
        getattr(job.extern, victim)()
    if victims == ["kill"]:
        os.kill(job.extern.worker_pid, signal.SIGCONT)
    job.extern.wait_for_exit()
    assert Chain.epilog(job, EPILOG).succeeded()
    assert (node.seen.names, alive(task), step.finish()) == (["Prolog", "Epilog"], False, ("Failed", 328))


@pytest.mark.parametrize("victim", ["kill", "kill_worker"])
def test_steps_end_with_a_dead_extern_step_and_every_epilog_runs(node, victim):
    job = node.job(epilogs=[node.probed("Epilog")], task_epilogs=[node.probed("TaskEpilog")]).start()
    job.launch(job.batch(gate := node.gate()))
    gate.reached()
    getattr(job.extern, victim)()
    job.end_for_its_dead_extern_step()
    node.seen["Epilog"]
    assert (node.leftovers(), node.seen.names[-2:], node.cranectld.drains) == (
        [],
        ["TaskEpilog", "Epilog"],
        [],
    )


@pytest.mark.kernel
def test_a_terminated_step_keeps_its_cgroups_while_craned_may_be_terminating_its_neighbours(node, job):
    """craned walks the job's cgroups before each of those calls, and aborts if one goes as it looks."""
    script, task = node.gate(), node.gate()
    job.launch(job.batch(script))
    inner = job.launch(job.crun(str(task)))
    task.reached()
    before = time.monotonic()
    inner.terminate()
    until(lambda: not cgroups.directory(f"{inner.cgroup}/user/task_0").exists(), "its task's cgroup to go")
    assert time.monotonic() - before >= 1 and inner.finish()[0] == "Cancelled"
    script.open()
