"""What a step and a job must have before they say that they are ready: cfored, the Prolog, and an undrained node."""

import json
from pathlib import Path

import pytest

from .mishaps import STATE, full, tmpfs
from .standins import HOME, PROBE, until
from .standins.elsewhere import Elsewhere

TWO_NODES = {"nodelist": ["node1", "node2"], "node_num": 2}
TASK = f"{PROBE} task; true"


def test_a_crun_step_says_starting_only_once_cfored_has_registered_it(node, job):
    node.cfored.registering.clear()
    step = job.start_step(frame := job.crun("echo early"), wait=False)
    until(lambda: node.crun(frame).registrations, "a registration")
    assert (step.status(), step.sequence) == ("Configuring", [])
    node.cfored.registering.set()
    step.wait_for("Starting")
    step.execute()
    assert (step.finish(), node.crun(frame).stdout[0]) == (("Completed", 0), b"early\n")


def test_a_step_sends_nothing_and_stays_with_cfored_until_its_other_node_has_come(node, job):
    frame = job.crun("echo hello", task_node_list=[0, 1], **TWO_NODES)
    (crun := node.crun(frame)).absent.add("node2")
    step = job.start_step(frame)
    assert crun.registrations == ["node1"]
    crun.other_node_registers("node2")  # cranectld executes the step only after that node's Starting
    step.execute()
    assert (step.finish(), crun.stdout[0], crun.exits) == (("Completed", 0), b"hello\n", {0: (0, False)})


def test_a_step_that_cannot_reach_cfored_runs_nothing(node):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "1"
    node.cfored.stop()
    job = node.job().start()
    step = job.launch(job.crun(TASK))
    assert (step.finish(), step.reports[-1].reason, node.seen.names) == (
        ("Failed", 320),
        "Cfored connection failure",
        [],
    )


def failed_here(node, nodelist):
    """A job whose Prolog has failed, although its extern step says Running."""
    Path("/etc/crane/config.yaml").write_text(
        "ControlMachine: ctld\nJobLifecycleHook:\n  Prolog: /usr/bin/csupervisor-prolog\n"
    )
    node.script("prolog.d/50", "exit 1")
    return (job := node.job()).start(job.daemon(nodelist=nodelist))


def refused_here(node, job_nodes, **spec):
    """Plays a crun step that this node refuses, and returns what node2 was sent."""
    with Elsewhere() as elsewhere:
        job = failed_here(node, job_nodes)
        if job_nodes[0] == "node2":
            job.batch("")  # step 1, which is there
        step = job.start_step(job.crun(TASK, **spec))
        told_before_starting = len(elsewhere.deliveries)
        step.execute()
        assert (step.finish(), told_before_starting) == (("Failed", 329), int(bool(spec)))
        assert [delivery.job_id for delivery in elsewhere.deliveries] == [job.id]
    job.end()
    node.script("prolog.d/50", "exit 0")
    node.cranectld.drained = False
    return elsewhere


@pytest.mark.parametrize("when", ["before it has come", "before ExecuteStep"])
def test_a_step_that_is_refused_on_one_node_fails_on_the_other_and_runs_nothing(node, when):
    elsewhere = refused_here(node, ["node1", "node2"], task_node_list=[0, 1], **TWO_NODES)
    job = node.job().start()
    if when == "before it has come":  # craned is still running its Prolog
        elsewhere.deliver(job)
    step = job.start_step(job.batch(TASK))
    if when == "before ExecuteStep":
        elsewhere.deliver(job)
        until(lambda: "asked to terminate" in step.log.read_text(), "the order to be passed on")
    step.execute()
    assert (step.finish(), node.seen.names) == (("Failed", 329), [])
    assert "cannot run on another of its nodes" in Path(HOME, f"Crane-{job.id}.out").read_text()


def test_a_prolog_that_fails_for_an_inner_step_fails_the_job_on_its_main_node(node):
    elsewhere = refused_here(node, ["node2", "node1"])
    job, gate = node.job().start(), node.gate()
    step = job.launch(job.batch(gate))
    gate.reached()
    elsewhere.deliver(job)
    assert step.finish() == ("Failed", 329)


def test_a_status_is_no_proof_from_an_extern_step_whose_prolog_has_not_run(node):
    job = failed_here(node, ["node1"])
    Path(f"/run/csupervisor/job_{job.id}.sock").unlink()
    assert (job.run(job.batch(TASK)), node.seen.names) == (("Failed", 329), [])


def behind_a_failing_epilog(node, **spec):
    """A job that cranectld placed while the last one's Epilog was running, after that has failed."""
    gate = node.gate()
    first = node.job(epilogs=[node.script("bad", f"{gate}; echo no reset >&2; exit 1")]).start()
    first.end()
    gate.reached()
    job = node.job(prologs=[node.probed("Prolog")], epilogs=[node.probed("Epilog")])
    job.start(job.daemon(**spec), wait=False)
    until(lambda: job.extern.log.exists() and "waiting for the Epilog" in job.extern.log.read_text())
    gate.open()
    return job


def test_a_job_behind_a_failed_epilog_is_requeued_through_its_primary_step(node):
    job = behind_a_failing_epilog(node)
    job.extern.wait_for("Running")
    (drain,) = node.cranectld.drains
    assert job.run(job.batch(TASK)) == ("Failed", 328)
    told = f"csupervisor: step 43.1: node node1 was drained before the job could start: {drain}\n"
    assert Path(HOME, "Crane-43.out").read_text() == told
    job.end()
    assert (node.seen["Epilog"].env["CRANE_PROLOG_RAN"], node.seen.names) == ("0", ["Epilog"])


def test_it_is_requeued_also_when_the_state_disk_is_full(node):
    gate, epilog = node.gate(), node.script("bad", "exit 1")
    with tmpfs(STATE, "size=1m,mode=700"):
        node.job(epilogs=[node.script("held", gate), epilog]).start().end()
        gate.reached()
        job = node.job().start(wait=False)
        until(lambda: job.extern.log.exists() and "waiting for the Epilog" in job.extern.log.read_text())
        with full(STATE):
            gate.open()
            job.extern.wait_for("Running")
            assert job.run(job.batch(TASK)) == ("Failed", 328)
        job.end()
        assert node.leftovers() == []


def test_if_its_main_node_cannot_be_told_it_is_requeued_through_its_extern_step(node):
    job = behind_a_failing_epilog(node, nodelist=["node2", "node1"])
    assert until(lambda: node.cranectld.statuses, "the job's failure") == [(job.id, 0, "Failed", 328)]
    assert (len(node.cranectld.drains), job.extern.sequence, node.seen.names) == (1, [], [])


@pytest.mark.parametrize("gzip", [False, True], ids=["plain", "CompressedRpc"])
def test_a_job_that_arrives_after_the_drain_runs_only_once_the_node_is_resumed(node, gzip):
    node.cranectld.start(gzip=gzip)
    node.job(epilogs=[node.script("bad", "exit 1")]).start().end()
    until(lambda: node.cranectld.drained, "the drain")
    late = node.job().start()
    assert late.run(late.batch("true")) == ("Failed", 328)
    node.cranectld.drained = False
    resumed = node.job().start()
    assert resumed.run(resumed.batch("true")) == ("Completed", 0)
    assert list(Path("/var/lib/csupervisor/epilog-drains").iterdir()) == []


@pytest.mark.parametrize(
    ("command", "shown"),
    [(None, ["Unknown", None]), ("true", ["Unknown", None]), ("exit 3", ["Failed", 3])],
    ids=["no step", "completed here", "failed here"],
)
def test_show_claims_no_success_that_this_node_has_not_seen(node, job, command, shown):
    if command:
        job.run(job.crun(command, task_node_list=[0, 1], **TWO_NODES))
    job.end()
    assert node.leftovers() == []
    for record in (
        json.loads(node.command("show", "--json").stdout),
        *json.loads(node.command("show", "--list", "--json").stdout),
    ):
        assert [record["status"], record["exit_code"]] == shown
    assert len(json.loads(node.command("show", "--list", "--failed", "--json").stdout)) == (
        shown[0] == "Failed"
    )
