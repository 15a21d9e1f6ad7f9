"""Two things go wrong at once: a disk is full or a mount hangs, or a daemon is away, as a job starts or ends."""

import os
import signal

import pytest

from ..hung_mount import HungMount
from ..standins import PROBE, processes, until
from ..standins.probes import SCRATCH
from .jobs import poll
from .site import ETC

pytestmark = pytest.mark.ours

TASK = f"{PROBE} task; true"
FIRST_JOB_ONLY = '[ "$CRANE_JOB_NAME" = first ] || exit 0\n'
FIRST = ("--job-name", "first", "--no-requeue")


def fill(node, directory):
    """Uses up the blocks of one of the node's own file systems."""
    node.run("mount", "-o", "remount,size=1M", directory)
    node.run("sh", "-c", f"! cat /dev/zero >{directory}/filling")


def use_up_inodes(node, directory):
    node.run("mount", "-o", "remount,nr_inodes=100", directory)
    node.run("sh", "-c", f"mkdir {directory}/filling && cd {directory}/filling && ! touch $(seq 100)")


def test_a_node_with_no_room_for_sockets_drains_and_its_running_job_ends_well(start, gate, mode):
    running, cluster = gate(), start(mode=mode, epilog=f"{FIRST_JOB_ONLY}{PROBE} whole")
    first, node = cluster.cbatch(str(running), *FIRST), cluster["node1"]
    running.reached()
    use_up_inodes(node, "/tmp/crane")
    assert cluster.cbatch(TASK, "--no-requeue").result() == ("Failed", 324)
    assert "No space left on device" in cluster.drains()["node1"]
    running.open()
    assert first.result() == ("Completed", 0)
    node.run("rm", "-r", "/tmp/crane/filling")
    cluster.resume("node1")
    assert cluster.settle() == []
    assert (cluster.seen.names.count("whole"), "task" in cluster.seen.names) == (1, False)


def test_an_epilog_on_a_hung_mount_drains_the_node_and_the_next_job_runs_no_task(start, gate, mode):
    with HungMount(SCRATCH / "server") as mount:
        running, cluster = gate(), start(mode=mode, epilog="", settings={"EpilogTimeout": 6})
        script = ETC / "epilog.d/50"
        (mount.behind / "50").write_bytes(script.read_bytes())
        (mount.behind / "50").chmod(0o755)
        script.unlink()
        script.symlink_to(mount.path / "50")
        first = cluster.cbatch(str(running), "-c2")
        running.reached()
        second = cluster.cbatch(TASK, "-c2", "--no-requeue")
        mount.hang(killable=False)
        running.open()
        assert "timed out" in poll(cluster.drains, "a drain")["node1"]
        mount.answer()
        second.cancel() if second.info()["status"] == "Pending" else second.result()
        assert (first.result(), cluster.settle()) == (("Completed", 0), [])
        assert "task" not in cluster.seen.names


def test_an_epilog_that_fails_while_craned_is_dead_drains_the_node_once_that_is_back(start, gate, mode):
    held = gate()
    cluster = start(mode=mode, epilog=f"{held}; exit 1")
    job, node = cluster.cbatch("true"), cluster["node1"]
    held.reached()
    node.stop("craned", signal.SIGKILL)
    held.open()
    until(lambda: "exited 1" in node.logged(), "the Epilog to fail")
    cluster.start_craned_again(node)
    assert f"job {job.id}: exited 1" in poll(cluster.drains, "a drain")["node1"]
    assert (job.result(), cluster.settle(), cluster.seen.names) == (("Completed", 0), [], ["Epilog@node1"])


def test_the_next_job_runs_the_epilog_of_a_recovery_that_was_killed(start, gate):
    running, held = gate(), gate()
    epilog = f"{FIRST_JOB_ONLY}{held}; {PROBE} whole"
    cluster = start(mode="RunInJob", epilog=epilog, settings={"EpilogTimeout": 600})
    job, node = cluster.cbatch(str(running), *FIRST), cluster["node1"]
    running.reached()
    cluster.disputed.add(job.id)
    processes.end(node.worker(f"{job.id}.0"))
    cut_short = held.reached()
    for pid in node.pids(f"csupervisor: [{job.id}.0] recovery"):
        os.kill(pid, signal.SIGKILL)
    second = cluster.cbatch(TASK)
    held.reached(2)
    assert (processes.alive(cut_short), "task" in cluster.seen.names) == (False, False)
    held.open()
    assert (second.result(), cluster.drains()) == (("Completed", 0), {})
    assert [name for name in cluster.seen.names if name in ("whole", "task")] == ["whole", "task"]


def test_a_job_behind_a_failed_epilog_runs_no_task_though_the_state_disk_is_full(start, gate):
    held = gate()
    cluster = start(epilog=f"{FIRST_JOB_ONLY}{held}; exit 1", settings={"EpilogTimeout": 600})
    fill(node := cluster["node1"], "/var/lib/csupervisor")
    cluster.disputed.add(cluster.cbatch("true", *FIRST).id)
    held.reached()
    second = cluster.cbatch(TASK, "--no-requeue")
    cluster.disputed.add(second.id)
    until(lambda: "waiting for the Epilog" in node.logged(), "the second job to wait")
    held.open()
    assert (second.result(), "task" in cluster.seen.names) == (("Failed", 328), False)
    cluster.resume("node1")


@pytest.mark.parametrize("disk", ["full", "read-only"])
def test_an_epilog_that_the_state_disk_did_not_take_runs_although_its_worker_is_killed(start, gate, disk):
    """Recovery finds it in /run if the disk is full. Otherwise the companion runs it."""
    running, cluster = gate(), start(epilog="")
    node = cluster["node1"]
    if disk == "full":
        fill(node, "/var/lib/csupervisor")
    else:
        node.run("mount", "-o", "remount,ro", "/var/lib/csupervisor")
    job = cluster.cbatch(str(running), "--no-requeue")
    running.reached()
    cluster.disputed.add(job.id)
    processes.end(node.worker(f"{job.id}.0"))
    job.result()
    assert (cluster.settle(), cluster.seen.names) == ([], ["Epilog@node1"])


@pytest.mark.parametrize("part", ["worker", "front"])
def test_a_job_ends_if_its_extern_step_is_killed_during_the_prolog(start, gate, nodes, part):
    held = gate()
    cluster = start(nodes=nodes, mode="RunInJob", prolog=f"[ $HOSTNAME != node{nodes} ] || {held}", epilog="")
    job = cluster.cbatch(TASK, f"-N{nodes}")
    held.reached()
    cluster.disputed.add(job.id)
    processes.end(getattr(cluster[f"node{nodes}"], part)(f"{job.id}.0"))
    assert (job.result()[0], cluster.settle()) == ("Failed", [])
    assert ("task" in cluster.seen.names, cluster.seen.names.count(f"Epilog@node{nodes}")) == (False, 1)


@pytest.mark.parametrize("part", ["worker", "front"])
def test_a_job_ends_if_its_step_is_killed_after_a_restart_of_craned(start, gate, mode, part):
    running, cluster = gate(), start(mode=mode, epilog="", hooks={"TaskEpilog": ""})
    job, node = cluster.cbatch(str(running)), cluster["node1"]
    running.reached()
    cluster.restart_craned(node)
    processes.end(getattr(node, part)(f"{job.id}.1"))
    assert (job.result()[0], cluster.settle()) == ("Failed", [])
    assert cluster.seen.names == ["TaskEpilog@node1", "Epilog@node1"]
