"""Epilogs still run under craned, in order, when a front, a worker or both are killed."""

import math
import os
import re
import signal
import sys
from contextlib import suppress

import pytest

from .standins import ALICE, PROBE, alive, cgroups, processes, until
from .standins.node import RUN

ONE_FORK_FAILS = """
import errno, os, sys
from csupervisor.cli import main

def audit(event, _):
    if event == "os.fork" and os.path.exists("{0}"):
        os.unlink("{0}")
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

sys.addaudithook(audit)
main()
"""

each_victim = pytest.mark.parametrize("kill", ["kill", "kill_worker"], ids=["front", "worker"])


def lose_the_extern_step(job):
    job.extern.kill_both()
    job.end()
    for socket in (job.extern.socket, *RUN.glob("job_*")):
        os.utime(socket, (0, 0))  # a new socket may be about to listen


def node_hooks(node, name="", epilog=""):
    return {"prologs": [node.probed(f"Prolog{name}")], "epilogs": [node.probed(f"Epilog{name}", epilog)]}


@each_victim
def test_no_step_runs_after_the_epilog_of_a_killed_extern_supervisor(node, kill):
    job = node.job(**node_hooks(node)).start()
    getattr(job.extern, kill)()
    node.seen["Epilog"]
    assert job.run(job.batch(f"{PROBE} task; true")) == ("Failed", 329)
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["Prolog", "Epilog"])
    again = node.job(job.id).start()
    assert again.run(again.batch("true")) == ("Completed", 0)


@pytest.mark.v1_guest
def test_the_worker_and_the_template_leave_craneds_systemd_unit(node):
    mounts = [cgroups.MOUNT / name for name in ("", "unified", "systemd")]
    if not (tracked := [mount for mount in mounts if (mount / "cgroup.procs").exists()]):
        pytest.skip("none of systemd's hierarchies is mounted")
    units = [mount / "craned.service" for mount in tracked]
    moves = "".join(f"echo $$ >{unit}/cgroup.procs\n" for unit in units)
    node.craned.program = node.script("in-unit", f'{moves}exec {node.craned.program} "$@"')
    gate = node.gate()
    if node.template_pid:
        processes.end(node.template_pid)
    try:
        for unit in units:
            unit.mkdir()
        job = node.job(epilogs=[node.script("held", gate)]).start()
        assert job.end() == ("Completed", 0)
        assert all(map(alive, (job.extern.worker_pid, node.template_pid, gate.reached())))
        assert [(unit / "cgroup.procs").read_text() for unit in units] == [""] * len(units)
        gate.open()
        assert (node.leftovers(), len(gate.arrivals), node.cranectld.drains) == ([], 1, [])
    finally:
        for unit in units:
            with suppress(OSError):
                unit.rmdir()


@pytest.mark.parametrize("next_id", [43, 42], ids=["another", "requeued"])
def test_the_next_job_first_runs_an_epilog_whose_front_and_worker_were_lost(node, next_id):
    lose_the_extern_step(node.job(42, **node_hooks(node, "-lost")).start())
    job = node.job(next_id, **node_hooks(node)).start()
    assert node.seen.names == ["Prolog-lost", "Epilog-lost", "Prolog"]
    told = node.seen["Epilog-lost"].env
    assert (told["CRANE_JOB_ID"], told["CRANE_PROLOG_RAN"]) == ("42", "1")
    job.end()
    assert (node.leftovers(), node.seen.names[3:]) == ([], ["Epilog"])


def test_a_lost_epilog_that_fails_drains_the_node_and_requeues_the_job_that_ran_it(node):
    lose_the_extern_step(node.job(**node_hooks(node, "-lost", "exit 3")).start())
    job = node.job(**node_hooks(node)).start()
    (reason,) = node.cranectld.drains
    assert "Epilog-lost" in reason and "exited 3" in reason
    assert job.run(job.batch("true")) == ("Failed", 328)
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["Prolog-lost", "Epilog-lost", "Epilog"])


def test_recover_runs_a_lost_epilog_once_and_run_leaves_it_alone(node):
    lose_the_extern_step(node.job(**node_hooks(node)).start())
    assert node.command("run", "--", "true").returncode == 0
    assert node.seen.names == ["Prolog"]
    assert node.command("recover").returncode == 0
    assert "nothing to recover" in node.command("recover").stderr
    assert node.seen.names == ["Prolog", "Epilog"]


@each_victim
@pytest.mark.kernel
@pytest.mark.lengthy
def test_the_epilog_of_a_killed_extern_supervisor_runs_once_with_no_wait_for_another_job(node, kill):
    job = node.job(**node_hooks(node)).start()
    getattr(job.extern, kill)()
    assert job.extern.wait_for_exit() == -signal.SIGKILL
    job.end()
    assert (node.leftovers(), job.extern.sequence) == ([], ["Running"])
    assert "nothing to recover" in node.command("recover").stderr
    assert node.seen.names == ["Prolog", "Epilog"]
    assert node.seen["Epilog"].env["CRANE_PROLOG_RAN"] == "1"


def test_an_epilog_whose_worker_is_killed_under_it_is_run_again_before_the_next_job(node):
    gate = node.gate()
    job = node.job(**node_hooks(node, epilog=f"{gate}; {PROBE} finished")).start()
    job.extern.shut_down()
    script = gate.reached()
    job.extern.kill_worker()
    job.extern.wait_for_exit()
    job.end()
    gate.reached(2)
    assert not alive(script)
    gate.open()
    node.job(prologs=[node.probed("next")]).start()
    assert node.seen.names == ["Prolog", "Epilog", "Epilog", "finished", "next"]


@pytest.mark.parametrize("front", ["exited", "was killed"])
def test_a_worker_killed_after_its_front_gets_its_epilog_with_no_wait_for_another_job(node, front):
    gate = node.gate()
    job = node.job(**node_hooks(node, epilog=f"{gate}; exit 3")).start()
    if front == "was killed":
        job.extern.kill()
    job.end()
    script = gate.reached()
    job.extern.kill_worker()
    gate.reached(2)
    assert not alive(script)
    gate.open()
    (reason,) = until(lambda: node.cranectld.drains, "a drain")
    assert "exited 3" in reason
    assert (node.leftovers(), node.seen.names) == ([], ["Prolog", "Epilog", "Epilog"])


def spare_front(other_than=None):
    def found():
        return {pid for pid in processes.pids() if "] spare front" in processes.title(pid)} - {other_than}

    return until(found, "a spare front").pop()


@pytest.mark.native
@pytest.mark.parametrize("mishap", ["killed by SIGKILL", "Resource temporarily unavailable"])
def test_a_spare_front_that_is_lost_is_logged_and_replaced(node, mishap):
    no_fork, gate, lost = node.scratch / "no_fork", node.gate(), None
    node.craned.program = node.script(
        "unlucky", ONE_FORK_FAILS.format(no_fork), header=f"#!{sys.executable}\n"
    )
    node.craned.env["CSUPERVISOR_WARM"] = "0"
    job = node.job(epilogs=[node.script("held", gate)]).start()
    if "SIGKILL" not in mishap:
        no_fork.touch()
    job.extern.kill()
    job.end()
    gate.reached()
    if "SIGKILL" in mishap:
        processes.end(lost := spare_front())
    spare_front(other_than=lost)
    assert re.search(f"spare front.*{mishap}", job.extern.log.read_text())
    job.extern.kill_worker()
    gate.reached(2)
    gate.open()
    assert (node.leftovers(), node.cranectld.calls) == ([], [])


def test_a_steps_worker_killed_after_its_front_gets_its_task_epilog(node):
    running, gate = node.gate(), node.gate()
    job = node.job(task_epilogs=[node.script("held", gate), node.probed("later")]).start()
    step = job.launch(job.batch(running))
    running.reached()
    step.kill()
    gate.reached()
    step.kill_worker()
    gate.reached(2)
    gate.open()
    node.seen["later"]  # while the job goes on
    job.end()
    assert (node.leftovers(), node.seen.names) == ([], ["later"])


def test_a_worker_killed_while_it_stays_for_a_refused_drain_is_succeeded(node):
    node.craned.register(math.inf)
    job = node.job(epilogs=[node.probed("Epilog", "exit 3")]).start()
    job.end()
    until(lambda: node.cranectld.refused, "a refusal")
    job.extern.kill_worker()
    node.craned.register()
    assert "exited 3" in until(lambda: node.cranectld.drains, "the drain")[0]
    assert node.leftovers() == []


def test_an_epilog_that_is_killed_once_outside_the_job_drains_and_is_not_run_again(node):
    gate = node.gate()
    job = node.job(epilogs=[node.script("held", gate)]).start()
    assert job.end() == ("Completed", 0)
    os.kill(gate.reached(), signal.SIGKILL)
    gate.open()
    assert (node.leftovers(), len(gate.arrivals)) == ([], 1)
    (reason,) = node.cranectld.drains
    assert "SIGKILL" in reason


def test_the_epilog_waits_for_a_step_that_is_still_in_its_task_epilog(node):
    gate = node.gate()
    slow = node.script("slow", f"{gate}; {PROBE} TaskEpilog; true")
    job = node.job(epilogs=[node.probed("Epilog")], task_epilogs=[slow]).start()
    step = job.launch(job.batch("true"))
    gate.reached()
    job.extern.shut_down()
    assert (job.extern.finish(), node.seen.names) == (("Completed", 0), [])
    gate.open()
    assert step.finish() == ("Completed", 0)
    node.seen["Epilog"]
    assert node.seen.names == ["TaskEpilog", "Epilog"]


@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_task_epilog_runs_although_craned_has_removed_its_cgroup(node):
    gate = node.gate()
    job = node.job(task_epilogs=[node.script("held", gate), node.probed("later")]).start()
    step = job.launch(job.batch("true"))
    gate.reached()

    def removed():  # by hand, as craned on v2 has nowhere to move the survivors to
        for path in cgroups.subtree(f"{step.cgroup}/user"):
            above = cgroups.MOUNT / ("init.scope" if cgroups.V2 else path.relative_to(cgroups.MOUNT).parts[0])
            with suppress(OSError):
                for pid in (path / "cgroup.procs").read_text().split():
                    (above / "cgroup.procs").write_text(pid)
                path.rmdir()
        return not cgroups.subtree(f"{step.cgroup}/user")

    until(removed, "the tasks' cgroups to go")
    gate.open()
    assert step.finish() == ("Completed", 0)
    assert (node.seen.names, node.cranectld.drains) == (["later"], [])


@each_victim
@pytest.mark.kernel
@pytest.mark.lengthy
def test_a_killed_steps_task_epilogs_outlast_the_jobs_cgroup(node, kill):
    running, gate = node.gate(), node.gate()
    slow = node.script("slow", f"{gate}; {PROBE} finished; true")
    job = node.job(task_epilogs=[slow, node.probed("later")], epilogs=[node.probed("Epilog")]).start()
    step = job.launch(job.batch(running))
    running.reached()
    getattr(step, kill)()
    assert job.end() == ("Completed", 0)
    gate.reached()
    gate.open()
    assert (node.leftovers(), node.seen.names) == ([], ["finished", "later", "Epilog"])
    assert len(gate.arrivals) == 1


@pytest.mark.parametrize("kill", ["kill", "kill_worker", "kill_both"])
def test_a_supervisor_killed_as_it_starts_leaves_no_socket(node, job, kill):
    step = job.start_step(job.batch("true"), wait=False)
    assert step.socket.exists()
    getattr(step, kill)()
    job.end()
    assert node.leftovers() == []


@pytest.mark.parametrize("cleared_by", ["recover", "the next job"])
def test_an_extern_supervisor_killed_as_it_starts_leaves_no_socket(node, cleared_by):
    job = node.job().start(wait=False)
    lose_the_extern_step(job)
    if cleared_by == "recover":
        assert node.command("recover").returncode == 0
    else:
        node.job().start().end()
    assert node.leftovers() == []


@pytest.mark.parametrize("kill", ["kill", "kill_worker", "kill_both"])
def test_a_supervisor_killed_while_it_waits_for_craned_leaves_no_socket(node, job, kill):
    step = job.start_step(job.batch("true"))
    node.craned.refusals = 1000
    step.execute()
    until(lambda: node.craned.refused, "the report")
    getattr(step, kill)()
    node.craned.refusals = 0
    job.end()
    assert node.leftovers() == []


@pytest.mark.parametrize("cleared_by", ["its job", "recover", "the next job"])
def test_a_killed_steps_orphan_ends_and_its_script_goes_although_its_user_touched_it(node, job, cleared_by):
    gate = node.gate()
    step = job.launch(job.batch(f"touch -d yesterday $0; {gate}"))
    gate.reached()
    step.kill_both()
    job.end() if cleared_by == "its job" else lose_the_extern_step(job)
    if cleared_by == "recover":
        assert node.command("recover").returncode == 0
    elif cleared_by == "the next job":
        node.job().start().end()
    assert node.leftovers() == []


def test_a_users_recovered_epilog_runs_although_craned_removes_its_cgroup_meanwhile(node):
    task, epilog = node.gate(), node.gate()
    job = node.job().start()
    step = job.launch(job.batch(task, task_epilog=node.script("own", f"{epilog}; {PROBE} whole; exit")))
    task.reached()
    step.kill_worker()
    epilog.reached()
    job.drop()
    epilog.reached(2)
    epilog.open()
    assert (node.seen["whole"].numbers("Uid"), node.leftovers()) == ({ALICE}, [])
