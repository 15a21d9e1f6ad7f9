"""What must be true before a step starts: cfored knows it, every Prolog has passed, and its node is not drained."""

import pytest

from ..standins import HOME, PROBE, until
from .site import COMPANIONS, gpus

TASK = f"{PROBE} task; true"
TWO_CRUNS = "crun --quiet -N2 -c1 --mem 50M hostname & crun --quiet -N2 -c1 --mem 50M hostname & wait"
FIRST_JOBS_EPILOG = '[ "$CRANE_JOB_NAME" = first ] || exit 0\n'


def test_two_cruns_of_two_nodes_outwait_a_slow_prolog_and_cfored_lives(start, mode):
    cluster = start(nodes=2, mode=mode, prolog="sleep 2")
    job = cluster.cbatch(TWO_CRUNS, "-N2", "-c2")
    assert job.result() == ("Completed", 0)
    # On a busy machine crun can log an error as it closes its own connection.
    lines = [line for line in job.output.splitlines() if "the client connection is closing" not in line]
    assert sorted(lines) == ["node1"] * 2 + ["node2"] * 2


@pytest.mark.parametrize("ending", ["it ends", "it times out", "ccancel"])
def test_no_task_starts_while_a_prolog_hangs_on_another_node_and_cfored_lives(start, gate, ending):
    hung, settings = gate(), {"PrologTimeout": 8 if ending == "it times out" else 600}
    cluster = start(nodes=2, prolog=f"[ $HOSTNAME = node1 ] || {hung}", settings=settings)
    crun = cluster.crun("-N2", TASK)
    hung.reached()
    cluster.seen["Prolog@node1"]
    if ending == "ccancel":
        crun.job.cancel()
    assert "task" not in cluster.seen.names
    if ending != "it times out":
        hung.open()
    expected = {
        "it ends": ("Completed", []),
        "it times out": ("Failed", ["node2"]),
        "ccancel": ("Cancelled", []),
    }
    assert (crun.finish().job.result()[0], list(cluster.drains())) == expected[ending]
    assert cluster.crun("--nodelist", "node1", "echo alive").finish().stdout == "alive\n"


@pytest.mark.ours
@pytest.mark.parametrize(
    "last", ["node1", "node2"], ids=["the healthy one is slower", "the sick one is slower"]
)
def test_a_prolog_that_fails_on_one_node_lets_no_task_start_and_crun_says_why(start, gate, last):
    held, failure = gate(), '[ $HOSTNAME = node1 ] || { echo "GPU 3 is lost" >&2; exit 1; }'
    cluster = start(nodes=2, prolog=f"[ $HOSTNAME != {last} ] || {held}\n{failure}")
    crun = cluster.crun("-N2", f"{TASK}; sleep 1000")
    until(
        lambda: any("has the report Starting" in node.logged() for node in cluster.nodes), "the faster node"
    )
    held.open()
    assert (crun.finish().job.result(), crun.returncode) == (("Failed", 329), 125)
    assert ("GPU 3 is lost" in crun.stderr, "task" in cluster.seen.names) == (True, False)


@pytest.mark.ours
def test_an_inner_step_that_is_still_in_a_prolog_when_its_job_is_cancelled_starts_no_task(start, gate):
    held = gate()
    cluster = start(nodes=2, prolog=f"[ ! -e {HOME}/begun ] || {held}", settings={"PrologTimeout": 600})
    job = cluster.cbatch(f"touch begun; crun --quiet -N2 --mem 50M '{TASK}; sleep 1000'", "-N2")
    held.reached()
    job.cancel()
    until(lambda: any("task 0: killed" in node.logged() for node in cluster.nodes), "the script's end")
    held.open()
    assert (job.result()[0], job.step_result(2)[0], "task" in cluster.seen.names) == (
        "Cancelled",
        "Cancelled",
        False,
    )


def behind_a_failing_epilog(start, gate, mode, nodes, submit):
    """Returns the cluster and a job that was placed while an Epilog ran on its last node, which has since failed."""
    held, sick = gate(), f"node{nodes}"
    epilog = f"{FIRST_JOBS_EPILOG}{held}; echo no reset >&2; exit 1"
    cluster = start(nodes=nodes, mode=mode, epilog=epilog, settings={"EpilogTimeout": 600})
    cluster.cbatch("true", "--job-name", "first", "--nodelist", sick)
    held.reached()
    second = submit(cluster)
    until(lambda: "waiting for the Epilog" in cluster[sick].logged(), "the second job to wait")
    held.open()
    return cluster, second


@pytest.mark.ours
def test_a_job_behind_a_failed_epilog_is_requeued_and_runs_once_the_node_is_resumed(start, gate, mode, nodes):
    cluster, job = behind_a_failing_epilog(
        start, gate, mode, nodes, lambda cluster: cluster.cbatch(TASK, f"-N{nodes}")
    )
    job.wait_for("Pending")
    assert (list(cluster.drains()), "task" in cluster.seen.names) == ([f"node{nodes}"], False)
    cluster.resume(f"node{nodes}")
    assert (job.result(), cluster.seen.names.count("task")) == (("Completed", 0), 1)


@pytest.mark.ours
@pytest.mark.parametrize("kind", ["--no-requeue", "crun"])
def test_one_that_cannot_be_requeued_fails_with_the_reason(start, gate, mode, kind):
    def submit(cluster):
        return cluster.crun(TASK) if kind == "crun" else cluster.cbatch(TASK, "--no-requeue")

    cluster, second = behind_a_failing_epilog(start, gate, mode, 1, submit)
    job = second.finish().job if kind == "crun" else second
    assert (job.result(), "task" in cluster.seen.names) == (("Failed", 328), False)
    told = second.stderr if kind == "crun" else job.output
    assert f"node node1 was drained before the job could start: {cluster.drains()['node1']}" in told


@pytest.mark.ours
def test_a_job_behind_an_epilog_that_succeeds_runs_after_it(start, gate, mode):
    held = gate()
    cluster = start(mode=mode, epilog=f"{FIRST_JOBS_EPILOG}{held}", settings={"EpilogTimeout": 600})
    cluster.cbatch("true", "--job-name", "first")
    held.reached()
    job = cluster.cbatch(TASK)
    until(lambda: "waiting for the Epilog" in cluster["node1"].logged(), "the second job to wait")
    assert "task" not in cluster.seen.names
    held.open()
    assert job.result() == ("Completed", 0)


def test_a_cancel_during_a_prolog_takes_effect_when_that_has_ended(start, gate, mode):
    held = gate()
    cluster = start(mode=mode, prolog=f"{held}; {PROBE} whole", epilog="")
    job = cluster.cbatch("sleep 1000")
    held.reached()
    job.cancel()
    held.open()
    assert (job.result()[0], cluster.drains()) == ("Cancelled", {})
    cluster.seen["Epilog@node1"]
    assert cluster.seen.names == ["Prolog@node1", "whole", "Epilog@node1"]


@pytest.mark.ours
def test_show_does_not_claim_success_for_a_job_that_failed_on_another_node(start, mode):
    cluster = start(nodes=2, mode=mode)
    job = cluster.cbatch("hostname; exit 3", "-N2")
    assert job.result() == ("Failed", 3)
    assert cluster.settle() == []
    shown = {node.name: node.shown(job)["status"] for node in cluster.nodes}
    assert shown == {"node1": "Unknown", "node2": "Unknown"} | {job.output.strip(): "Failed"}


@pytest.mark.ours
def test_jobs_with_short_ids_have_their_hooks(start):
    """craned can lose a CRANE_JOB_ID below 100 on its way to a companion."""
    cluster = start(short_ids=True, mode=COMPANIONS, prolog="", epilog="")
    for number in range(1, 4):
        job = cluster.cbatch(TASK)
        assert (job.id, job.result()) == (number, ("Completed", 0))
        assert cluster.settle() == []
    assert cluster.seen.names == ["Prolog@node1", "task", "Epilog@node1"] * 3


@pytest.mark.ours
def test_a_job_with_a_short_id_keeps_its_gpu_until_its_epilog_has_drained_the_node(start, gate):
    """With this many variables craned does lose the id."""
    held, names = gate(), {"EnableSlurmCompatibleEnv": True}
    epilog = f"{FIRST_JOBS_EPILOG}{held}; exit 1"
    cluster = start(short_ids=True, mode=COMPANIONS, epilog=epilog, node=gpus(1), config=names)
    first = cluster.cbatch("true", "--gres", "gpu:1", "--array", "1-1", "--job-name", "first")
    held.reached()
    second = cluster.cbatch(TASK, "--gres", "gpu:1", "--no-requeue")
    second.wait_until(lambda info: info.get("pending_reason") or info["status"] != "Pending", "a decision")
    assert second.info()["status"] == "Pending"
    held.open()
    assert (first.result(), list(cluster.drains())) == (("Completed", 0), ["node1"])
    cluster.resume("node1")
    cluster.disputed.add(first.id)  # the array itself is on no node
    assert (second.result(), cluster.settle()) == (("Completed", 0), [])
    assert cluster.seen.names == ["Epilog@node1", "task", "Epilog@node1"]
