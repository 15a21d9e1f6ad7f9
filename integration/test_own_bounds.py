"""A step that is within its limits is not sunk by the supervisor's own, of memory or of descriptors."""

import os
from pathlib import Path

import pytest

from .doors import through
from .standins import MIB, PROBE, alive, cgroups, processes, resources, until

pytestmark = pytest.mark.native
WIDTH = 256


def wide_step(node, **streams):
    job = node.job(res=resources(memory=4096 * MIB)).start()
    return job, job.start_step(job.crun("true", tasks=WIDTH, stdin="none", **streams))


def wait_for_its_children(step):
    def all_are_there():
        return len(cgroups.processes(f"{step.cgroup}/user")) >= WIDTH or not alive(step.worker_pid)

    until(all_are_there, "every task's process", every=0.2)
    assert alive(step.worker_pid)


def fifo_in(directory):
    os.mkfifo(path := directory / "fifo-0")
    path.chmod(0o666)
    return path


def test_a_wide_step_whose_output_is_slow_to_open_completes(node):
    fifo = fifo_in(node.scratch)
    _, step = wide_step(node, stdout=f"{node.scratch}/fifo-%n")  # crun would open a plain name itself
    step.execute()
    wait_for_its_children(step)
    with fifo.open("r+b", buffering=0):
        assert step.finish() == ("Completed", 0)


@through("run")
def test_a_wide_run_whose_output_is_slow_to_open_completes(door):
    site, fifo = door.site, fifo_in(door.site.directory)
    run = site.start("run", f"--cgroup-root={site.tree.path}", f"-n{WIDTH}", "-o", fifo, "--", "true")
    until(lambda: any("task_" in name for name in site.tree.below()), "a task")
    processes.wait_until_idle()
    with fifo.open("r+b", buffering=0):
        assert run.wait().status == 0


def test_a_wide_step_that_is_suspended_as_it_starts_completes(node):
    job, step = wide_step(node)
    job.suspend()
    step.execute()
    wait_for_its_children(step)
    job.resume(limit=3600)
    assert step.finish() == ("Completed", 0)


@through("run", "crun")
def test_long_lines_from_many_task_prologs_leave_the_supervisor_under_64_mib(door, node):
    tasks, printed, started = 128, node.gate(), node.gate()
    door.hooks(TaskProlog=f"cat {door.site.write('line', 'x' * 1_100_000)}; {printed}")
    door.start(str(started), tasks=tasks, memory=2048)
    printed.reached(tasks)
    printed.open()
    started.reached(tasks)
    status = Path(f"/proc/{door.process.pid if door.local else door.step.worker_pid}/status").read_text()
    started.open()
    assert door.finish().status == "Completed"
    assert 1024 * int(status.partition("VmHWM:")[2].split()[0]) < 64 * MIB


def test_an_environment_of_60_mb_of_control_bytes_fails_its_step_and_no_more(node):
    job = node.job(task_epilogs=[node.script("epilog", "")]).start()
    env = {f"V{number}": "\x01" * 100_000 for number in range(600)}
    assert job.run(job.batch(f"{PROBE} task; true", env=env)) == ("Failed", 324)
    assert (node.seen.names, node.cranectld.drains) == ([], [])
    assert job.run(job.batch("true")) == ("Completed", 0)


@through("run")
def test_an_allocation_with_few_descriptors_serves_each_of_many_steps_in_its_turn(door, node):
    site, gate, steps = door.site, node.gate(), 20
    site.hooks(TaskEpilog="note TaskEpilog")
    site.wrapper = ["prlimit", "--nofile=64"]
    step = f"csupervisor run -- {site.script(str(gate))}; note status $?"
    command = f"for _ in {{1..{steps}}}; do ({step}) & done; note started; wait"
    alloc = site.start_job(command, f"--cgroup-root={site.tree.path}", command="alloc")
    site.wait_for_note("started")
    gate.reached()
    processes.wait_until_idle()
    gate.open()
    done = alloc.wait()
    assert (done.status, done.messages) == (0, [])
    assert sorted(site.notes) == ["TaskEpilog"] * steps + ["started"] + ["status 0"] * steps
