"""The worker lives outside the job, which pays for none of it, and no job can make it grow."""

from pathlib import Path

import pytest

from .local import hog
from .standins import MIB, V2, cgroups, processes, resources, until

pytestmark = pytest.mark.kernel


def all_hooks(node):
    hook = node.script("hook", "")
    return {name: [hook] for name in ("prologs", "task_prologs", "task_epilogs", "epilogs")}


def own_cgroup(pid):
    return cgroups.MOUNT / ("" if V2 else "memory") / cgroups.of_process(pid)[1:]


@pytest.mark.parametrize("warm", ["1", "0"], ids=["warm", "cold"])
def test_only_fronts_and_tasks_are_in_the_job_and_each_worker_has_a_memory_limit(node, warm):
    node.craned.env["CSUPERVISOR_WARM"] = warm
    gate = node.gate()
    job = node.job(res=resources(0.5), **all_hooks(node)).start()
    step = job.launch(job.batch(gate))
    gate.reached()
    everyone = cgroups.processes("")  # first, since the task may fork once more
    assert everyone - cgroups.processes(f"{step.cgroup}/user") == {job.extern.pid, step.pid}
    for supervisor in job.steps:
        worker = supervisor.worker_pid
        assert supervisor.check().supervisor_pid == supervisor.pid != worker
        assert processes.title(worker) == f"csupervisor: [{supervisor.name}] worker"
        assert "/crane" not in Path(f"/proc/{worker}/cgroup").read_text()
        assert cgroups.of_process(worker) == f"/csupervisor/worker_{worker}"
        limit = own_cgroup(worker) / ("memory.max" if V2 else "memory.limit_in_bytes")
        assert int(limit.read_text()) <= 1024 * MIB
    gate.open()
    assert step.finish() == ("Completed", 0)


def test_a_task_may_use_nearly_all_of_its_jobs_memory(node):
    job = node.job(res=resources(memory=100 * MIB), **all_hooks(node)).start()
    assert job.run(job.batch(hog(85))) == ("Completed", 0)


@pytest.mark.native
def test_a_job_with_a_sliver_of_a_cpu_is_charged_only_for_its_own_processes(node):
    """A supervisor inside the job kept it busy for 13 s, which is 200 periods of its quota."""
    job = node.job(res=resources(0.05), **all_hooks(node)).start()
    assert job.run(job.batch("echo")) == ("Completed", 0)
    lines = (cgroups.directory(job.cgroup, "cpu") / "cpu.stat").read_text().splitlines()
    assert int(dict(map(str.split, lines))["nr_periods"]) < 100


def test_several_steps_fit_in_a_small_job(node):
    gate = node.gate()
    job = node.job(res=resources(memory=60 * MIB), **all_hooks(node)).start()
    steps = [job.launch(job.crun(f"{gate}; {hog(10)}")) for _ in range(3)]
    gate.reached(3)
    gate.open()
    assert [step.finish() for step in steps] == [("Completed", 0)] * 3


@pytest.mark.parametrize(
    "flood",
    [
        "yes | head -c 100M >&2",
        "head -c 100M /dev/zero >&2",
        "yes export | head -c 100M",
        "seq -f 'unset A%.0f' 300000",
    ],
)
@pytest.mark.native
def test_a_users_hooks_cannot_make_the_worker_grow(node, job, flood):
    script = node.script("flood", flood)
    step = job.start_step(job.batch("true", task_prolog=script, stdout="/dev/null"))
    node.craned.refusals = 1000  # which keeps the worker there to be looked at
    step.execute()
    until(lambda: node.craned.refused, "the result")
    peak, node.craned.refusals = step.peak_memory(), 0
    step.finish()
    assert peak < 64 * MIB
