"""However a container job ends, it has its epilogs and leaves no pod, container, mount or cgroup.

The `runtime` and `node` fixtures look for those after every test.
"""

import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest

from .containers import Registry, log_of, with_containerd
from .standins import HOME, cgroups, pb, processes, until

containerd, runtime = with_containerd("stable")
native = pytest.mark.native
WAIT = "echo ready; until [ -e /home/go ]; do sleep 0.05; done; exit 7"


def claims():
    return [
        json.loads(path.read_text()) for path in Path("/var/lib/csupervisor/owed").glob("*.container.json")
    ]


def running(runtime, node):
    """A job with both epilogs, and its step, whose container exits 7 when told to."""
    job = node.job(epilogs=[node.probed("epilog")], task_epilogs=[node.probed("task-epilog")])
    runtime.start_pod(job)
    step = job.launch(runtime.container(job, WAIT, mounts={HOME: "/home"}))
    until(lambda: log_of(step))
    until(lambda: [claim["calling"] for claim in claims()] == [False, False], "the answer to StartContainer")
    return job, step


def go():
    Path(HOME, "go").touch()


def both_epilogs_ran(node):
    until(lambda: "epilog" in node.seen.names, "the Epilog")
    assert node.seen.names == ["task-epilog", "epilog"]
    assert node.cranectld.drains == []


@native
def test_a_failed_prolog_leaves_no_pod(runtime, node):
    job = node.job(prologs=["/bin/false"], epilogs=[node.probed("epilog")])
    job.start(runtime.pod(job), wait=False)
    until(lambda: node.cranectld.statuses)
    assert job.end() == ("Failed", 329)
    assert node.seen["epilog"]


@native
def test_the_pod_is_gone_before_the_epilog(runtime, node):
    gate = node.gate()
    job = runtime.start_pod(node.job(epilogs=[node.script("epilog", gate)]))
    assert len(runtime.pods()) == 1
    job.extern.shut_down()
    gate.reached()
    assert runtime.pods() == []
    gate.open()


@native
def test_a_job_that_ends_while_its_pod_starts(runtime, node):
    job = node.job()
    job.start(runtime.pod(job), wait=False)
    until(claims)
    job.end()


@pytest.mark.parametrize("victim", [pytest.param("kill", marks=native), "kill_worker"])
def test_a_killed_steps_container_goes_at_once(runtime, node, victim):
    job, step = running(runtime, node)
    getattr(step, victim)()
    assert node.seen["task-epilog"]
    until(lambda: not runtime.containers(), "the container's removal")
    assert len(runtime.pods()) == 1
    job.end()
    both_epilogs_ran(node)


@native
@pytest.mark.parametrize("victim", ["kill", "kill_worker"])
def test_a_container_ends_with_a_killed_extern_step_and_then_the_pod_goes(runtime, node, victim):
    job, step = running(runtime, node)
    getattr(job.extern, victim)()
    assert step.finish() == ("Failed", 328)
    both_epilogs_ran(node)
    assert job.run(runtime.container(job, "true")) == ("Failed", 329)
    until(lambda: not runtime.pods(), "the pod's removal")


@native
@pytest.mark.parametrize("by", ["recover", "the next job"])
def test_with_every_supervisor_killed_the_pod_is_found_later(runtime, node, by):
    job, _ = running(runtime, node)
    pids = [pid for supervisor in job.steps for pid in (supervisor.pid, supervisor.worker_pid)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    for pid in pids:
        processes.end(pid)
    for supervisor in job.steps:
        supervisor.killed = True
    assert len(runtime.containers()) == 1
    if by == "recover":
        assert node.command("recover").returncode == 0
    else:
        node.job().start()
    both_epilogs_ran(node)
    assert runtime.leftovers() == []


@native
def test_a_job_that_craned_drops(runtime, node):
    job, _ = running(runtime, node)
    job.drop()
    both_epilogs_ran(node)


@native
@pytest.mark.kernel
@pytest.mark.lengthy
def test_no_cgroup_is_left_that_the_runtime_makes_after_craned_has_dropped_the_job(runtime, node):
    gate = node.gate()
    job = runtime.start_pod(node.job())
    with runtime.before_runc("create", gate):
        step = job.launch(runtime.container(job, "exit 3"))
        gate.reached()
        job.drop()
        gate.open()
        until(lambda: not any(processes.alive(supervisor.worker_pid) for supervisor in job.steps))
    assert cgroups.subtree(job.cgroup) == []
    assert "out of memory" not in step.log.read_text()


@native
@pytest.mark.parametrize("then", ["resumed", "cancelled"])
def test_a_job_that_is_suspended_during_the_pull(runtime, node, then):
    job = runtime.start_pod(node.job())
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "3"
    with Registry("alice", "word") as registry:
        registry.open.clear()
        image = {"image": f"{registry.host}/own", "username": "alice", "password": "word"}
        step = job.launch(runtime.container(job, "echo ran", image=image))
        until(lambda: registry.requests)
        cgroups.freeze(job.cgroup, True)
        registry.open.set()
        until(runtime.containers)
    if then == "cancelled":
        step.call("TerminateStep", pb.Terminate(), pb.Ok)  # `terminate` would thaw the job first
        assert step.finish()[0] == "Cancelled" and "ran" not in log_of(step)
    else:
        time.sleep(4)  # longer than a call may take
        assert cgroups.frozen(job.cgroup)
        job.thaw()
        assert (step.finish(), log_of(step)) == (("Completed", 0), ["ran"])


@native
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_job_that_is_suspended_as_its_container_starts(runtime, node):
    gate = node.gate()
    job = runtime.start_pod(node.job())
    with runtime.before_runc("start", gate):
        step = job.launch(runtime.container(job, "echo ran"))
        runc = gate.reached()
        cgroups.freeze(job.cgroup, True)
        gate.open()
        until(lambda: cgroups.V2 or not processes.alive(runc), "runc's refusal")
        job.thaw()
        assert (step.finish(), log_of(step)) == (("Completed", 0), ["ran"])


@native
def test_a_removal_that_the_runtime_refuses_is_tried_again(runtime, node):
    job = runtime.start_pod(node.job(epilogs=[node.probed("epilog")]), namespace={})
    with runtime.refusing_a_stop():
        job.extern.kill_worker()
        assert node.seen["epilog"]
        assert runtime.pods() == []


@native
def test_an_exit_status_survives_a_restart_of_the_runtime(runtime, node):
    job, step = running(runtime, node)
    runtime.stop()
    go()
    until(lambda: cgroups.processes(f"{step.cgroup}/user") == cgroups.processes(f"{step.cgroup}/user/log"))
    runtime.start(node)
    assert step.finish() == ("Failed", 7)
    assert job.run(runtime.container(job, "true")) == ("Completed", 0)


@native
@pytest.mark.parametrize("back", ["soon", "late"])
def test_a_cancel_needs_no_runtime_and_the_pod_goes_when_it_is_back(runtime, node, back):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "60" if back == "soon" else "3"
    job, step = running(runtime, node)
    runtime.stop()
    step.terminate()
    assert step.finish() == ("Cancelled", 256 + 9)
    assert job.end() == ("Completed", 0)
    both_epilogs_ran(node)
    if back == "late":
        until(lambda: not processes.alive(job.extern.worker_pid))
        assert node.command("recover").returncode == 1
    runtime.start(node)
    if back == "late":
        assert node.command("recover").returncode == 0


@native
@pytest.mark.parametrize("fault", ["absent", "silent", "not configured"])
def test_without_a_runtime_the_step_fails_and_the_node_stays_up(runtime, node, fault):
    node.craned.env["CSUPERVISOR_RETRY_SECONDS"] = "0.5"
    path = node.scratch / "runtime.sock"
    with socket.socket(socket.AF_UNIX) as listener:
        if fault == "silent":
            listener.bind(str(path))
            listener.listen()
        config = None if fault == "not configured" else {"runtime_endpoint": f"unix://{path}"}
        job = runtime.start_pod(node.job(epilogs=[node.probed("epilog")]), config)
        step = job.launch(runtime.container(job, "true"))
        assert step.finish() == ("Failed", 323)
    words = {"absent": f"cannot reach the container runtime at unix://{path}", "silent": "did not answer"}
    assert words.get(fault, "not enabled") in log_of(step)[0]
    assert job.end() == ("Completed", 0)
    assert node.seen["epilog"] and node.cranectld.drains == []
