"""The cluster hears last: drains, inner steps' results and Epilogs come before a job's resources are released."""

import os
import signal

import pytest

from ..standins import PROBE, processes, until
from .site import gpus

INNER = "crun --quiet -N1 -n1 --mem 50M"
ON_THE_OTHER_NODE = "--nodelist $([ $HOSTNAME = node1 ] && echo node2 || echo node1)"
WHERE = {"beside the script": "--nodelist $HOSTNAME", "on the other node": ON_THE_OTHER_NODE}


@pytest.mark.ours
@pytest.mark.parametrize("trap", ["", "trap '' TERM; "], ids=["ends at TERM", "ignores TERM"])
def test_a_hung_epilog_drains_its_node_before_its_gpus_go_to_the_next_job(start, trap):
    cluster = start(epilog=f"{trap}sleep 1000", settings={"EpilogTimeout": 8}, node=gpus(2))
    first = cluster.cbatch("true", "--gres", "gpu:2")
    second = cluster.cbatch(f"{PROBE} second; true", "--gres", "gpu:2")
    assert first.result() == ("Completed", 0)
    assert "timed out" in cluster.drains()["node1"]
    second.wait_until(lambda info: info["pending_reason"], "cranectld to look at it")
    second.cancel()
    assert (second.result()[0], "second" in cluster.seen.names) == ("Cancelled", False)
    assert [shown["job_id"] for shown in cluster["node1"].history()] == [first.id]


def test_the_companions_hold_a_jobs_gpus_while_its_epilog_runs(start, gate):
    held = gate()
    cluster = start(epilog=str(held), settings={"EpilogTimeout": 600}, node=gpus(2))
    cluster.cbatch("true", "--gres", "gpu:2")
    held.reached()
    second = cluster.cbatch("true", "--gres", "gpu:2")
    second.wait_until(lambda info: info["pending_reason"], "cranectld to look at it")
    assert second.info()["status"] == "Pending"
    held.open()
    assert second.result() == ("Completed", 0)


@pytest.mark.parametrize("where", WHERE)
def test_an_inner_crun_can_save_its_work_at_the_jobs_time_limit(start, gate, where):
    running = gate()
    cluster = start(nodes=2)
    app = cluster.script("app", f"trap 'sleep 7; {PROBE} saved; exit 0' TERM\n{running} & wait")
    job = cluster.cbatch(f"{INNER} {WHERE[where]} {app}", "-N2")
    running.reached()
    job.limit_time(11)
    assert (job.result(), cluster.seen.names) == (("ExceedTimeLimit", 325), ["saved"])


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("ending", ["the script ends", "ccancel"])
def test_an_inner_step_keeps_its_result_through_a_slow_task_epilog(start, gate, where, ending):
    script, epilog = gate(), gate()
    slow = f'[ "$CRANE_STEP_ID" = 1 ] || {{ {epilog}; sleep 3; {PROBE} whole; }}'
    cluster = start(nodes=2, hooks={"TaskEpilog": slow})
    job = cluster.cbatch(f"{INNER} {WHERE[where]} 'exit 3' & {script}", "-N2")
    epilog.reached()
    script.open() if ending == "the script ends" else job.cancel()
    epilog.open()
    assert job.result()[0] == ("Completed" if ending == "the script ends" else "Cancelled")
    assert (job.step_result(2), "whole" in cluster.seen.names) == (("Failed", 3), True)


@pytest.mark.ours
def test_an_inner_step_that_has_finished_on_one_node_is_cancelled_on_the_other(start, gate):
    script, running = gate(), gate()
    cluster = start(nodes=2)
    app = cluster.script("app", f"[ $HOSTNAME != $1 ] || {running}")
    job = cluster.cbatch(f"crun --quiet -N2 --mem 50M {app} $HOSTNAME & {script}", "-N2")
    running.reached()
    until(
        lambda: sum(len(node.pids(f"csupervisor: [{job.id}.2]")) for node in cluster.nodes) == 2,
        "one part's end",
    )
    script.open()
    assert (job.result(), job.step_result(2)) == (("Completed", 0), ("Cancelled", 265))


@pytest.mark.ours
def test_a_job_whose_extern_step_was_stopped_over_craneds_restart_is_ended_and_has_its_epilog(
    start, gate, mode
):
    running = gate()
    cluster = start(mode=mode, epilog="")
    job, node = cluster.cbatch(str(running), "--no-requeue"), cluster["node1"]
    task = running.reached()
    os.kill(worker := node.worker(f"{job.id}.0"), signal.SIGSTOP)
    cluster.restart_craned(node)
    assert job.result()[0] == "Failed"
    os.kill(worker, signal.SIGCONT)
    cluster.seen["Epilog@node1"]
    assert (processes.alive(task), cluster.drains()) == (False, {})
    cluster.restart_craned(node)  # Only now does it remove the job's cgroup.


@pytest.mark.ours
def test_if_that_job_is_requeued_to_the_same_node_meanwhile_one_run_follows_the_other(start, gate, mode):
    running = gate()
    cluster = start(mode=mode, prolog="", epilog="")
    job, node = cluster.cbatch(str(running)), cluster["node1"]
    task = running.reached()
    os.kill(worker := node.worker(f"{job.id}.0"), signal.SIGSTOP)
    cluster.restart_craned(node)
    until(lambda: not processes.alive(task), "the job's next run to end the task")
    os.kill(worker, signal.SIGCONT)
    running.open()
    cluster.disputed.add(job.id)
    assert (job.result(), cluster.settle(), cluster.drains()) == (("Completed", 0), [], {})
    assert cluster.seen.names == ["Prolog@node1", "Epilog@node1"] * 2


@pytest.mark.ours
@pytest.mark.parametrize("when", ["front and worker, as the job runs", "the worker, during the Epilog"])
def test_the_companion_waits_for_the_epilog_of_an_extern_step_that_was_killed(start, gate, when):
    running, held = gate(), gate()
    cluster = start(epilog=str(held), settings={"EpilogTimeout": 600}, node=gpus(1))
    job, node = cluster.cbatch(str(running), "--gres", "gpu:1", "--no-requeue"), cluster["node1"]
    running.reached()
    cluster.disputed.add(job.id)
    front, worker = node.front(f"{job.id}.0"), node.worker(f"{job.id}.0")
    if when == "the worker, during the Epilog":
        running.open()
        held.reached()
        processes.end(worker)
        held.reached(2)
    else:
        os.kill(worker, signal.SIGSTOP)
        processes.end(front)
        processes.end(worker)
        held.reached()
    second = cluster.cbatch(f"{PROBE} second; true", "--gres", "gpu:1")
    until(lambda: node.pids_running("csupervisor-epilog") + node.pids_running("--companion"), "the companion")
    assert "second" not in cluster.seen.names
    held.open()
    assert (second.result(), cluster.drains()) == (("Completed", 0), {})
