"""The `#CHOOK` rules, and conditions of a node that must not be blamed on its scripts."""

import pytest

from ..standins import PROBE, until
from .site import RUN_IN_JOB

pytestmark = pytest.mark.ours


@pytest.mark.parametrize(
    ("rule", "result", "drained"),
    [("warn", ("Completed", 0), []), ("fail", ("Failed", 329), []), ("drain", ("Failed", 329), ["node1"])],
)
def test_on_failure_in_a_prolog(start, mode, rule, result, drained):
    cluster = start(mode=mode, prolog=f"#CHOOK --on-failure {rule}\nexit 1")
    assert (cluster.cbatch("true").result(), list(cluster.drains())) == (result, drained)


def test_on_failure_warn_in_an_epilog_and_a_scripts_own_timeout(start, mode):
    cluster = start(mode=mode, epilog="#CHOOK --on-failure warn --timeout 1\nsleep 1000")
    job = cluster.cbatch("true")
    assert (job.result(), cluster.settle(), cluster.drains()) == (("Completed", 0), [], {})
    assert "timed out after 1 s" in str(cluster["node1"].shown(job))


def test_a_task_hook_may_fail_its_task_or_drain(start):
    cluster = start(hooks={"TaskEpilog": "#CHOOK --on-failure drain\necho bad disk >&2; exit 1"})
    cluster.cbatch("true").result()
    assert cluster.drains()["node1"].endswith("exited 1: bad disk")


def test_a_prologs_directives_reach_the_tasks_of_its_own_node(start, mode, nodes):
    cluster = start(
        nodes=nodes, mode=mode, prolog="#CHOOK --directives\necho export SCRATCH=/local/$HOSTNAME"
    )
    crun = cluster.crun(f"-N{nodes}", "echo $HOSTNAME:$SCRATCH").finish()
    assert sorted(crun.stdout.split()) == [f"{node.name}:/local/{node.name}" for node in cluster.nodes]


def test_outside_job_takes_a_script_out_of_the_jobs_cgroup(start):
    cluster = start(mode=RUN_IN_JOB, prolog="#CHOOK --outside-job")
    assert cluster.cbatch("true").result() == ("Completed", 0)
    assert "job_" not in cluster.seen["Prolog@node1"].cgroup()


@pytest.mark.parametrize(
    ("prolog", "option"),
    [
        ("dd if=/dev/zero of=/dev/null bs=300M count=1", "--mem=64M"),
        ("#CHOOK --timeout 5\nfor ((i = 0; i < 300000; i++)); do :; done", "--cpus-per-task=0.02"),
    ],
    ids=["hungry", "throttled"],
)
def test_a_prolog_that_a_small_job_starves_drains_nothing(start, prolog, option):
    cluster = start(mode=RUN_IN_JOB, prolog=prolog)
    cluster.cbatch("true", option).result()
    assert (cluster.settle(), cluster.drains()) == ([], {})


def test_a_job_that_fills_dev_shm_has_its_epilog_and_drains_nothing(start, mode):
    cluster = start(mode=mode, epilog=f"dd if=/dev/zero of=/dev/null bs=20M count=1 && {PROBE} whole")
    job = cluster.cbatch("cat /dev/zero >/dev/shm/full", "--mem=60M")
    assert job.result()[0] in ("OutOfMemory", "Failed")
    until(lambda: "whole" in cluster.seen.names, "the Epilog")
    (cluster["node1"].root / "dev/shm/full").unlink()
    assert (cluster.settle(), cluster.drains()) == ([], {})
