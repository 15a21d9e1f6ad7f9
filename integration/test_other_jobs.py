"""A count of the node's other jobs is true or unset, so an Epilog that goes by it deletes no running job's files."""

import os
import socket
from pathlib import Path

import pytest

from tests.harness import until

from .doors import through
from .mishaps import full, tmpfs
from .standins import ALICE

COUNTS = "note ${CRANE_USER_OTHER_JOBS-unset} ${CRANE_NODE_OTHER_JOBS-unset}"


@pytest.fixture
def in_use(door):
    """A file of alice's, which the Epilog deletes after her last job."""
    file = door.site.write("shared/in-use", "")
    os.chown(file, ALICE, ALICE)
    door.hooks(Epilog=f'{COUNTS}; [ "${{CRANE_USER_OTHER_JOBS-}}" != 0 ] || rm {file}')
    return file


def test_the_last_job_of_a_user_is_told_so(door, in_use):
    assert (door.play().status, door.notes, in_use.exists()) == ("Completed", ["0 0"], False)


@through("batch")
@pytest.mark.parametrize("disk", ["has room again", "is still full"])
def test_a_job_that_started_on_a_full_state_disk_is_counted(door, in_use, disk):
    node = door.node

    def end_the_first():
        door.site.open_gate("gate")
        door.step.finish()
        door.job.end()
        until(lambda: door.notes, "the Epilog")

    with tmpfs(door.state, "size=1m,mode=700"):
        door.start("mark task; await gate")
        door.site.process("task")
        with full(door.state):
            second = node.job(43).start()
            if disk == "is still full":
                end_the_first()
        if disk == "has room again":
            end_the_first()
        second.end()
        assert (node.leftovers(), door.notes, in_use.exists()) == ([], ["1 1"], True)


@through("run")
def test_a_run_on_a_full_state_disk_is_refused_or_counted(door, in_use):
    site = door.site
    with tmpfs(door.state, "size=1m,mode=700"):
        door.start("mark task; await gate")
        site.process("task")
        with full(door.state):
            second = site.start_job("linger second", "--user=alice", "-C", site.write("no-hooks.yaml", "{}"))
            until(lambda: "second" in site.survivors() or not second.running, "a start or a refusal")
        site.open_gate("gate")
        assert door.process.wait().status == 0
        if second.running:
            assert (door.notes, in_use.exists()) == (["1 1"], True)
            site.process("second").kill()
        assert second.wait().status == 137 or second.wait().said("No space left")


@pytest.mark.parametrize(
    "claimed", ["nothing", "csupervisor-job-7-1234-0"], ids=["", "that a user calls ours"]
)
def test_nothing_is_counted_beside_a_job_of_another_supervisor(door, node, in_use, claimed):
    (path := Path("/tmp/crane/step_7.0.sock")).parent.mkdir(exist_ok=True)
    with socket.socket(socket.AF_UNIX) as theirs, socket.socket(socket.AF_UNIX) as users:
        users.bind(f"\0{claimed}")
        theirs.bind(str(path))
        theirs.listen()
        door.start()
        if not door.local:
            door.step.finish()
            door.job.end()
        until(lambda: door.notes, "the Epilog")
        path.unlink()
    assert door.process.wait().status == 0 if door.local else node.leftovers() == []
    assert (door.notes, in_use.exists()) == (["unset unset"], True)


@pytest.mark.parametrize(("user", "counts"), [("alice", "1 1"), ("bob", "0 1")])
def test_a_run_with_another_state_directory_is_counted(door, in_use, user, counts):
    site = door.site
    flags = [f"--user={user}", "--state-dir", site.directory / "other", "-C", site.write("none.yaml", "{}")]
    other = site.start_job("linger other", *flags)
    site.process("other")
    door.start()
    if door.local:
        door.process.wait()
    else:
        door.step.finish()
        door.job.end()
    until(lambda: door.notes, "the Epilog")
    site.process("other").kill()
    other.wait()
    assert door.local or door.node.leftovers() == []
    assert (door.notes, in_use.exists()) == ([counts], user == "alice")


@through("run")
def test_no_name_that_a_user_binds_hides_a_job_that_only_its_ledger_tells_of(door, in_use):
    site = door.site
    door.start("mark task; await gate")
    site.process("task")
    other = site.start_job("linger other", "--user=alice", "--job-id=7", "-C", site.write("none.yaml", "{}"))
    site.process("other")
    other.kill()
    with socket.socket(socket.AF_UNIX) as users:
        users.bind("\0csupervisor-job-7-1234-0")
        site.open_gate("gate")
        door.process.wait()
    assert (door.notes[0].split()[0], in_use.exists(), site.call("recover").status) == ("1", True, 0)
