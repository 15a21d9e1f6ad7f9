"""A Prolog's rules under craned: what cranectld hears of a requeue and when, retries, and what an Epilog undoes."""

import math
import time
from pathlib import Path

import pytest

from .mishaps import STATE, boot_again, halt_node
from .standins import HOME, MIB, PROBE, resources, until
from .standins.chains import Chain
from .standins.elsewhere import Elsewhere
from .test_craned_companions import EPILOG, PROLOG, configure

TASK = f"{PROBE} task; true"
OFF_MAIN = {"nodelist": ["node2", "node1"], "node_num": 2}
FOR_EVER = "3600"


@pytest.fixture(params=["companions", "RunInJob"])
def with_prolog(request, node):
    """Starts a job whose Prolog has these rules and fails, without waiting for its extern step."""

    def start(rules, body="echo no licence >&2; exit 1", **spec):
        if request.param == "companions":
            configure(node, prolog=f"#CHOOK {rules}\n{body}", Epilog="''")
            job = node.job()
        else:
            job = node.job(prologs=[node.script("check", f"#CHOOK {rules}\n{PROBE} Prolog\n{body}")])
        return job.start(job.daemon(**spec), wait=False)

    return start


def first_step(job, frame=None):
    job.extern.wait_for("Running")
    return job.start_step(frame or job.batch(TASK), wait=False)


def ending(step):
    step.wait_for("Starting")
    step.execute()
    return step.finish()


def test_the_job_goes_back_only_once_cranectld_has_taken_the_drain(node, with_prolog):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = FOR_EVER  # which a drained node does not wait for
    node.craned.register(math.inf)
    job = with_prolog("--on-failure drain,requeue")
    until(lambda: job.extern.reports or node.cranectld.refused, "the extern step's work")
    step = first_step(job) if job.extern.reports else None
    until(lambda: len(node.cranectld.refused) > 1, "the drain to be refused twice")
    assert (step or job.extern).sequence == []
    node.craned.register()
    assert (ending(step or first_step(job)), node.seen.names) == (("Failed", 328), ["Prolog"])
    (reason,) = node.cranectld.drains
    assert Path(HOME, "Crane-42.out").read_text() == f"csupervisor: step 42.1: {reason}\n"
    assert node.cranectld.statuses == []


def test_with_no_drain_the_job_goes_back_after_a_pause(node, with_prolog):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = "2"
    began = time.monotonic()
    step = first_step(with_prolog("--on-failure requeue"))
    assert (ending(step), node.cranectld.calls) == (("Failed", 328), [])
    assert step.reports[0].at - began >= 2


def test_the_pause_does_not_hold_one_of_craneds_threads(node):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = FOR_EVER
    configure(node, prolog="#CHOOK --on-failure requeue\nexit 1", PrologTimeout=FOR_EVER, Epilog="''")
    assert Chain(node.job().start(), PROLOG).succeeded()


def test_a_job_that_can_never_be_requeued_is_spared_the_pause(node, with_prolog):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = FOR_EVER
    job = with_prolog("--on-failure requeue", type="Interactive")
    step = first_step(job, job.crun(TASK))
    assert (ending(step), b"no licence" in node.crun(step.frame).stderr) == (("Failed", 328), True)


@pytest.mark.parametrize("when", ["in the pause", "once its step is ready"])
def test_a_cancelled_job_does_not_go_back(node, with_prolog, when):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = FOR_EVER if when == "in the pause" else "0"
    job = with_prolog("--on-failure requeue")
    step = first_step(job)
    until(lambda: "goes back to the queue" in job.extern.log.read_text(), "the pause")
    if when != "in the pause":
        step.wait_for("Starting")
    step.terminate()
    assert step.finish()[0] == "Cancelled" and step.reports[-1].code != 328


@pytest.mark.parametrize("rule", ["drain,requeue", "requeue"])
def test_another_node_has_the_main_one_refuse_the_job_before_its_script_begins(node, with_prolog, rule):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = "0.1"
    with Elsewhere() as elsewhere:
        job = with_prolog(f"--on-failure {rule}", **OFF_MAIN)
        job.extern.wait_for("Running")
        assert (len(elsewhere.deliveries), len(node.cranectld.calls)) == (1, int("drain" in rule))
    job.end()
    node.cranectld.drained = False
    elsewhere.deliver(main := node.job().start())
    assert (main.run(main.batch(TASK)), node.seen.names) == (("Failed", 328), ["Prolog"])
    assert (
        "on node1: Prolog" in (told := Path(HOME, f"Crane-{main.id}.out").read_text())
        and "no licence" in told
    )


def test_the_main_node_runs_no_prolog_for_a_job_that_another_has_refused(node):
    configure(node, prolog="#CHOOK --on-failure drain,requeue\nexit 1", Epilog="''")
    with Elsewhere() as elsewhere:
        (other := node.job()).start(other.daemon(**OFF_MAIN)).end()
    elsewhere.deliver(main := node.job().start())
    assert Chain(main, PROLOG).succeeded()
    assert (main.run(main.batch(TASK)), node.seen.names) == (("Failed", 328), ["Prolog"])


def test_the_pause_counts_from_the_failure_however_late_the_first_step_comes(node):
    node.craned.env["CSUPERVISOR_REQUEUE_SECONDS"] = "1"
    job = node.job(prologs=[node.script("check", "#CHOOK --on-failure requeue\nexit 1")]).start()
    until(lambda: time.monotonic() > job.extern.reports[0].at + 1, "another node's pause to pass")
    assert ending(first_step(job)) == ("Failed", 328)
    assert "back to the queue in 0 s" in job.extern.log.read_text()


def test_if_the_main_node_will_not_the_extern_step_fails_the_job(node, with_prolog):
    with Elsewhere() as elsewhere:
        elsewhere.takes_them = False
        job = with_prolog("--on-failure drain,requeue", **OFF_MAIN)
        assert until(lambda: node.cranectld.statuses, "the job's failure") == [(job.id, 0, "Failed", 328)]
    assert (len(node.cranectld.drains), job.extern.sequence) == (1, [])


def test_with_no_script_that_can_requeue_another_nodes_prolog_still_waits_for_a_step(node):
    configure(node, Epilog="''")
    node.script("prolog.d/60-off", "#CHOOK --on-failure requeue", mode=0o644)
    (job := node.job()).start(job.daemon(**OFF_MAIN))
    assert node.seen.names == []


@pytest.mark.kernel
def test_a_prolog_that_does_not_fit_in_the_job_fails_it_for_good(node):
    hog = node.script(
        "hog", "#CHOOK --on-failure drain,requeue\nexec dd if=/dev/zero of=/dev/null bs=200M count=1"
    )
    job = node.job(res=resources(memory=64 * MIB), prologs=[hog]).start(wait=False)
    assert until(lambda: node.cranectld.statuses, "the job's failure") == [(job.id, 0, "Failed", 329)]
    assert node.cranectld.drains == []


def test_a_step_waits_for_a_prologs_retries(node, with_prolog):
    job = with_prolog("--retries 1", f"mkdir {node.scratch}/tried && exit 1; exit 0")
    assert (ending(first_step(job)), node.cranectld.calls) == (("Completed", 0), [])
    assert node.seen.names == ["Prolog", "Prolog", "task"]


def test_an_epilog_with_retries_left_is_not_timed_out_for_craneds_sake(node):
    body = f"mkdir {node.scratch}/tried && sleep 1000; exit 0"
    configure(node, epilog=f"#CHOOK --retries 1 --timeout 4\n{body}", EpilogTimeout=4)
    job = node.job().start()
    assert Chain.epilog(job, EPILOG).succeeded()
    job.end()
    until(lambda: node.seen.names.count("Epilog") == 2, "the second run")
    assert (node.leftovers(), node.cranectld.drains) == ([], [])


def test_after_a_reboot_only_what_was_started_is_undone_and_the_epilog_is_told(node):
    gate = node.gate()
    undoing = [
        node.script(f"un{name}", f"#CHOOK --undoes {name}.sh\n{PROBE} un{name}; exit") for name in "ab"
    ]
    node.job(prologs=[node.probed("a", gate), node.probed("b")], epilogs=undoing).start(wait=False)
    gate.reached()
    halt_node(node)
    boot_again(STATE)
    assert (node.command("recover").returncode, node.seen.names) == (0, ["a", "una"])
    assert node.seen["una"].env["CRANE_NODE_REBOOTED"] == "1"


def test_where_nobody_knows_which_prologs_ran_an_undoing_epilog_runs_and_drains_nothing(node):
    job = node.job().start()  # before the config names the companions
    configure(node, epilog="#CHOOK --undoes 50\nexit 1")
    assert (Chain.epilog(job, EPILOG).succeeded(), node.seen.names) == (True, ["Epilog"])
    job.end()
