"""Whenever we end a task or refuse it, its own stderr gets one line with the cause. Otherwise it gets none."""

import re
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from .doors import ALL, through
from .local import hog
from .standins import HOME, MIB, cgroups, resources
from .standins.waiting import stalled


def the_line(stderr):
    (line,) = stderr.splitlines()
    assert line.startswith("csupervisor: ")
    return line


@through(*ALL)
@pytest.mark.kernel
@pytest.mark.lengthy
def test_an_oom_kill_is_told_with_the_limit_and_the_peak(door):
    ended = door.play(f"exec {hog(200)}", memory=64)
    line = the_line(ended.stderr)
    assert (ended.status, "out of memory" in line) == ("OutOfMemory", True)
    assert re.search(r"limit\D*64(\.0)? MiB", line) and re.search(r"peak\D*[56]\d(\.\d)? MiB", line)


@through("run", "crun")
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_limit_that_tasks_share_is_told_as_such(door):
    """Or a peak below the limit would explain nothing."""
    ended = door.play(f"((CRANE_PROCID)) || exec {hog(200)}", memory=64, tasks=2)
    assert "limit of 2 tasks together 64 MiB" in the_line(ended.stderr)


@through(*ALL)
def test_the_time_limit_is_told_with_its_figure(door):
    ended = door.play("exec sleep 200", seconds=1)
    assert ended.status == "ExceedTimeLimit"
    assert re.search(r"time limit.*(1 s|0:01)", the_line(ended.stderr))


@through(*ALL)
def test_a_cancel_is_told(door):
    door.start("linger task")
    door.site.process("task")
    door.cancel()
    ended = door.finish()
    assert (ended.status, "cancel" in the_line(ended.stderr)) == ("Cancelled", True)


@through(*ALL)
def test_a_failed_task_prolog_is_told(door):
    door.hooks(TaskProlog="exit 3")
    assert re.search("TaskProlog.sh.*exited 3", the_line(door.play().stderr))


@through(*ALL)
def test_a_working_directory_that_is_missing_is_told(door):
    door.start(cwd="/no/such/place")
    stderr = door.process.wait().stderr if door.local else door.finish().stderr
    assert "/no/such/place" in the_line(stderr)


@through(*ALL)
def test_an_ending_that_is_the_tasks_own_is_not_told(door):
    assert door.play("kill -KILL $$") == ("Failed", "", "")


def stderr_of(node, job, kind, before=lambda step: None, after=lambda: None, **spec):
    """Plays a step that would sleep, and returns its result and its one line."""
    file = node.scratch / "stderr"
    streams = {"stdout": str(node.scratch / "stdout"), "stderr": str(file)} if kind == "batch" else {}
    step = job.start_step(getattr(job, kind)("exec sleep 300", **streams, **spec), wait=False)
    before(step)
    step.wait_for("Starting")
    step.execute()
    step.wait_for("Completing")
    after()
    result = step.finish()
    return result, the_line(file.read_text() if streams else node.crun(step.frame).stderr.decode())


@pytest.fixture(params=["batch", "crun"])
def kind(request):
    return request.param


def test_a_deadline_is_told(node, job, kind):
    result, line = stderr_of(node, job, kind, deadline_time={"seconds": int(time.time()) + 1})
    assert (result, "deadline" in line) == (("Deadline", 330), True)


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_limit_that_cannot_be_set_is_told(node, job, kind):
    result, line = stderr_of(node, job, kind, task_res_map={0: resources(5e8)})
    assert (result, "cpu" in line) == (("Failed", 322), True)


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_cgroup_that_cannot_be_made_is_told(node, job, kind):
    directory = cgroups.directory(job.cgroup)
    job.run(job.batch("true"))  # only later steps look their user up
    with ExitStack() as stack, ExitStack() as delay:
        delay.enter_context(stalled("/etc/group"))  # or the step may make its first cgroup before the mount

        def make_it_read_only(step):
            subprocess.run(["mount", "--bind", "-o", "ro", directory, directory], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", directory], check=True)
            delay.close()

        result, line = stderr_of(node, job, kind, make_it_read_only, after=stack.close)
    assert (result, "Read-only file system" in line) == (("Failed", 322), True)


def test_a_step_that_is_refused_for_its_jobs_prolog_is_told(node, kind):
    job = node.job(prologs=[node.script("check", "#CHOOK --on-failure fail\nexit 3")])
    job.start(wait=False)
    result, line = stderr_of(node, job, kind)
    assert (result, "Prolog" in line) == (("Failed", 329), True)


def test_a_step_that_is_refused_since_its_extern_step_is_gone_is_told(node, job, kind):
    job.extern.kill()
    assert stderr_of(node, job, kind)[0] == ("Failed", 329)


@pytest.mark.parametrize(
    ("source", "word"),
    [("PREEMPT", "preempt"), ("NORMAL_COMPLETION", "end"), ("FRONTEND_DISCONNECT", "connection")],
)
def test_each_of_craneds_reasons_to_end_a_step_is_told(node, job, source, word):
    gate = node.gate()
    step = job.launch(job.batch(f"exec 2>&-; {gate}"))
    gate.reached()
    step.terminate(source)
    step.terminate()
    step.finish()
    assert word in the_line(Path(HOME, "Crane-42.out").read_text())


def test_a_step_that_cannot_listen_for_craned_is_told(node, job):
    sockets = job.extern.socket.parent
    subprocess.run(["mount", "--bind", "-o", "ro", sockets, sockets], check=True)
    try:
        step = job.start_step(job.batch("echo ran"), wait=False)
        step.wait_for("Completing")
    finally:
        subprocess.run(["umount", "--lazy", sockets], check=True)
    assert step.finish() == ("Failed", 324)
    assert "cannot listen" in the_line(Path(HOME, "Crane-42.out").read_text())


@pytest.mark.parametrize("kill", ["kill", "kill_worker", "kill_both"])
def test_a_task_whose_supervisor_is_killed_is_told(node, job, kill):
    gate = node.gate()
    step = job.launch(job.batch(f"exec 2>&-; {gate}"))
    gate.reached()
    getattr(step, kill)()
    job.end()
    assert node.leftovers() == []
    assert "supervisor" in the_line(Path(HOME, "Crane-42.out").read_text()).removeprefix("csupervisor: ")


def test_the_line_goes_after_what_the_task_wrote_and_overwrites_nothing(job):
    frame = job.batch(
        f"echo out; echo err >&2; exec {hog(200)}", task_res_map={0: resources(memory=32 * MIB)}
    )
    assert job.run(frame) == ("OutOfMemory", 265)
    out, err, line = Path(HOME, "Crane-42.out").read_text().splitlines()
    assert (out, err, "32" in the_line(line)) == ("out", "err", True)


@through("run", "crun")
def test_tasks_that_share_a_stderr_and_a_fate_share_one_line(door):
    door.hooks(TaskProlog="((CRANE_PROCID)) || linger prolog")
    door.start("linger task$CRANE_PROCID", tasks=3)
    for name in ("prolog", "task1", "task2"):
        door.site.process(name)
    door.cancel()
    told = [line for line in door.finish().stderr.splitlines() if "TaskProlog.sh (task 0)" not in line]
    assert "cancel" in the_line("\n".join(told))


def test_an_output_file_that_cannot_be_opened_is_told(job):
    assert job.run(job.batch("true", stdout="/root/out", stderr="err")) == ("Failed", 324)
    assert re.search("/root/out.*Permission denied", the_line(Path(HOME, "err").read_text()))
