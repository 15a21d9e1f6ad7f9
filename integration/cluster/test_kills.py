"""kill -9 of each of our processes. Every epilog runs, nothing is left, and no node drains."""

import pytest

from ..standins import processes

pytestmark = pytest.mark.ours


@pytest.mark.parametrize("step", [0, 1], ids=["extern", "batch"])
@pytest.mark.parametrize("victim", ["front", "worker"])
def test_a_job_whose_supervisor_is_killed_ends_and_has_its_epilogs(start, gate, mode, step, victim):
    running, cluster = gate(), start(mode=mode, epilog="", hooks={"TaskEpilog": ""})
    job = cluster.cbatch(str(running), "--no-requeue")
    running.reached()
    cluster.disputed.add(job.id)
    processes.end(getattr(cluster["node1"], victim)(f"{job.id}.{step}"))
    assert (job.result()[0] in ("Failed", "Cancelled"), cluster.settle(), cluster.drains()) == (True, [], {})
    assert cluster.seen.names == ["TaskEpilog@node1", "Epilog@node1"]
    assert cluster.cbatch("true").result() == ("Completed", 0)


def test_jobs_do_not_notice_the_death_of_the_template(start, gate):
    running, cluster = gate(), start(prolog="", epilog="")
    job = cluster.cbatch(str(running))
    running.reached()
    processes.end(cluster["node1"].pids("csupervisor: template")[0])
    assert cluster.cbatch("true").result() == ("Completed", 0)
    running.open()
    assert job.result() == ("Completed", 0)
