"""A state directory or a cgroup that somebody has been at while a job runs."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from .doors import through
from .standins import V2, until


def start_held(door):
    door.hooks(TaskEpilog="note TaskEpilog", Epilog="note Epilog")
    door.start("mark task; await gate; note task")
    door.site.process("task")


@pytest.mark.parametrize("meddling", ["no-locks", "a-copy"])
def test_recovery_does_not_take_a_live_job_for_dead(door, meddling):
    start_held(door)
    state = door.state
    if meddling == "a-copy":
        state = shutil.copytree(state, door.site.directory / "copy", ignore=shutil.ignore_patterns("*.sock"))
    for path in state.rglob("*.lock"):
        path.unlink()
    assert door.command("recover", "--state-dir", state) == 0
    assert (door.notes, door.site.survivors()) == ([], ["task"])
    door.site.open_gate("gate")
    assert (door.finish().status, door.notes) == ("Completed", ["task", "TaskEpilog", "Epilog"])


def test_a_job_whose_state_directory_is_removed_keeps_its_result_and_its_epilogs(door):
    start_held(door)
    shutil.rmtree(door.state)
    door.site.open_gate("gate")
    assert door.process.wait().status == 0 if door.local else door.finish().status == "Completed"
    assert door.notes == ["task", "TaskEpilog", "Epilog"]


@pytest.mark.parametrize("level", ["", "step_1", "step_1/user/task_0"], ids=["job", "step", "task"])
@pytest.mark.kernel
def test_a_job_that_was_frozen_by_hand_is_cancelled_as_any_other(door, level):
    start_held(door)
    directory = door.cgroup("freezer") / level
    if V2:
        (directory / "cgroup.freeze").write_text("1")
        until(lambda: "frozen 1" in (directory / "cgroup.events").read_text(), "the freeze")
    else:
        (directory / "freezer.state").write_text("FROZEN")
        until(lambda: (directory / "freezer.state").read_text() == "FROZEN\n", "the freeze")
    door.cancel()
    assert (door.finish().status, door.notes, door.drains) == ("Cancelled", ["TaskEpilog", "Epilog"], [])


@contextmanager
def small_disk(path, pages):
    path.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={4 * pages}k,mode=700", "none", path], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@through("run")
@pytest.mark.parametrize("pages", [2, *(pytest.param(n, marks=pytest.mark.native) for n in range(3, 10))])
def test_run_starts_no_task_whose_epilogs_it_could_not_write_down(door, pages):
    """However little room there is, the job is either refused, or recovered in full when it is killed."""
    door.hooks(TaskEpilog="note TaskEpilog", Epilog="note Epilog")
    with small_disk(door.state, pages):
        door.start("linger task")
        until(lambda: door.site.survivors() or not door.process.running, "a start or a refusal")
        if door.process.running:
            door.process.kill()
            door.command("recover")
            assert door.notes == ["TaskEpilog", "Epilog"]
        else:
            done = door.process.wait()
            assert (done.status, done.said(door.state, "No space left")) == (125, True)
    assert door.site.tree.below() == []
